"""One batch's loss, as a pure function of its images and its random numbers, so that it compiles as one graph."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sigmaview.config import Config
from sigmaview.kernels.attention import training_attention
from sigmaview.losses import Objective
from sigmaview.losses.own import OwnFunction
from sigmaview.nn import Network, Projection
from sigmaview.nn.backbones import view_side
from sigmaview.nn.gaussian import share_near_bounds
from sigmaview.runtime.device import autocast, memory_format
from sigmaview.train.distributed import gather_batch
from sigmaview.views import Views, geometry


class StepInputs(NamedTuple):
    """The first four hold this process's share of the batch."""

    images: Tensor  # uint8 [n, s, s, 3]; for a frozen backbone, the features of precomputed views, [n, V, width]
    aspect: Tensor
    uniforms: Tensor  # [V, n, UNIFORMS]
    rotations: Tensor  # [n], the rotation head's targets, in multiples of 90 degrees
    noise: Tensor  # [V, K, N, D]


class Observed(NamedTuple):
    """Detached values of one step, for the log and for MINE. `h` and `z` are one draw of two views."""

    terms: dict[str, Tensor]
    view: Tensor
    h: Tensor
    z: Tensor
    embedding: Tensor


class Learner(nn.Module):
    def __init__(self, network: Network, config: Config, bf16: bool, loss: OwnFunction | None = None) -> None:
        super().__init__()
        self.network = network
        self.objective = Objective(config, loss)
        self.frozen, self.turn_weight, self.bf16 = config.frozen, config.turn_weight, bf16
        self.views = Views(view_side(network.backbone, config), config.views)

    def forward(self, inputs: StepInputs) -> tuple[Tensor, Observed]:
        view, features = (inputs.images[:, 0], inputs.images.transpose(0, 1)) if self.frozen else self._encode(inputs)
        whole_batch = gather_batch(features)
        with autocast(features.device, self.bf16):
            projection = self.network.project(whole_batch, inputs.noise)
        terms = self.objective(projection)
        if self.network.turn_head is not None:
            logits = self.network.turn_head(features).flatten(0, 1)
            terms["turn"] = functional.cross_entropy(logits, inputs.rotations.repeat(len(features)))
            terms["loss"] = terms["loss"] + self.turn_weight * terms["turn"]
        return terms["loss"], self._observe(terms, view, projection)

    def _encode(self, inputs: StepInputs) -> tuple[Tensor, Tensor]:
        pixels = inputs.images
        if self.network.turn_head is not None:
            pixels = geometry.rotate(pixels.permute(0, 3, 1, 2), inputs.rotations).permute(0, 2, 3, 1)
        aspect = torch.where(inputs.rotations % 2 == 1, 1 / inputs.aspect, inputs.aspect)
        views, layout = self.views(pixels, aspect, inputs.uniforms), memory_format(pixels.device)
        with autocast(pixels.device, self.bf16), training_attention(views[0], self.bf16):
            features = [self.network.backbone(view.contiguous(memory_format=layout)) for view in views]
        return views[0], torch.stack(features).to(inputs.noise.dtype)

    @torch.no_grad()
    def _observe(self, terms: dict[str, Tensor], view: Tensor, projection: Projection) -> Observed:
        terms = {name: value.detach() for name, value in terms.items()}
        embedding = projection.h[0, 0]
        if projection.posterior is not None:
            mean, sigma = projection.posterior
            terms["sigma_mean"] = sigma.mean()
            terms["sigma_std"] = sigma.std(dim=-1).mean()
            terms["sigma_near_bound"] = share_near_bounds(sigma)
            embedding = mean[0] if self.network.embeds_mean else embedding
        h, z = (values[:2, 0].detach().float() for values in (projection.h, projection.z))
        return Observed(terms, view.detach(), h, z, embedding.detach())
