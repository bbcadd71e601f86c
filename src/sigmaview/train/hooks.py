"""What a caller adds to a training run, beyond its settings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from sigmaview.losses.own import OwnFunction
from sigmaview.nn import Network

OnLog = Callable[[dict[str, float]], object]
OnEpoch = Callable[[Network, int], Mapping[str, float] | None]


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
        network.eval()
        with torch.random.fork_rng([]), torch.no_grad():
            measured = self.on_epoch(network, epoch) or {}
        network.train()
        return {name: float(value) for name, value in measured.items()}
