"""What a caller adds to a training run, beyond its settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from sigmaview.errors import SigmaviewError
from sigmaview.losses.own import OwnFunction
from sigmaview.nn import Network

OnLog = Callable[[dict[str, float]], object]
OnEpoch = Callable[[Network, int], Mapping[str, float] | None]
LOOP_FACTS = {"step", "epoch", "seconds", "lr", "effective_rank"}


@dataclass(frozen=True)
class Hooks:
    on_log: OnLog | None = None
    on_epoch: OnEpoch | None = None
    deadline: float = math.inf  # of time.monotonic
    loss: OwnFunction | None = None

    def measure(self, network: Network, epoch: int) -> Mapping[str, float]:
        """Call `on_epoch` so that it changes neither the running statistics nor the random numbers of the run."""
        if self.on_epoch is None:
            return {}
        modes = {module: module.training for module in network.modules()}
        network.eval()
        with torch.random.fork_rng([]), torch.no_grad():
            measured = self.on_epoch(network, epoch) or {}
        for module, mode in modes.items():
            module.training = mode
        if not isinstance(measured, Mapping):
            raise SigmaviewError("on_epoch must return a dict of numbers, or nothing.")
        return {name: float(value) for name, value in measured.items() if name not in LOOP_FACTS}
