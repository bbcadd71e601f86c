"""The paper's Eq. 17: invariance + regularisation + beta KL."""

from itertools import combinations

import torch
from torch import Tensor, nn

from sigmaview.config import Config
from sigmaview.losses.barlow import BarlowTwinsLoss
from sigmaview.losses.own import OwnFunction, OwnLoss
from sigmaview.losses.pair import PairLoss
from sigmaview.losses.priors import MixturePrior, NormalPrior, SampledNormalPrior
from sigmaview.losses.vicreg import VICRegLoss
from sigmaview.nn.network import Projection


class Objective(nn.Module):
    def __init__(self, config: Config, own: OwnFunction | None = None) -> None:
        super().__init__()
        self.pair_loss: PairLoss
        if own is not None:
            self.pair_loss = own if isinstance(own, PairLoss) else OwnLoss(own)
        else:
            barlow = config.loss == "barlow"
            self.pair_loss = BarlowTwinsLoss(config.barlow_lambda) if barlow else VICRegLoss(*config.vicreg_weights)
        self.beta = config.kl_weight
        width = config.posterior_width if config.space == "h" else config.projector_width
        mixture = config.prior == "mixture" and config.space != "none"
        normal = SampledNormalPrior() if config.is_clamped else NormalPrior()
        self.prior = MixturePrior(width, config.components) if mixture else normal

    def forward(self, views: Projection) -> dict[str, Tensor]:
        """Return `loss` and its terms. With more than two views, every pair counts equally."""
        pairs = [self.pair_loss.terms(a, b) for a, b in combinations(views.z.unbind(), 2)]
        invariance, regularisation = (torch.stack(term).mean() for term in zip(*pairs, strict=True))
        terms = {"loss": invariance + regularisation, "invariance": invariance, "regularisation": regularisation}
        if views.posterior is not None:
            terms["kl"] = self.prior(*views.posterior, views.draws)
            terms["loss"] = terms["loss"] + self.beta * terms["kl"]
        return terms
