"""Squared Mahalanobis distances under a shrunk covariance, in float64."""

from typing import Self

import torch
from torch import Tensor

from sigmaview.detect.detector import Detector, Features

PIECE = 2048


def whitening(centred: Tensor, shrinkage: float | None = None) -> Tensor:
    """Return W such that `centred @ W` has unit covariance, after shrinking that towards a sphere.

    With no `shrinkage` given it is Ledoit and Wolf's, with a floor that keeps copies and short sets finite.
    """
    count, width = centred.shape
    covariance = centred.new_zeros(width, width, dtype=torch.float64)
    for piece in map(Tensor.double, centred.split(PIECE)):
        covariance.addmm_(piece.T, piece, alpha=1 / count)
    sphere = covariance.diagonal().mean().clamp(min=1e-12) * torch.eye(width).to(covariance)
    if shrinkage is None:
        error = (centred.double().norm(dim=1).pow(4).mean() - covariance.square().sum()) / count
        shrinkage = float((error / (covariance - sphere).square().sum()).clamp(1e-6, 1))
    variances, directions = torch.linalg.eigh(torch.lerp(covariance, sphere, shrinkage))
    return (directions * variances.rsqrt()).contiguous()  # as it is after loading, so that both round alike


class Mahalanobis(Detector):
    """One Gaussian, with no labels."""

    centre: Tensor
    whiten: Tensor

    def __init__(self, field: str = "embedding") -> None:
        super().__init__()
        self.field = field
        self.learns("centre", "whiten")

    def needs(self) -> set[str]:
        return {self.field}

    def fit(self, reference: Features) -> Self:
        vectors = reference.need(self.field).double()
        self.centre = vectors.mean(dim=0)
        self.whiten = whitening(vectors - self.centre)
        return self

    def forward(self, features: Features) -> Tensor:
        return ((features.need(self.field).double() - self.centre) @ self.whiten).square().sum(dim=1).float()

    def coordinates(self, features: Features) -> Tensor:
        return ((features.need(self.field).double() - self.centre) @ self.whiten).float()


class ClassMahalanobis(Detector):
    """The distance to the nearest class mean under one shared covariance. `labels` are the references' classes."""

    centres: Tensor
    whiten: Tensor

    def __init__(self, labels: Tensor) -> None:
        super().__init__()
        self.classes = labels.unique(return_inverse=True)[1]
        self.learns("centres", "whiten")

    def fit(self, reference: Features) -> Self:
        vectors, counts = reference.embedding.double(), self.classes.bincount()
        means = vectors.new_zeros(len(counts), vectors.shape[1]).index_add_(0, self.classes, vectors) / counts[:, None]
        self.whiten = whitening(vectors - means[self.classes])
        self.centres = means @ self.whiten
        return self

    def forward(self, features: Features) -> Tensor:
        return torch.cdist(features.embedding.double() @ self.whiten, self.centres).amin(dim=1).square().float()
