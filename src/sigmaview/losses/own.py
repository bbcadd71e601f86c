"""A user's own loss between two views."""

from collections.abc import Callable

import torch
from torch import Tensor

from sigmaview.errors import SigmaviewError
from sigmaview.losses.pair import PairLoss, Terms

OwnFunction = Callable[[Tensor, Tensor], Tensor]


class OwnLoss(PairLoss):
    """Calls `function` on the two [N, D] tensors of each draw. All of its value is logged as invariance."""

    def __init__(self, function: OwnFunction) -> None:
        super().__init__()
        self.function = function

    def each_draw(self, a: Tensor, b: Tensor) -> Terms:
        values = [
            self.function(*pair) for pair in zip(*(each.reshape(-1, *a.shape[-2:]) for each in (a, b)), strict=True)
        ]
        if not isinstance(values[0], Tensor) or values[0].numel() != 1:
            raise SigmaviewError(
                "The loss must return a tensor with one number, given two [N, D] tensors. Take its mean."
            )
        if a.requires_grad and not values[0].requires_grad:
            raise SigmaviewError("The loss has no gradient, so nothing would learn from it. Take out any `detach`.")
        return Terms(torch.stack(values), a.new_zeros(()))
