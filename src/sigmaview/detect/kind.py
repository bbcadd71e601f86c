"""The model of one kind of normal: its evidence, and how that is joined."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sigmaview.detect.detector import Detector, Explained, Features
from sigmaview.detect.gaussian import PatchGaussian
from sigmaview.kernels.search import squared_distances

LEAST_EVIDENCE = 1e-6
LOCAL_SHARE = 0.25  # of the patches; a change to more of them is not called local


class Measured(NamedTuple):
    evidence: Tensor
    patch_logs: Tensor | None
    marks: Tensor | None


class Kind(Detector):
    """A weighted soft maximum of the logs of the `judged` parts' scores, each standardised on normal images.

    The result is scaled so that 0 is usual and 1 the threshold for 5% false alarms, which makes kinds comparable.
    detect/cross_fitting.py fits it. `accepted` holds, for each part, what it has seen of the good images of `update`.
    """

    centroid: Tensor
    centres: Tensor
    scales: Tensor
    weights: Tensor
    usual: Tensor
    unit: Tensor
    usual_patch: Tensor

    def __init__(self, parts: Mapping[str, Detector], judged: Sequence[str], items: int = 0) -> None:
        super().__init__()
        self.parts, self.judged, self.items, self.named = nn.ModuleDict(parts), list(judged), items, dict(parts)
        self.gaussians = [part for part in parts.values() if isinstance(part, PatchGaussian)]  # one or none
        self.learns("centroid", "centres", "scales", "weights", "usual", "unit", "usual_patch")
        self.accepted = nn.Module()
        for name in parts:
            self.accepted.register_buffer(name, torch.empty(0), persistent=False)

    def needs(self) -> set[str]:
        return {name for part in self.named.values() for name in part.needs()}

    def reasons(self) -> list[str]:
        return [reason for name in self.judged for reason in self.named[name].reasons()]

    def measure(self, features: Features) -> Measured:
        """A Gaussian that does not judge still gives the map."""
        scores, logs, marks = {}, None, None
        for gaussian in self.gaussians:
            distances, marks = gaussian.measure(features, self.accepted.get_buffer("patches"))
            scores["patches"], logs = gaussian.score_of(distances), distances.log()
        for name in (name for name in self.judged if name not in scores):
            scores[name], accepted = self.named[name](features), self.accepted.get_buffer(name)
            if accepted.numel():
                points = self.named[name].coordinates(features)[:, None]
                scores[name] = scores[name].minimum(squared_distances(points, accepted)[:, 0])
        evidence = torch.stack([scores[name] for name in self.judged], dim=1)
        return Measured(evidence.clamp(min=LEAST_EVIDENCE).log(), logs, marks)

    def joined(self, evidence: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores, and those that each part would give alone."""
        weighted = (evidence - self.centres) / self.scales * self.weights
        return (weighted.logsumexp(dim=1) - self.usual) / self.unit, (weighted - self.usual) / self.unit

    def explain(self, features: Features) -> Explained:
        evidence, logs, marks = self.measure(features)
        (scores, alone), heat = self.joined(evidence), None if logs is None else logs - self.usual_patch
        loudest = alone.argmax(dim=1)
        if heat is not None and "patches" in self.judged:  # a defect moves the embedding too, but is the better reason
            place = self.judged.index("patches")
            is_local = (alone[:, place] > 1) & ((heat > 0).float().mean(dim=(1, 2)) < LOCAL_SHARE)
            loudest = torch.where(is_local, place, loudest)
        return Explained(scores, loudest, heat, marks)

    def forward(self, features: Features) -> Tensor:
        return self.explain(features).scores

    def accept(self, good: Features) -> None:
        """Of the patches, only those are kept that are odder than a usual image's oddest."""
        for name, part in self.named.items():
            points = part.coordinates(good)
            if name == "patches":
                usual = self.centres[self.judged.index(name)] if name in self.judged else self.usual_patch
                points = points[points.square().sum(dim=3).log() > usual]
            setattr(self.accepted, name, torch.cat([self.accepted.get_buffer(name), points]))
