"""KL(posterior || prior), summed over the dimensions and averaged over everything else.

The priors take the posterior's `mean` and `sigma`, [..., N, D], and its `draws`, [..., K, N, D].
"""

import math

import torch
from torch import Tensor, nn


class NormalPrior(nn.Module):
    """N(0, I). Its closed form needs no draws."""

    def forward(self, mean: Tensor, sigma: Tensor, draws: Tensor | None = None) -> Tensor:
        return (0.5 * (mean.square() + sigma.square() - 1) - sigma.log()).sum(dim=-1).mean()


class SampledNormalPrior(nn.Module):
    """N(0, I), with the cross-entropy estimated from the draws."""

    def forward(self, mean: Tensor, sigma: Tensor, draws: Tensor) -> Tensor:
        return 0.5 * draws.square().sum(dim=-1).mean() - (sigma.log() + 0.5).sum(dim=-1).mean()


class MixturePrior(nn.Module):
    """Equally weighted diagonal Gaussians with trainable means and variances."""

    def __init__(self, width: int, components: int = 10) -> None:
        super().__init__()
        self.means = nn.Parameter(0.1 * torch.randn(components, width))
        self.log_variances = nn.Parameter(torch.zeros(components, width))

    def forward(self, mean: Tensor, sigma: Tensor, draws: Tensor) -> Tensor:
        entropy = (sigma.log() + 0.5 * math.log(2 * math.pi * math.e)).sum(dim=-1)
        return -entropy.mean() - self.log_density(draws).mean()

    def log_density(self, z: Tensor) -> Tensor:
        # Expanding the square gives two matmuls, in place of a [..., M, D] tensor.
        with torch.autocast(z.device.type, enabled=False):
            precisions = (-self.log_variances).exp()
            constant = (self.means.square() * precisions + self.log_variances + math.log(2 * math.pi)).sum(dim=1)
            each = z @ (self.means * precisions).T - 0.5 * (z.square() @ precisions.T + constant)
            return each.logsumexp(dim=-1) - math.log(len(self.means))
