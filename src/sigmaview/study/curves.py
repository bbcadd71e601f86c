"""Measure a cell while it trains, to see whether accuracy and the sigma detectors are still moving."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sigmaview.config import Config
from sigmaview.data import OK, ImageSource, PixelRule, find_white_level, read_batches, row_batches
from sigmaview.data.sources.source import spread
from sigmaview.detect import Features
from sigmaview.detect.heads import SigmaMean, SigmaStd
from sigmaview.evaluate.bench import BATCH_PIXELS
from sigmaview.evaluate.classification import accuracy, knn_votes
from sigmaview.evaluate.labels import classes_of, has_classes, numbered
from sigmaview.evaluate.metrics import auroc
from sigmaview.evaluate.options import KnnOptions
from sigmaview.kernels.precision import uses_bf16
from sigmaview.nn import Network
from sigmaview.runtime.device import autocast, memory_format
from sigmaview.study.results import Record
from sigmaview.study.roles import Roles

MOST_IMAGES = 10_000
PREFIX = "curve/"


@dataclass(frozen=True)
class Watcher:
    """An `on_epoch` hook. It measures after the first epoch, each `every`-th and the last."""

    roles: Roles
    config: Config
    every: int

    def __call__(self, network: Network, epoch: int) -> dict[str, float]:
        if epoch % self.every and epoch not in (1, self.config.epochs):
            return {}
        (train, known), (test, normal) = (self._features(network, role) for role in ("train", "test"))
        found: Record = {}
        if has_classes(train) and has_classes(test):
            classes = classes_of(train, test)
            labels, truth = (torch.from_numpy(numbered(source, classes)) for source in (train, test))
            votes = knn_votes(normal.embedding, known.embedding, labels, len(classes), KnnOptions())
            found["knn"] = accuracy(votes, truth)["top1"]
        if normal.sigma is not None:
            usual = known.need("sigma").mean(dim=0)
            found |= {f"{name}/test": float(scores.mean()) for name, scores in _scores(normal, usual).items()}
            for role in self.roles.foreign:
                foreign = _scores(self._features(network, role)[1], usual)
                for name, scores in _scores(normal, usual).items():
                    found[f"{name}/{role}"] = float(foreign[name].mean())
                    found[f"auroc/{name}/{role}"] = auroc(scores, foreign[name])
        return {PREFIX + name: value for name, value in found.items()}

    def _features(self, network: Network, role: str) -> tuple[ImageSource, Features]:
        whole, device, side = self.roles.sets[role], next(network.parameters()).device, self.config.side
        source = whole.subset(spread(np.arange(len(whole)), MOST_IMAGES))
        rule, readable, parts = PixelRule(side, find_white_level(self.roles.sets["train"])), [], []
        for batch in read_batches(source, rule, row_batches(len(source), max(1, BATCH_PIXELS // side**2))):
            images = torch.from_numpy(batch.pixels).to(device).permute(0, 3, 1, 2) / 255
            with autocast(device, uses_bf16(device, self.config.precision)):
                pooled = network.backbone(images.contiguous(memory_format=memory_format(device))).float()
            sigma = None if network.space == "none" else network.posterior(pooled).sigma.cpu()
            readable.append(np.array(batch.status) == OK)
            parts.append(Features(network.embedding(pooled).cpu(), sigma=sigma)[readable[-1]])
        return source.subset(np.flatnonzero(np.concatenate(readable))), Features.join(parts)


def _scores(features: Features, usual: Tensor) -> dict[str, np.ndarray]:
    """The paper's two detectors, and how far sigma strays from its mean over the training images."""
    stray = (features.need("sigma") - usual).square().mean(dim=1).sqrt()
    scores = {"sigma_mean": SigmaMean()(features), "sigma_std": SigmaStd()(features), "sigma_stray": stray}
    return {name: values.numpy() for name, values in scores.items()}


def curves_in(log: Iterable[Record]) -> dict[str, list[float]]:
    """Turn the measured lines of a training log into one list for each name, and one for the epochs."""
    lines = [line for line in log if any(name.startswith(PREFIX) for name in line)]
    names = [name for name in lines[-1] if name == "epoch" or name.startswith(PREFIX)] if lines else []
    return {name.removeprefix(PREFIX): [line.get(name) for line in lines] for name in names}  # type: ignore[misc]
