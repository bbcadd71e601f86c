"""A diagonal Gaussian, and the layer that predicts one."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sigmaview.kernels.matmul import Linear

MIN_SIGMA, MAX_SIGMA, MAX_MEAN = 0.01, 5.0, 20.0
_LOW, _SPAN = math.log(MIN_SIGMA), math.log(MAX_SIGMA / MIN_SIGMA)


class Gaussian(NamedTuple):
    mean: Tensor
    sigma: Tensor

    def draw(self, noise: Tensor) -> Tensor:
        """Turn standard normal noise, [..., K, N, D], into K draws for each of the N images."""
        return self.mean.unsqueeze(-3) + self.sigma.unsqueeze(-3) * noise


class GaussianHead(nn.Module):
    """Two linear maps, for the mean and the log variance. A sigmoid bounds sigma, since a clamp has no gradient."""

    def __init__(self, inputs: int, width: int, first_sigma: float = 0.3) -> None:
        super().__init__()
        self.mean = Linear(inputs, width)
        self.log_variance = Linear(inputs, width)
        place = (math.log(first_sigma) - _LOW) / _SPAN
        nn.init.constant_(self.log_variance.bias, math.log(place / (1 - place)) * _SPAN / 2)

    def forward(self, features: Tensor) -> Gaussian:
        with torch.autocast(features.device.type, enabled=False):
            features = features.to(self.mean.weight.dtype)
            # The factor gives log(sigma^2) a slope of 1 in the middle of its range.
            place = torch.sigmoid(self.log_variance(features) * (2 / _SPAN))
            return Gaussian(self.mean(features), torch.exp(_LOW + _SPAN * place))


class ClampedGaussianHead(nn.Module):
    """The authors' form: both maps are clamped, and sigma starts near 1."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.mean = Linear(inputs, width)
        self.log_variance = Linear(inputs, width)

    def forward(self, features: Tensor) -> Gaussian:
        with torch.autocast(features.device.type, enabled=False):
            features = features.to(self.mean.weight.dtype)
            log_sigma = (self.log_variance(features) / 2).clamp(_LOW, _LOW + _SPAN)
            return Gaussian(self.mean(features).clamp(-MAX_MEAN, MAX_MEAN), log_sigma.exp())


def share_near_bounds(sigma: Tensor) -> Tensor:
    return ((sigma < 1.1 * MIN_SIGMA) | (sigma > MAX_SIGMA / 1.1)).float().mean()
