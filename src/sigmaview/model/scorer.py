"""A model's extractor, detectors and calibrations, and the loop that runs batches of images through them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sigmaview.data import OK, Batch, ImageSource, read_batches, row_batches
from sigmaview.data.scan import thumbnail
from sigmaview.data.sources.source import digest
from sigmaview.detect import Calibration, Detector, Features
from sigmaview.errors import SigmaviewError
from sigmaview.model.extractor import FeatureExtractor, tints
from sigmaview.model.record import ModelRecord
from sigmaview.model.results import Results, noting_faults
from sigmaview.runtime.console import note_once, progress
from sigmaview.runtime.device import CPU, autocast, detector_device, note_idle_gpu, true_float32
from sigmaview.runtime.processes import from_each, rank, world_size

# As a share of the calibration scores' interquartile range, this is about four times the spread that bf16 causes.
ROUNDING_MARGIN = 0.1


class Change(NamedTuple):
    """One `update` or `calibrate`, with the number of its images."""

    command: str
    time: str
    good: int
    bad: int

    @classmethod
    def now(cls, command: str, good: int, bad: int = 0) -> "Change":
        return cls(command, datetime.now(UTC).isoformat(timespec="seconds"), good, bad)

    def __str__(self) -> str:
        return f"{self.command} at {self.time}, with {self.good:,} good and {self.bad:,} bad image(s)"


@dataclass(frozen=True)
class Scorer:
    record: ModelRecord
    extractor: FeatureExtractor
    detectors: dict[str, Detector]
    calibrations: dict[str, Calibration]
    changes: tuple[Change, ...] = ()

    @property
    def revision(self) -> str:
        """Unlike the model's id, this changes with each update and calibration."""
        return digest([self.record.model_id, *map(str, self.changes)])[:12]

    def as_module(self) -> nn.Module:
        return nn.ModuleDict({"extractor": self.extractor, "detectors": nn.ModuleDict(self.detectors)})

    def detector(self, name: str) -> Detector:
        if name not in self.detectors:
            cause = "is deterministic, so it has" if name in ("sigma_mean", "sigma_std") else "has"
            raise SigmaviewError(f"This model {cause} no detector {name!r}. Choose from {', '.join(self.detectors)}.")
        return self.detectors[name]

    def mask_threshold(self, rate: float, detector: str = "default") -> float:
        self.detector(detector)
        if (threshold := self.calibrations[detector].mask_threshold(rate)) is None:
            raise SigmaviewError(
                "Only the default detector behind a frozen backbone locates defects, and not that of format version 1. "
                "Fit with --recipe adapt."
            )
        return threshold

    def run(
        self,
        source: ImageSource,
        wanted: Collection[str] = (),
        detectors: Sequence[str] = (),
        rate: float | None = None,
    ) -> Iterator[Results]:
        """Yield the embeddings, the `wanted` features and the `detectors`' scores, a batch at a time.

        Given a false-alarm `rate`, close verdicts are checked in float32.
        """
        return noting_faults(self.batches(source, wanted, detectors, rate), source.other_files)

    def batches(
        self, source: ImageSource, wanted: Collection[str], detectors: Sequence[str], rate: float | None = None
    ) -> Iterator[Results]:
        chosen = {name: self.detector(name) for name in detectors}
        thresholds = {} if rate is None else {name: self.calibrations[name].threshold(rate) for name in chosen}
        note_idle_gpu(self.extractor.device)
        share, processes = self.extractor.batch_size, world_size()
        own_rows = (rows[rank() * share :][:share] for rows in row_batches(len(source), share * processes))
        with progress("Scoring" if chosen else "Embedding", len(source)) as bar:
            for batch in read_batches(source, self.record.rule, own_rows):
                for part in from_each(self._results(source, batch, wanted, chosen, thresholds)):
                    bar.update(len(part.ids))
                    yield part

    @torch.no_grad()
    def features(self, pixels: Tensor, wanted: Collection[str] = (), exact: bool = False) -> Features:
        """Take uint8 [n, size, size, 3] pixels. The features are on the detectors' device."""
        return self.extractor.from_pixels(pixels, wanted, exact).to(detector_device(self.extractor.device))

    def blank(self) -> Tensor:
        return torch.zeros(1, *self.record.rule.shape, dtype=torch.uint8)

    @torch.no_grad()
    def _results(
        self,
        source: ImageSource,
        batch: Batch,
        wanted: Collection[str],
        detectors: Mapping[str, Detector],
        thresholds: Mapping[str, float],
    ) -> Results:
        readable = [place for place, cause in enumerate(batch.status) if cause == OK]
        # With nothing to read, one blank image gives the empty result its shapes.
        pixels = torch.from_numpy(batch.pixels[readable]) if readable else self.blank()
        with autocast(detector_device(self.extractor.device), False), true_float32():
            features = self.features(pixels, set(wanted).union(*(each.needs() for each in detectors.values())))
            scores, reasons, heat = {}, {}, None
            for name, detector in detectors.items():
                found = detector.explain(features)
                scores[name], loudest = (values.cpu().numpy()[: len(readable)] for values in found[:2])
                reasons[name] = np.array(detector.reasons(), object)[loudest]
                heat = heat if found.heat is None else found.heat.cpu().numpy()[: len(readable)]
                features = features if found.marks is None else replace(features, marks=found.marks)
            for name, threshold in thresholds.items() if self.extractor.bf16 else ():
                self._check_close_verdicts(name, pixels, scores[name], threshold)
        for name, threshold in thresholds.items():
            self._warn_if_bgr(pixels, scores[name] > threshold)
        if "thumbnail" in wanted:
            features = replace(features, thumbnail=torch.from_numpy(thumbnail(pixels.numpy())))
        ids = [source.ids[row] for row in batch.rows.tolist()]
        kept = features.only(wanted)[: len(readable)].to(CPU)
        return Results(ids, batch.status, kept, scores, batch.multi_frame, reasons, batch.sizes[readable], heat)

    def _warn_if_bgr(self, pixels: Tensor, flagged: np.ndarray) -> None:
        if self.record.tint and flagged.any():
            (usual, deviation), found = self.record.tint, tints(pixels).numpy()
            swapped = abs(found - usual) > np.maximum(5 * abs(found + usual), 4 * deviation + 1)
            if (swapped & flagged).mean() > 0.5:  # a defect can have that colour too, but not most of a batch
                note_once(
                    "Flagged images have the references' colours with red and blue swapped. "
                    "If they come from OpenCV, they are in BGR order: give channels='bgr'."
                )

    def _check_close_verdicts(self, name: str, pixels: Tensor, scores: np.ndarray, threshold: float) -> None:
        """Where rounding has changed a verdict, put the float32 score in its place, as on any other hardware."""
        close = np.flatnonzero(abs(scores - threshold) < ROUNDING_MARGIN * self.calibrations[name].spread)
        if len(close):
            detector = self.detectors[name]
            exact = detector(self.features(pixels[close.tolist()], detector.needs(), exact=True)).cpu().numpy()
            changed = (exact > threshold) != (scores[close] > threshold)
            scores[close[changed]] = exact[changed]
