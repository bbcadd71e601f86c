"""The model that is being served: it follows its folder, scores image files and watches their scores."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sigmaview.data import open_images
from sigmaview.errors import SigmaviewError, cause_of
from sigmaview.model import Model, load, store
from sigmaview.model.places import finer
from sigmaview.model.results import Results, as_rows
from sigmaview.runtime.console import note

Row = dict[str, Any]


class Job(NamedTuple):
    image: bytes
    with_map: bool = False
    monitored: bool = True


class Served:
    """One thread calls `refresh` and `score`. Others may call the rest."""

    model: Model

    def __init__(self, folder: Path, rate: float, device: str = "cpu", precision: str | None = None) -> None:
        self.folder, self.rate, self._device, self._precision = folder, rate, device, precision
        self.loads, self._watching = 0, threading.Lock()
        self.reload_error: str | None = None
        self._stamp: list[tuple[int, ...]] | None = None

    def refresh(self) -> None:
        """Load the folder if it has changed. Only the first load may fail: later, the earlier model stays."""
        if (stamp := self._files_stamp()) == self._stamp:
            return
        self._stamp = stamp
        try:
            model = load(self.folder, self._device, self._precision)
            model.scorer.calibrations["default"].threshold(self.rate)  # refuses a rate that it cannot keep
        except Exception as error:
            if not self.loads:
                raise
            self.reload_error = str(error) if isinstance(error, SigmaviewError) else cause_of(error)
            log(f"Keeping the earlier model. {self.reload_error}")
            return
        if self.loads:
            log(f"Loaded the changed model in {self.folder}. Drift is watched anew.")
        self.model, self.loads, self.reload_error = model, self.loads + 1, None
        self.reset_drift()

    def reset_drift(self) -> None:
        with self._watching:
            self.monitor = self.model.monitor()

    def health(self) -> dict[str, Any]:
        drift = self.monitor.state
        return {
            "status": "drift" if drift.alarm else "stale model" if self.reload_error else "ok",
            "model": {
                "id": self.model.scorer.record.model_id,
                "revision": self.model.scorer.revision,
                "loads": self.loads,
                "reload_error": self.reload_error,
            },
            "false_alarms": self.rate,
            "drift": asdict(drift),
        }

    def score(self, jobs: Sequence[Job]) -> list[Row]:
        scorer, source = self.model.scorer, open_images([job.image for job in jobs])
        calibration = scorer.calibrations["default"]
        found = Results.join(list(scorer.batches(source, ["uncertainty"], ["default"], self.rate)))
        rows = as_rows(found.verdicts("default", calibration, self.rate))
        for place, at in enumerate(np.flatnonzero(found.readable).tolist()):
            if jobs[at].with_map:
                heat = None if found.heat is None else finer(found.heat[place]).astype(float).round(3).tolist()
                rows[at] |= {"map": heat, "mask_threshold": calibration.mask_threshold(self.rate)}
        self._watch([row["score"] for row, job in zip(rows, jobs, strict=True) if job.monitored])
        return rows

    def _watch(self, scores: list[float | None]) -> None:
        with self._watching:
            before, after = self.monitor.state, self.monitor.update(np.array(scores, float))
        if after.alarm and not before.alarm:
            log(f"Drift alarm after {after.alarm_at:,} images: they are stranger than the normal ones were.")

    def _files_stamp(self) -> list[tuple[int, ...]]:
        try:
            found = [(self.folder / name).stat() for name in (store.RECORD, store.WEIGHTS, store.CALIBRATION)]
        except OSError:
            return []
        return [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]


def log(text: str) -> None:
    with suppress(OSError):  # a full disk or a closed pipe must not stop the scoring
        note(text)
