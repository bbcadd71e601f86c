"""MINE: lower bounds on mutual information, in nats, trained beside the model on detached values."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from sigmaview.train.learner import Observed
from sigmaview.train.step import step_unless

HIDDEN = 1024
VIEW_SIDE = 32
LEARNING_RATE = 3e-4


class InformationEstimator(nn.Module):
    """One statistics network with its own optimiser. Estimates above ln(batch size) are unreliable."""

    def __init__(self, x_width: int, y_width: int, hidden: int, device: torch.device | None = None) -> None:
        super().__init__()
        # The first layer is split, so that true and shuffled pairs share its two halves.
        self.from_x, self.from_y = nn.Linear(x_width, hidden), nn.Linear(y_width, hidden, bias=False)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 1))
        self.log_partition = nn.Buffer(torch.zeros(()))
        self.to(device)
        self.optimiser = torch.optim.Adam(self.parameters(), lr=LEARNING_RATE, fused=True)

    def update(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the Donsker-Varadhan bound on this batch, taken before learning from it."""
        from_x, from_y = self.from_x(_standardised(x)), self.from_y(_standardised(y))
        # Batches come in random order, so a roll pairs each x with an independent y.
        joint, apart = self.rest(from_x + torch.stack([from_y, from_y.roll(1, dims=0)]))[..., 0]
        log_partition = apart.logsumexp(dim=0) - math.log(len(apart))
        sound = (joint.mean() - log_partition).isfinite()
        # A moving average in the denominator takes most of the bias out of the gradient.
        moved = torch.logaddexp(self.log_partition + math.log(0.9), log_partition.detach() + math.log(0.1))
        self.log_partition.copy_(torch.where(sound, moved, self.log_partition))
        self.optimiser.zero_grad()
        ((log_partition - self.log_partition).exp() - joint.mean()).backward()
        step_unless((~sound).float(), self.optimiser)
        return (joint.mean() - log_partition).detach()


def _standardised(values: Tensor) -> Tensor:
    """Standardising leaves mutual information unchanged, and keeps the critic's inputs steady as the model learns."""
    centred = values.detach() - values.detach().mean(dim=0)
    return centred / (centred.std() + 1e-8)


class InformationMeter(nn.Module):
    """The paper's four pairs: I(V;H), I(H;H'), I(H;Z) and I(Z;Z')."""

    def __init__(self, view_width: int, h_width: int, z_width: int, device: torch.device) -> None:
        super().__init__()
        widths = [(view_width, h_width), (h_width, h_width), (h_width, z_width), (z_width, z_width)]
        self.estimators = [InformationEstimator(*pair, HIDDEN, device) for pair in widths]
        self.registered = nn.ModuleList(self.estimators)

    def update(self, observed: Observed, own: slice) -> dict[str, Tensor]:
        view, (h, other_h), (z, other_z) = observed.view, observed.h[:, own], observed.z[:, own]
        # MPS pools only between sizes that divide each other.
        view = functional.adaptive_avg_pool2d(view.cpu() if view.device.type == "mps" else view, VIEW_SIDE)
        view = view.flatten(1).to(h.device)
        pairs = {"mi_v_h": (view, h), "mi_h_h": (h, other_h), "mi_h_z": (h, z), "mi_z_z": (z, other_z)}
        return {name: each.update(*pair) for each, (name, pair) in zip(self.estimators, pairs.items(), strict=True)}
