"""Barlow Twins: with R the views' cross-correlation, sum_i (1 - R_ii)^2 + lambda sum_{i != j} R_ij^2."""

from torch import Tensor

from sigmaview.losses.gram import squared_product_norm
from sigmaview.losses.pair import PairLoss, Terms

EPSILON = 1e-5


def _standardise(z: Tensor) -> Tensor:
    centred = z - z.mean(dim=-2, keepdim=True)
    return centred * ((centred * centred).mean(dim=-2, keepdim=True) + EPSILON).rsqrt()


class BarlowTwinsLoss(PairLoss):
    def __init__(self, redundancy_weight: float = 0.005) -> None:
        super().__init__()
        self.redundancy_weight = redundancy_weight

    def each_draw(self, a: Tensor, b: Tensor) -> Terms:
        a, b = _standardise(a), _standardise(b)
        diagonal = (a * b).mean(dim=-2)
        off_diagonal = squared_product_norm(a, b) / a.shape[-2] ** 2 - diagonal.square().sum(dim=-1)
        return Terms((1 - diagonal).square().sum(dim=-1), self.redundancy_weight * off_diagonal)
