"""A fitted model, as users see it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sigmaview.data import Images, open_images
from sigmaview.data.sources.channels import in_order
from sigmaview.detect.calibration import DEFAULT_RATE
from sigmaview.detect.monitor import Monitor
from sigmaview.errors import SigmaviewError, explained_shortages
from sigmaview.model import card, folder_swap, store
from sigmaview.model.backbone_folder import write_backbone
from sigmaview.model.calibrating import calibrated
from sigmaview.model.places import Place
from sigmaview.model.results import Columns, Results
from sigmaview.model.scorer import Scorer
from sigmaview.model.similar import find_similar
from sigmaview.model.updating import updated
from sigmaview.runtime.console import note_once
from sigmaview.runtime.device import CPU, find_device


class Distribution(NamedTuple):
    mean: np.ndarray
    sigma: np.ndarray
    space: str


class Model:
    """Made by `sigmaview.fit` or `sigmaview.load`. Results follow the input's order, with NaN for unreadable images."""

    def __init__(self, scorer: Scorer, log: str, folder: Path | None = None) -> None:
        self.scorer, self._log, self.folder = scorer, log, folder
        self.config, self.network, self.device = scorer.record.config, scorer.extractor.network, scorer.extractor.device

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"folder": None}  # a copy must not write to the original's folder

    @property
    def detector_names(self) -> list[str]:
        return list(self.scorer.detectors)

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The lines of the training log."""
        return [json.loads(line) for line in self._log.splitlines()]

    def info(self) -> dict[str, Any]:
        return card.facts(self.scorer)

    def summary(self) -> list[str]:
        return card.summary_lines(self.scorer)

    def __repr__(self) -> str:
        return "\n".join(self.summary())

    def _repr_html_(self) -> str:
        return card.as_html("sigmaview model", self.summary(), {"folder": self.folder or "not saved"})

    def embed(self, images: Images) -> np.ndarray:
        return np.concatenate([part.spread(part.features.embedding) for part in self.scorer.run(open_images(images))])

    def embed_table(self, images: Images) -> Columns:
        """Return the arrays `id`, `embedding`, `uncertainty` and `status`, which go straight into a DataFrame."""
        found = Results.join(list(self.scorer.run(open_images(images), ["uncertainty"])))
        vectors = np.fromiter(found.spread(found.features.embedding), object, len(found.ids))
        return found.columns(embedding=vectors, uncertainty=found.spread(found.features.uncertainty))

    def similar(self, images: Images, among: Images, count: int = 10) -> Columns:
        """Return the arrays `query`, `rank`, `id` and `similarity`. `among` is images, or a file that `embed` wrote."""
        return find_similar(self.scorer, open_images(images), among, count)

    def distribution(self, images: Images) -> Distribution:
        if self.config.space == "none":
            raise SigmaviewError("This model is deterministic and has no posterior. Fit one with --space z or h.")
        if not self._log and self.scorer.record.training_images < 2:
            raise SigmaviewError("This model had too few images to train a posterior. Fit it on more.")
        found = Results.join(list(self.scorer.run(open_images(images), ["mean", "sigma"])))
        return Distribution(found.spread(found.features.mean), found.spread(found.features.sigma), self.config.space)

    def score(
        self, images: Images, false_alarms: float = DEFAULT_RATE, detector: str = "default", channels: str = "rgb"
    ) -> Columns:
        """Return the arrays `id`, `score`, `p_value`, `foreign`, `uncertainty`, `status`, `reason` and `box_*`.

        `channels="bgr"` takes arrays in OpenCV's order.
        """
        scorer = self.scorer  # another thread may update the model meanwhile
        found = scorer.run(in_order(open_images(images), channels), ["uncertainty"], [detector], false_alarms)
        parts = [part.verdicts(detector, scorer.calibrations[detector], false_alarms) for part in found]
        if not scorer.calibrations[detector].promises:
            note_once(scorer.calibrations[detector].describe())
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def monitor(self) -> Monitor:
        """Return a new watch for drift. Give its `update` the default detector's scores as they come."""
        return Monitor(self.scorer.calibrations["default"])

    def locate(self, images: Images, false_alarms: float = DEFAULT_RATE, channels: str = "rgb") -> Iterator[Place]:
        """Yield each image's map, mask and boxes. A good image has any mask at no more than the rate."""
        threshold, source = self.scorer.mask_threshold(false_alarms), in_order(open_images(images), channels)
        return (place for part in self.scorer.run(source, [], ["default"]) for place in part.places(threshold))

    def calibrate(self, images: Images, force: bool = False) -> None:
        """Set new thresholds from images known to be normal. A model that has a folder is updated there.

        `force` keeps the odd ones among them, and accepts a set that would blind the model.
        """
        with explained_shortages():
            self._become(calibrated(self.scorer, open_images(images), force))

    def update(self, good: Images | None = None, bad: Images | None = None) -> None:
        """Let `good` images and their like pass, and sharpen the verdict with `bad` ones. The rate still holds."""
        with explained_shortages():
            self._become(updated(self.scorer, *(None if each is None else open_images(each) for each in (good, bad))))

    def undo(self) -> None:
        """Take back the last `update` or `calibrate` of a model that has a folder."""
        if self.folder is None:
            raise SigmaviewError("Only a model's folder keeps its earlier states. Save the model before changing it.")
        with explained_shortages(), folder_swap.claimed(self.folder):
            self.scorer = store.undo(self.folder, self.scorer)

    def _become(self, scorer: Scorer) -> None:
        if self.folder is not None and scorer is not self.scorer:
            with folder_swap.claimed(self.folder):
                store.replace_calibration(self.folder, self.scorer, scorer)
        self.scorer = scorer

    def export_backbone(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write a folder that timm opens as `local-dir:FOLDER`."""
        write_backbone(self.scorer, Path(folder), overwrite)

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write the model as a folder, whole or not at all."""
        with explained_shortages(), folder_swap.claimed(Path(folder)) as target:
            folder_swap.check_target(target, overwrite)
            with folder_swap.staging(target) as finished:
                store.write_model(finished, self.scorer, self._log)
        self.folder = target


def load(
    folder: str | Path,
    device: str | torch.device = CPU,
    precision: str | None = None,
    backbone: torch.nn.Module | None = None,
) -> Model:
    """Open a model folder. This runs none of its content, downloads nothing and reads nothing outside it.

    A model that was fitted with a module of one's own needs one like it as `backbone`. A copy of it gets the weights.
    """
    with folder_swap.unchanged(Path(folder)):
        scorer = store.read_model(Path(folder), find_device(device), precision, backbone)
        return Model(scorer, store.read_log(Path(folder)), Path(folder).absolute())
