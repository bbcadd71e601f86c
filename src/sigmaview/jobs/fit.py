"""`fit`: from unlabelled images to a calibrated model. Every recipe runs through here."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sigmaview.config import Config
from sigmaview.data import ImagePool, Images, ImageSource, PixelRule, find_white_level, open_images
from sigmaview.data.sources.source import digest
from sigmaview.detect.catalogue import build_detectors
from sigmaview.errors import explained_shortages
from sigmaview.jobs import steps
from sigmaview.jobs.bringing import prepare
from sigmaview.jobs.detail import build_extractor, choose_detail
from sigmaview.jobs.extraction import Extracted
from sigmaview.jobs.reading import read_images, read_region, with_every_pixel_seen, with_sizes
from sigmaview.jobs.split import Split, split_images
from sigmaview.model import Model, load
from sigmaview.model.origins import remember_origin
from sigmaview.nn import Network
from sigmaview.runtime.device import CPU, autocast, find_device, note_idle_gpu, true_float32
from sigmaview.runtime.processes import on_first, process_group
from sigmaview.train.checkpoint import TrainState
from sigmaview.train.feed import Feed
from sigmaview.train.hooks import Hooks, OnEpoch, OnLog
from sigmaview.train.loop import Trainer, check_can_train
from sigmaview.train.workspace import Workspace, open_workspace


def fit(
    images: Images,
    out: str | Path | None = None,
    *,
    recipe: str | Path = "adapt",
    device: str | torch.device = CPU,
    region: Images | None = None,
    resume: bool = False,
    overwrite: bool = False,
    deadline: float = math.inf,
    on_log: OnLog | None = None,
    on_epoch: OnEpoch | None = None,
    **settings: Any,
) -> Model:
    """Learn from `images`, and save the model in the folder `out` if one is given.

    `resume` goes on from a checkpoint, and `overwrite` replaces a model or an unfinished run.
    `settings` change the `recipe`. They are fields of `Config`, such as `loss="vicreg"` or `views={"rotate": True}`.
    `backbone` may also be an earlier model or an `nn.Module`, and `loss` a function of two [N, D] tensors.
    `region` is a mask image: white is inspected, and black ignored.
    Past `deadline`, a time of `time.monotonic`, training saves its state and raises `errors.Interrupted`.
    `on_log` gets each line of the training log. `on_epoch` gets the network and the epoch, and may add to that line.
    """
    (config, brought, loss, left_to_recipe), device = prepare(recipe, settings), find_device(device)
    hooks, module = Hooks(on_log, on_epoch, deadline, loss), brought if isinstance(brought, torch.nn.Module) else None
    with isolated(config, device), process_group(device), open_workspace(out, resume, overwrite) as workspace:
        source, mask = open_images(images, prefer="train"), read_region(region, config)
        config = with_sizes(config, source)
        # Under torchrun, `on_first` runs a step in one process and shares its result. Otherwise it just runs it.
        config = on_first(lambda: workspace.with_saved_settings(config, left_to_recipe))
        if not on_first(lambda: workspace.has_run_of(config)):  # a resumed run keeps the size that it began with
            config = with_every_pixel_seen(config)
        state = on_first(lambda: workspace.starting_state(TrainState(config, _fingerprint(source, mask))))
        if state is None:  # the run has finished already
            return load(workspace.model_folder, device, config.precision, module)

        network = Network(config, config.pretrained, brought).to(device)
        level = find_white_level(source)
        detail, side = on_first(lambda: choose_detail(network, source, config, level, mask))
        pool = read_images(
            source, config, PixelRule(config.canvas or config.side, level, detail.frame if detail else None)
        )
        split = on_first(lambda: split_images(pool, config))
        on_first(workspace.begin)
        train_backbone(network, pool, split, state, workspace, hooks)

        def finish() -> Model:
            detectors = build_detectors(config)
            extracted = Extracted(
                build_extractor(network, config, detail, mask, brought), pool, split, detectors.values()
            )
            spectrum = steps.checked_spectrum(extracted)
            train_heads(extracted, state, workspace, hooks)
            detectors, calibrations = steps.fit_and_calibrate(detectors, extracted, side)
            scorer = steps.assemble(extracted, detectors, calibrations, spectrum, state.data_fingerprint)
            remember_origin(scorer.record.model_id, source.location)
            return workspace.finish(scorer)

        model = on_first(finish, share=False)
        return model or load(workspace.model_folder, device, config.precision, module)  # as the other processes do


def _fingerprint(source: ImageSource, mask: np.ndarray | None) -> str:
    return source.fingerprint() if mask is None else digest([source.fingerprint(), mask.tobytes()])


@contextmanager
def isolated(config: Config, device: torch.device) -> Iterator[None]:
    """The caller's random state, gradient mode and precision neither reach the run nor are changed by it."""
    check_can_train(config, device)
    note_idle_gpu(device)
    with explained_shortages(), torch.random.fork_rng([]), torch.enable_grad(), autocast(device, False), true_float32():
        torch.default_generator.manual_seed(config.seed)
        yield


def train_backbone(
    network: Network, pool: ImagePool, split: Split, state: TrainState, workspace: Workspace, hooks: Hooks
) -> None:
    """A backbone that learns trains together with the paper's heads."""
    config, device = state.config, next(network.parameters()).device
    if not config.frozen:
        feed = Feed(pool, np.flatnonzero(split.training), config, device)
        Trainer(network, feed, state, workspace.folder, hooks).run()


def train_heads(extracted: Extracted, state: TrainState, workspace: Workspace, hooks: Hooks) -> None:
    """Train the uncertainty head, and behind a frozen backbone the paper's, on features of images and their views."""
    extractor, altered = extracted.extractor, extracted.split.altered
    if state.config.frozen and altered.sum() > 1:
        pairs = torch.stack([extracted.of(altered).need("pooled"), extracted.viewed.need("pooled")], dim=1)
        feed = Feed(extracted.pool, np.flatnonzero(altered), state.config, extractor.device, ready=pairs)
        Trainer(extractor.network, feed, state, workspace.folder, hooks).run()
    steps.train_uncertainty(extracted)
