"""Several kinds of evidence under fixed weights: the default detector of a trained backbone."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from sigmaview.detect.detector import Detector, Explained, Features
from sigmaview.detect.intruders import find_intruders


class Combined(Detector):
    """A soft maximum of the parts' weighted log ratios to their usual values. Parts must score above zero.

    Log ratios are not rescaled by their spread, so evidence that barely varies in a set barely counts there.
    A `sharpness` near zero gives the mean.
    """

    usual: Tensor
    set_aside: Tensor

    def __init__(self, parts: Mapping[str, tuple[Detector, float]], sharpness: float, floor: float = 1e-6) -> None:
        super().__init__()
        self.parts = nn.ModuleDict({name: detector for name, (detector, _) in parts.items()})
        self.weighted, self.sharpness, self.floor = dict(parts), sharpness, floor
        self.detectors = [detector for detector, _ in parts.values()]
        self.weights = [weight for detector, weight in parts.values() for _ in range(detector.columns)]
        self.columns = len(self.weights)
        self.leaves_own_out = all(detector.leaves_own_out for detector in self.detectors)
        self.learns("usual", "set_aside")

    def needs(self) -> set[str]:
        return {name for detector in self.detectors for name in detector.needs()}

    def needs_to_fit(self) -> set[str]:
        return {name for detector in self.detectors for name in detector.needs_to_fit()}

    def definition(self) -> dict[str, Any]:
        parts = {name: [detector.definition(), weight] for name, (detector, weight) in self.weighted.items()}
        return super().definition() | {"parts": parts}

    def fit(self, reference: Features) -> Self:
        self.set_aside = find_intruders(reference.embedding)
        sound = reference[~self.set_aside]
        for detector in self.detectors:
            detector.fit(sound)
        self.usual = reference.embedding.new_zeros(self.columns)
        return self

    def evidence(self, features: Features) -> Tensor:
        evidence = torch.cat([detector.evidence(features) for detector in self.detectors], dim=1)
        return evidence.clamp(self.floor, torch.finfo(evidence.dtype).max).log()

    def settle(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        self.usual = evidence.median(dim=0).values
        return self._joined(evidence)

    def reasons(self) -> list[str]:
        return [reason for detector in self.detectors for reason in detector.reasons()]

    def explain(self, features: Features) -> Explained:
        return Explained(*self._joined(self.evidence(features)))

    def forward(self, features: Features) -> Tensor:
        return self.explain(features)[0]

    def _joined(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        weighted = (evidence - self.usual) * evidence.new_tensor(self.weights)
        return (weighted * self.sharpness).logsumexp(dim=1) / self.sharpness, weighted.argmax(dim=1)

    def each_patch(self, features: Features) -> Tensor | None:
        """The largest weighted log ratio of any part, on the finest of their grids."""
        maps, column = [], 0
        for detector, weight in self.weighted.values():
            if (scores := detector.each_patch(features)) is not None:
                maps.append(weight * (scores[:, None].log() - self.usual[column]))
            column += detector.columns
        if not maps:
            return None
        finest = max(values.shape[-1] for values in maps)
        return torch.cat([nn.functional.interpolate(values, finest) for values in maps], dim=1).amax(dim=1)
