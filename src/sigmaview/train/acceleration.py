"""Compilation and CUDA graphs, applied to a step from outside."""

from collections.abc import Callable

import torch

from sigmaview.config import Config
from sigmaview.runtime.console import note
from sigmaview.runtime.processes import world_size
from sigmaview.train.learner import Observed, StepInputs
from sigmaview.train.step import Step

EAGER_STEPS_BEFORE_CAPTURE = 3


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


def accelerate(step: Step, config: Config) -> Callable[[StepInputs], Observed]:
    if config.compile:
        note("Compiling the training step, which takes a minute or two.")
        # torch limits how often one function is recompiled, and a study builds many learners in one process.
        torch.compiler.reset()
        step.compute = torch.compile(step.compute, fullgraph=world_size() == 1, dynamic=False)
    return CapturedStep(step) if config.capture else step
