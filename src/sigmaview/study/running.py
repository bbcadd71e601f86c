"""Train and evaluate a study's cells, saving after every step so that any run can be continued."""

import importlib.metadata
import math
import os
import platform
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from sigmaview.config import flatten
from sigmaview.errors import Interrupted, SigmaviewError
from sigmaview.evaluate.bench import MEASURES, Bench
from sigmaview.jobs.fit import fit
from sigmaview.jobs.reading import with_sizes
from sigmaview.kernels.precision import uses_bf16
from sigmaview.model import Model, load
from sigmaview.model.store import is_model
from sigmaview.runtime.console import note
from sigmaview.runtime.device import describe_hardware, find_device
from sigmaview.study.cells import Cell, cells_of, short_digest
from sigmaview.study.curves import Watcher, curves_in
from sigmaview.study.definition import read_study, with_overrides
from sigmaview.study.evaluations import Evaluation, evaluations_of, known_roles, possible
from sigmaview.study.results import AXES, MODELS, PLANS, RESULTS, Record, read_record, write_record
from sigmaview.study.roles import Roles
from sigmaview.train.checkpoint import CHECKPOINT, adopt_images
from sigmaview.train.workspace import partial_folder


def run_study(
    name: str,
    out: Path,
    data: Iterable[tuple[str, str]],
    *,
    overrides: Mapping[str, Any] | None = None,
    limits: Mapping[str, int] | None = None,
    shard: tuple[int, int] = (1, 1),
    minutes: float = math.inf,
    device: str = "cpu",
) -> dict[str, int]:
    """Return how many cells this shard has, and how many of them were done before, were done now, and are left."""
    deadline = time.monotonic() + 60 * minutes
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise SigmaviewError("A study runs in one process. For several devices, start one --shard on each.")
    if not 1 <= shard[0] <= shard[1]:
        raise SigmaviewError(f"There is no shard {shard[0]}/{shard[1]}. They count from 1: 1/4 to 4/4.")
    study, settings = with_overrides(read_study(name), overrides or {})
    evaluations, target = evaluations_of(study), find_device(device)
    limits = limits or {}
    roles = Roles(data, {**({} if "all" in limits else study.limits), **limits}, *known_roles(evaluations))
    evaluations = possible(evaluations, roles)
    cells = cells_of(study, settings, roles.facts["train"]["digest"])

    plan = {
        "title": study.title,
        "tables": study.tables,
        "figures": study.figures,
        "protocols": [each.protocol(roles) for each in evaluations],
        "train": roles.facts["train"],
        "setups": {cell.setup: cell.settings for cell in cells},
        "cells": [
            {"key": cell.key, "setup": cell.setup, "settings": {name: cell.settings[name] for name in (*AXES, "seed")}}
            for cell in cells
        ],
    }
    write_record(out / PLANS / f"{Path(name).stem}-{short_digest([plan['cells'], plan['protocols']])}.json", plan)

    jobs = [_Job(cell, out, evaluations, roles, target) for cell in cells[shard[0] - 1 :: shard[1]]]
    waiting = [job for job in jobs if job.pending()]
    try:
        for place, job in enumerate(waiting, len(jobs) - len(waiting) + 1):
            if time.monotonic() < deadline:
                note(f"Cell {place} of {len(jobs)}: {job.cell.key}")
                job.run(deadline, study.evaluate_every)
    except Interrupted as stop:
        if stop.signal_number:
            raise Interrupted("The study has stopped. The same command continues it.", stop.signal_number) from None
    left = sum(job.pending() for job in waiting)
    return {"cells": len(jobs), "done_before": len(jobs) - len(waiting), "done_now": len(waiting) - left, "left": left}


class _Job:
    def __init__(
        self, cell: Cell, out: Path, evaluations: list[Evaluation], roles: Roles, device: torch.device
    ) -> None:
        self.cell, self.out, self.roles, self.device = cell, out, roles, device
        self.path = out / RESULTS / f"{cell.key}.json"
        self.evaluations = [(each, each.protocol(roles)) for each in evaluations]
        self.result: Record = read_record(self.path) if self.path.exists() else {"evaluations": {}}
        had_mine = self.result.get("settings", {}).get("mine", False)
        self.mine = cell.config.mine or had_mine
        # MINE learns beside the model, so asking for it later means training again, to the same weights.
        self.trained = self.path.exists() and had_mine == self.mine

    def missing(self) -> list[tuple[Evaluation, Record]]:
        return [
            (each, protocol) for each, protocol in self.evaluations if protocol["id"] not in self.result["evaluations"]
        ]

    def pending(self) -> bool:
        return not self.trained or bool(self.missing())

    def run(self, deadline: float, every: int | None) -> None:
        cell, sets = self.cell, self.roles.sets
        model = self._model(deadline, every)
        if not self.trained:
            self.result, self.trained = self._facts(model) | {"evaluations": self.result["evaluations"]}, True
            write_record(self.path, self.result)

        missing, bench, benched = sorted(self.missing(), key=lambda pair: pair[0].splits), None, None
        for evaluation, protocol in missing:
            began = time.monotonic()
            if began > deadline:
                return
            if bench is None or benched != evaluation.splits:
                benched = evaluation.splits
                kinds = {each.kind for each, _ in missing if each.splits == benched}
                detectors, wanted = model.detector_names * ("ood" in kinds), MEASURES * ("uncertainty" in kinds)
                bench = Bench(model, sets[benched[0]], sets[benched[1]], cell.config.seed, detectors, wanted)
            outcome = evaluation.run(bench, self.roles)
            seconds = round(time.monotonic() - began, 1)
            self.result["evaluations"][protocol["id"]] = protocol | {"seconds": seconds, "result": outcome}
            write_record(self.path, self.result)

    def _model(self, deadline: float, every: int | None) -> Model:
        """The cell's key holds a digest of the images, so a run may resume on a copy of them with other file times."""
        folder, images = self.out / MODELS / (self.cell.key + "-mine" * self.mine), self.roles.sets["train"]
        if is_model(folder):
            return load(folder, self.device, self.cell.config.precision)
        if (checkpoint := partial_folder(folder.resolve()) / CHECKPOINT).exists():
            adopt_images(checkpoint, images.fingerprint())
        settings: Record = flatten(self.cell.config) | {"mine": self.mine}
        watcher = Watcher(self.roles, with_sizes(self.cell.config, images), every) if every else None
        return fit(images, folder, device=self.device, resume=True, deadline=deadline, on_epoch=watcher, **settings)

    def _facts(self, model: Model) -> Record:
        versions = {name: importlib.metadata.version(name) for name in ("sigmaview", "torch", "timm")}
        return {
            "key": self.cell.key,
            "setup": self.cell.setup,
            "settings": self.cell.settings,
            "train": self.roles.facts["train"],
            "hardware": describe_hardware(self.device, uses_bf16(self.device, self.cell.config.precision)),
            "versions": versions | {"python": platform.python_version()},
            "training": {name: value for line in model.metrics[-1:] for name, value in line.items() if "/" not in name},
            "curves": curves_in(model.metrics),
        }
