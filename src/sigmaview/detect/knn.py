"""The mean cosine distance to the nearest references."""

from typing import Self

from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.detect.detector import Detector
from sigmaview.detect.features import Features
from sigmaview.detect.search import identities, nearest


class KNN(Detector):
    leaves_own_out = True
    bank: Tensor
    owners: Tensor

    def __init__(self, neighbours: int = 10) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.learns("bank", "owners")

    def fit(self, reference: Features) -> Self:
        self.bank = normalize(reference.embedding)
        self.owners = identities(reference.identity, self.bank)
        return self

    def search(self, features: Features) -> tuple[Tensor, Tensor]:
        count = max(1, min(self.neighbours, self.bank.shape[0] // 2))
        return nearest(normalize(features.embedding), features.identity, self.bank, self.owners, count)

    def forward(self, features: Features) -> Tensor:
        return self.search(features)[0].mean(dim=1)
