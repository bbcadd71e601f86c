"""What the two losses share: their inputs, their precision and their result."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sigmaview.hardware import at_least_float32


class Terms(NamedTuple):
    invariance: Tensor
    regularisation: Tensor


class PairLoss(nn.Module):
    """A loss between two views, each [N, D] or [K, N, D]: computed for each draw, then averaged over K."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        invariance, regularisation = self.terms(a, b)
        return invariance + regularisation

    def terms(self, a: Tensor, b: Tensor) -> Terms:
        if a.shape != b.shape or a.ndim < 2 or a.shape[-2] < 2:
            raise ValueError(f"Expected two [N, D] or [K, N, D] tensors with N > 1, got {a.shape} and {b.shape}.")
        with torch.autocast(a.device.type, enabled=False):
            invariance, regularisation = self.each_draw(at_least_float32(a), at_least_float32(b))
            return Terms(invariance.mean(), regularisation.mean())

    def each_draw(self, a: Tensor, b: Tensor) -> Terms:
        raise NotImplementedError
