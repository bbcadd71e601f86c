"""The interface of every detector."""

from typing import Self

import torch
from torch import Tensor, nn

from sigmaview.detect.features import Features

QUERY_PIECE = 128


class Detector(nn.Module):
    """`fit` learns from normal images, and a call gives one score an image. Higher is stranger.

    All that a detector learns lies in its buffers. It knows nothing of thresholds.
    """

    # True where an image's own share in `fit` can be left out again by its identity,
    # so that the references themselves can be scored as if they were new.
    leaves_own_out = False

    def fit(self, reference: Features) -> Self:
        return self

    def forward(self, features: Features) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def score(self, features: Features) -> Tensor:
        """Score any number of images in bounded memory."""
        return torch.cat([self(piece) for piece in features.pieces(QUERY_PIECE)])

    def learns(self, *names: str) -> None:
        for name in names:
            self.register_buffer(name, torch.empty(0))
