"""The distance to the nearest references, relative to how far apart those lie themselves."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.detect.detector import Detector
from sigmaview.detect.features import Features
from sigmaview.detect.search import identities, nearest, nearest_to_each, own_identities, sample_rows

NEIGHBOURS = 10
CONTEXT = 20
# The local outlier factor has a power of 1. A half forgives sparse kinds of image without forgetting distance.
DENSITY_POWER = 0.5
SAMPLE = 1500


class LocalDensity(Detector):
    """`field` names the vector to compare. `emphasis` stretches the directions in which the references vary most.

    `looks_past` is a share of the references: that many of the nearest are passed over, so that a few
    foreign ones cannot vouch for their kind. A sample of the references then serves as well as all.
    """

    leaves_own_out = True
    stretch: Tensor
    bank: Tensor
    owners: Tensor
    spacing: Tensor

    def __init__(self, field: str = "embedding", emphasis: float = 0.0, looks_past: float = 0.0) -> None:
        super().__init__()
        self.field, self.emphasis, self.looks_past = field, emphasis, looks_past
        self.learns("stretch", "bank", "owners", "spacing")

    def fit(self, reference: Features) -> Self:
        if self.looks_past:
            reference = reference[sample_rows(len(reference), SAMPLE)]
        if self.emphasis:
            vectors = normalize(reference.need(self.field))
            energy, directions = torch.linalg.eigh((vectors.T @ vectors).double())
            self.stretch = (directions * (energy.clamp(min=0) + 0.3 * energy.mean()) ** self.emphasis).float()
        self.bank = self._vectors(reference)
        self.owners = identities(reference.identity, self.bank)
        own, near = own_identities(reference.identity, self.bank), self._ranks(NEIGHBOURS)
        self.spacing = nearest_to_each(self.bank, own, self.bank, own, near.stop)[0][:, near].mean(dim=1)
        return self

    def forward(self, features: Features) -> Tensor:
        near, context = self._ranks(NEIGHBOURS), self._ranks(CONTEXT)
        distances, rows = nearest(self._vectors(features), features.identity, self.bank, self.owners, context.stop)
        return distances[:, near].mean(dim=1) / self.spacing[rows[:, context]].mean(dim=1) ** DENSITY_POWER

    def _vectors(self, features: Features) -> Tensor:
        vectors = features.need(self.field)
        return normalize(vectors @ self.stretch if self.emphasis else vectors)

    def _ranks(self, wanted: int) -> slice:
        """A small bank gets fewer than `wanted`, which would reach into other kinds of image."""
        size = self.bank.shape[0]
        first = min(math.ceil(self.looks_past * size), size - 1)
        return slice(first, first + max(1, min(wanted, size * wanted // 100)))
