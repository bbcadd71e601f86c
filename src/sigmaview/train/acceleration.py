"""Compilation and CUDA graphs, applied to a step from outside."""

import os
import shutil
from collections.abc import Callable

import torch

from sigmaview.config import Config
from sigmaview.errors import SigmaviewError
from sigmaview.messages import note
from sigmaview.processes import world_size
from sigmaview.train.learner import Observed, StepInputs
from sigmaview.train.step import Step

# Compiling takes a minute or two on a small CPU. Runs that see fewer pixels than this do not earn it back.
PIXELS_THAT_REPAY_COMPILING = 5e8
EAGER_STEPS_BEFORE_CAPTURE = 3


class CapturedStep:
    """Replay the whole step as one CUDA graph.

    The steps that warm it up are real ones, and capturing runs nothing, so no state needs to be put back.
    The random numbers and the learning rate are inputs, so every replay sees new ones.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self.calls = 0
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()

    def __call__(self, inputs: StepInputs) -> Observed:
        self.calls += 1
        if self.calls == 1:
            self.inputs = StepInputs(*(values.clone() for values in inputs))
        for fixed, values in zip(self.inputs, inputs, strict=True):
            fixed.copy_(values)
        if self.calls <= EAGER_STEPS_BEFORE_CAPTURE:
            return self._warm_up()
        if self.calls == EAGER_STEPS_BEFORE_CAPTURE + 1:
            self.step.learner.zero_grad()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.observed = self.step(self.inputs)
        self.graph.replay()
        return self.observed

    def _warm_up(self) -> Observed:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            observed = self.step(self.inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return observed


def worth_compiling(config: Config, device: torch.device, images_seen: int) -> bool:
    if config.compile is not None:
        return config.compile
    pixels = images_seen * config.views.count * (config.side * config.views.shrink) ** 2
    able = device.type == "cpu" and world_size() == 1 and shutil.which(os.environ.get("CXX", "g++")) is not None
    return able and not config.frozen and pixels >= PIXELS_THAT_REPAY_COMPILING


def accelerate(step: Step, config: Config, device: torch.device, images_seen: int) -> Callable[[StepInputs], Observed]:
    if worth_compiling(config, device, images_seen):
        note("Compiling the training step, which takes a minute or two. To skip it: --set compile=false")
        # torch keeps few compiled forms of one function, and a study builds many learners in one process.
        torch.compiler.reset()
        step.compute = torch.compile(step.compute, fullgraph=world_size() == 1, dynamic=False)
    if not config.capture:
        return step
    if device.type != "cuda" or world_size() > 1:
        raise SigmaviewError("capture needs one process on a CUDA device. Add --device cuda, or set capture=false.")
    return CapturedStep(step)
