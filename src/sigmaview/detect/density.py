"""The distance to the nearest references, relative to how far apart those lie themselves."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.detect.detector import Detector
from sigmaview.detect.features import Features
from sigmaview.detect.search import identities, nearest, nearest_to_each, own_identities

NEIGHBOURS = 10
CONTEXT = 20
# The local outlier factor has a power of 1. A half forgives sparse kinds of image without forgetting distance.
DENSITY_POWER = 0.5


class LocalDensity(Detector):
    """`field` names the vector to compare. `emphasis` stretches the directions in which the references vary most."""

    leaves_own_out = True
    stretch: Tensor
    bank: Tensor
    owners: Tensor
    spacing: Tensor

    def __init__(self, field: str = "embedding", emphasis: float = 0.0) -> None:
        super().__init__()
        self.field, self.emphasis = field, emphasis
        self.learns("stretch", "bank", "owners", "spacing")

    def fit(self, reference: Features) -> Self:
        if self.emphasis:
            vectors = normalize(reference.need(self.field))
            energy, directions = torch.linalg.eigh((vectors.T @ vectors).double())
            self.stretch = (directions * (energy.clamp(min=0) + 0.3 * energy.mean()) ** self.emphasis).float()
        self.bank = self._vectors(reference)
        self.owners = identities(reference.identity, self.bank)
        own = own_identities(reference.identity, self.bank)
        self.spacing = nearest_to_each(self.bank, own, self.bank, own, self._count(NEIGHBOURS))[0].mean(dim=1)
        return self

    def forward(self, features: Features) -> Tensor:
        distances, rows = nearest(
            self._vectors(features), features.identity, self.bank, self.owners, self._count(CONTEXT)
        )
        return distances[:, : self._count(NEIGHBOURS)].mean(dim=1) / self.spacing[rows].mean(dim=1) ** DENSITY_POWER

    def _vectors(self, features: Features) -> Tensor:
        vectors = features.need(self.field)
        return normalize(vectors @ self.stretch if self.emphasis else vectors)

    def _count(self, wanted: int) -> int:
        """In a small bank, that many neighbours would reach into other kinds of image."""
        return max(1, min(wanted, self.bank.shape[0] * wanted // 100))
