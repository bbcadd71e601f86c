"""The default detector behind a frozen backbone: a model for each kind of normal, of which the nearest judges."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from sigmaview.detect.detector import Detector, Explained, Features
from sigmaview.detect.kind import Kind
from sigmaview.detect.known_defects import KnownDefects


class Mixture(Detector):
    """An image with less contrast than `blank_below` scores at least `blank_score`: features can miss a blank frame."""

    told_good: Tensor
    told_bad: Tensor

    def __init__(self, kinds: Sequence[Kind], blank_below: float = 0.0, blank_score: float = 10.0) -> None:
        super().__init__()
        self.blank_below, self.blank_score = blank_below, blank_score
        self.kinds, self.detectors, self.defects = nn.ModuleList(kinds), list(kinds), KnownDefects()
        # The checksums of the images that `update` was given, which must not calibrate.
        for name in ("told_good", "told_bad"):
            self.register_buffer(name, torch.empty(0, dtype=torch.long), persistent=False)
        self.inspects = any("patches" in kind.judged for kind in kinds)

    def needs(self) -> set[str]:
        read = {name for kind in self.detectors for name in kind.needs()} or {"texture", "patches"}
        return {"contrast", "identity", *read}

    def needs_to_fit(self) -> set[str]:
        return {"texture"}

    def reasons(self) -> list[str]:
        return [*(reason for kind in self.detectors for reason in kind.reasons()), "blank frame", "like a known defect"]

    def explain(self, features: Features) -> Explained:
        found, first = [], 0
        for kind in self.detectors:
            own = kind.explain(features)
            found.append(own._replace(loudest=own.loudest + first))
            first += len(kind.reasons())
        score, reason, heat, marks = self._of_nearest_kind(found, features)
        marks = self.marks_of(features, marks)
        if self.defects.bad.numel():
            gain = self.defects(marks, features.identity)
            score, reason = score + gain, torch.where(gain > score.clamp(min=0), first + 1, reason)
        blank = features.need("contrast") < self.blank_below
        score = torch.where(blank, score.clamp(min=self.blank_score), score)
        return Explained(score, torch.where(blank, first, reason), heat, marks)

    def forward(self, features: Features) -> Tensor:
        return self.explain(features).scores

    def each_patch(self, features: Features) -> Tensor | None:
        return self.explain(features).heat

    def marks_of(self, features: Features, of_patches: Any) -> Tensor:
        """Known defects are compared by their oddest patches, or as whole images where patches do not judge."""
        return of_patches if self.inspects else normalize(features.embedding)[:, None]

    def accept(self, good: Features) -> None:
        """Let these images and their like pass. No score rises, so the calibration holds as it is."""
        self.defects.add("good", self.explain(good).marks)
        nearest = self._nearest_kind(good)
        for number in nearest.unique().tolist():
            self.detectors[number].accept(good[nearest == number])

    def _nearest_kind(self, features: Features) -> Tensor:
        centroids = torch.stack([kind.centroid for kind in self.detectors])
        return (normalize(features.embedding) @ centroids.T).argmax(dim=1)

    def _of_nearest_kind(self, found: list[Explained], features: Features) -> Explained:
        if len(found) == 1:
            return found[0]
        nearest = self._nearest_kind(features)
        rows = torch.arange(nearest.shape[0], device=nearest.device)
        fields: Any = (
            None if each[0] is None else torch.stack(each)[nearest, rows] for each in zip(*found, strict=True)
        )
        return Explained(*fields)
