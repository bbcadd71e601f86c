"""The default detector: several kinds of evidence, joined before calibration."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from sigmaview.detect.detector import Detector
from sigmaview.detect.features import Features
from sigmaview.detect.intruders import find_intruders


class Combined(Detector):
    """A soft maximum of the parts' weighted log ratios to their usual values. Parts must score above zero.

    Log ratios are not rescaled by their spread, so evidence that barely varies in a set barely counts there.
    A `sharpness` near zero gives the mean. After `fit`, `centre_on` learns the usual values.
    """

    usual: Tensor
    set_aside: Tensor

    def __init__(self, parts: Mapping[str, tuple[Detector, float]], sharpness: float) -> None:
        super().__init__()
        self.parts = nn.ModuleDict({name: detector for name, (detector, _) in parts.items()})
        self.detectors = [detector for detector, _ in parts.values()]
        self.weights = nn.Buffer(torch.tensor([weight for _, weight in parts.values()]))
        self.sharpness = nn.Buffer(torch.tensor(sharpness))
        self.leaves_own_out = all(detector.leaves_own_out for detector in self.detectors)
        self.learns("usual", "set_aside")

    def fit(self, reference: Features) -> Self:
        self.to(reference.embedding.device)
        self.set_aside = find_intruders(reference.embedding)
        sound = reference[~self.set_aside]
        for detector in self.detectors:
            detector.fit(sound)
        self.usual = torch.zeros_like(self.weights)
        return self

    def centre_on(self, evidence: Tensor) -> None:
        """Take each part's usual value from the evidence of normal images."""
        self.usual = evidence.median(dim=0).values

    def evidence(self, features: Features) -> Tensor:
        return torch.stack([detector(features) for detector in self.detectors], dim=1).clamp(min=1e-6).log()

    def combine(self, evidence: Tensor) -> Tensor:
        return ((evidence - self.usual) * self.weights * self.sharpness).logsumexp(dim=1) / self.sharpness

    def forward(self, features: Features) -> Tensor:
        return self.combine(self.evidence(features))
