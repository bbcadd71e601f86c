"""The training loop: it steps, logs, saves, and stops when it is asked to or must."""

import dataclasses
import time
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from sigmaview.config import Config
from sigmaview.errors import Interrupted, SigmaviewError
from sigmaview.kernels.precision import uses_bf16
from sigmaview.model.store import METRICS, TENSORBOARD
from sigmaview.nn import Network
from sigmaview.runtime.console import note, progress
from sigmaview.runtime.device import memory_format
from sigmaview.runtime.processes import rank, world_size
from sigmaview.runtime.signals import caught_signals
from sigmaview.train.acceleration import accelerate
from sigmaview.train.checkpoint import CHECKPOINT, TrainState, load_checkpoint, save_checkpoint
from sigmaview.train.distributed import agree, own_share
from sigmaview.train.feed import Feed
from sigmaview.train.hooks import Hooks
from sigmaview.train.learner import Learner
from sigmaview.train.metrics import MetricsLog, effective_rank, singular_values
from sigmaview.train.mine import VIEW_SIDE, InformationMeter
from sigmaview.train.step import Step, warmup_then_cosine

MAX_BAD_IN_A_ROW = 10
MAX_STEPS_A_LINE = 500


def check_can_train(config: Config, device: torch.device) -> None:
    if config.capture and (device.type != "cuda" or world_size() > 1):
        raise SigmaviewError("capture needs one process on a CUDA device. Add --device cuda, or set capture=false.")
    if config.tensorboard and find_spec("tensorboard") is None:
        raise SigmaviewError("TensorBoard is missing. In the sigmaview checkout, run: pip install '.[tensorboard]'")


class Trainer:
    def __init__(self, network: Network, feed: Feed, state: TrainState, folder: Path, hooks: Hooks) -> None:
        config, device = state.config, feed.device
        self.feed, self.state, self.folder, self.network, self.hooks = feed, state, folder, network, hooks
        learner = Learner(network, config, uses_bf16(device, config.precision), hooks.loss)
        learner.to(device, memory_format=memory_format(device)).train()  # type: ignore[call-overload]
        self.step = Step(learner, config, device)
        # A frozen backbone stays out of the checkpoint, since it never changes.
        parts = {name: part for name, part in network.named_children() if not (config.frozen and name == "backbone")}
        self.saved = nn.ModuleDict({**parts, "objective": learner.objective})
        self.optimisers = list(self.step.optimisers)
        self.meter = None
        if config.mine:
            h_width = config.posterior_width if config.space == "h" else network.backbone.width
            with torch.random.fork_rng([]):
                self.meter = InformationMeter(3 * VIEW_SIDE**2, h_width, config.projector_width, device)
            self.saved["mine"] = self.meter
            self.optimisers += [estimator.optimiser for estimator in self.meter.estimators]
        if state.step:
            load_checkpoint(folder / CHECKPOINT, self.saved, self.optimisers)

    def run(self) -> None:
        """Train to the last step. A signal, or the deadline, saves the state and raises Interrupted."""
        config, feed, first = self.state.config, self.feed, self.state.step
        advance = accelerate(self.step, config)
        warmup = min(round(config.warmup_epochs * feed.steps_an_epoch), feed.total_steps // 2)
        if not config.frozen and 2 * len(feed.rows) < config.backbone_warmup_images:
            note(
                f"With {len(feed.rows):,} training images the backbone will hardly move, which protects a pretrained "
                f"one. To train it anyway, lower backbone_warmup_images from {config.backbone_warmup_images:,}."
            )
        saved_at = time.monotonic()
        self.began = saved_at - self.state.seconds
        with ExitStack() as stack:
            signals = stack.enter_context(caught_signals())
            size = feed.batch_size
            bar = stack.enter_context(progress("Training", feed.total_steps * size, done=first * size))
            log = stack.enter_context(closing(self._open_log())) if rank() == 0 else None
            for done, inputs in enumerate(feed.steps(first, self.network.noise_width), first + 1):
                share = warmup_then_cosine(done - 1, feed.total_steps, warmup, config.final_lr_share)
                # Counted for each epoch of the run, so a small set stays low on the ramp however long it trains.
                warmth = done * size / max(1, config.epochs * config.backbone_warmup_images)
                self.step.set_rate(share, min(1, warmth) ** 2)
                observed = advance(inputs)
                epoch_ended = done % feed.steps_an_epoch == 0
                if log is not None:
                    log.add(observed.terms | (self.meter.update(observed, own_share(size)) if self.meter else {}))
                    if epoch_ended or done % MAX_STEPS_A_LINE == 0:
                        line = log.write(
                            done,
                            epoch=done / feed.steps_an_epoch,
                            seconds=time.monotonic() - self.began,
                            lr=config.lr * share,
                            effective_rank=effective_rank(singular_values(observed.embedding)),
                            **(self.hooks.measure(self.network, done // feed.steps_an_epoch) if epoch_ended else {}),
                        )
                        self._pass_on(line, done)
                        bar.set_postfix_str(f"epoch {line['epoch']:.0f}, loss {line['loss']:.4g}", refresh=False)
                bar.update(size)

                now, last = time.monotonic(), done == feed.total_steps
                stop, due = agree(
                    bool(signals) or now > self.hooks.deadline, now - saved_at >= config.checkpoint_seconds
                )
                # Reading the count waits for the device, so it is done only now and then.
                checking = last or done % MAX_BAD_IN_A_ROW == 0
                diverged = checking and self.step.bad_in_a_row.item() >= min(MAX_BAD_IN_A_ROW, done)
                if stop or due or last or diverged:
                    self._save(done)
                    saved_at = time.monotonic()
                if diverged:
                    raise self._divergence(done)
                if stop and (signals or not last):
                    raise Interrupted(f"Stopped at step {done} of {feed.total_steps}. Go on with --resume.", *signals)
        self.network.zero_grad()
        self.network.eval().requires_grad_()

    def _pass_on(self, line: dict[str, float], step: int) -> None:
        try:
            if self.hooks.on_log:
                self.hooks.on_log(dict(line))
        except Exception:  # a logging service that is down should cost no training
            self._save(step)
            raise

    def _divergence(self, step: int) -> SigmaviewError:
        is_kept = self.folder.suffix == ".partial"  # a run with no `out` works in a temporary folder
        kept = f"The last good state is in {self.folder / CHECKPOINT}. " * is_kept
        return SigmaviewError(
            f"Training stopped at step {step}: the loss or its gradient was not finite, step after step. "
            f"{kept}{'Check your loss, or lower' if self.hooks.loss else 'Lower'} lr and start with --overwrite."
        )

    def _open_log(self) -> MetricsLog:
        board = self.folder / TENSORBOARD if self.state.config.tensorboard else None
        return MetricsLog(self.folder / METRICS, self.state.metrics_bytes, board)

    def _save(self, step: int) -> None:
        if rank() == 0:
            logged, seconds = (self.folder / METRICS).stat().st_size, time.monotonic() - self.began
            state = dataclasses.replace(self.state, step=step, seconds=seconds, metrics_bytes=logged)
            save_checkpoint(self.folder / CHECKPOINT, state, self.saved, self.optimisers)
