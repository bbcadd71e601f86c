"""Compilation and CUDA graphs, applied to a step from outside."""

import shutil
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from sigmaview.config import OWN_LOSS, Config
from sigmaview.nn.module_backbone import ModuleBackbone
from sigmaview.runtime.console import note
from sigmaview.runtime.processes import world_size
from sigmaview.train.learner import Observed, StepInputs
from sigmaview.train.step import Step

EAGER_STEPS_BEFORE_CAPTURE = 3
STEPS_THAT_REPAY_COMPILING = 15_000
TRIED_BACKBONES = ("ConvNet", "ResNet", "VisionTransformer")  # others may wait for the device, which breaks a graph


class CapturedStep:
    """Replay the whole step as one CUDA graph.

    The warm-up steps are real training steps, and capture executes nothing, so no state needs to be restored.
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
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.observed = self.step(self.inputs)
        self.graph.replay()
        return self.observed

    def _warm_up(self) -> Observed:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            observed = self.step(self.inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return observed


def accelerate(step: Step, config: Config, steps_left: int = 0) -> Callable[[StepInputs], Observed]:
    """A setting that is None takes the fast path where it is known to work and to pay."""
    is_tried = _is_tried(step, config)
    pays = is_tried and not config.frozen and steps_left >= STEPS_THAT_REPAY_COMPILING
    if config.compile or (config.compile is None and pays and _can_compile()):
        note("Compiling the training step, which takes a minute or two.")
        # torch limits how often one function is recompiled, and a study builds many learners in one process.
        torch.compiler.reset()
        step.compute = torch.compile(step.compute, fullgraph=world_size() == 1, dynamic=False)
    return CapturedStep(step) if config.capture or (config.capture is None and is_tried) else step


def _is_tried(step: Step, config: Config) -> bool:
    backbone = step.learner.network.backbone
    known = (
        not isinstance(backbone, ModuleBackbone)
        and type(getattr(backbone, "net", backbone)).__name__ in TRIED_BACKBONES
    )
    on_one_gpu = step.bad_in_a_row.device.type == "cuda" and world_size() == 1
    return on_one_gpu and config.loss != OWN_LOSS and (config.frozen or known)


def _can_compile() -> bool:
    """Triton builds a small C extension for its kernels, and needs a GPU from Volta on."""
    has_tools = find_spec("triton") and shutil.which("gcc") and Path(sysconfig.get_path("include"), "Python.h").exists()
    return bool(has_tools) and torch.cuda.get_device_capability() >= (7, 0)
