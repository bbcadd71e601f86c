"""The paper's losses and priors. They take and return tensors, and work in any training loop."""

from sigmaview.losses.barlow import BarlowTwinsLoss
from sigmaview.losses.objective import Objective
from sigmaview.losses.priors import MixturePrior, NormalPrior
from sigmaview.losses.vicreg import VICRegLoss

__all__ = ["BarlowTwinsLoss", "MixturePrior", "NormalPrior", "Objective", "VICRegLoss"]
