"""One network for the deterministic, H-prob and Z-prob models."""

from typing import NamedTuple

from torch import Tensor, nn

from sigmaview.config import Config
from sigmaview.kernels.matmul import Linear
from sigmaview.nn.backbones import Brought, build_backbone
from sigmaview.nn.gaussian import ClampedGaussianHead, Gaussian, GaussianHead
from sigmaview.nn.projector import hidden_layers
from sigmaview.runtime.device import at_least_float32


class Projection(NamedTuple):
    """V views of N images on their way to the loss. K is 1 before the stochastic layer."""

    h: Tensor  # [V, K, N, width]
    z: Tensor  # [V, K, N, D]
    posterior: Gaussian | None  # [V, N, D]
    draws: Tensor | None  # h or z, whichever was drawn from the posterior


class Network(nn.Module):
    """Called on float [n, 3, size, size] images in [0, 1], it returns their embeddings."""

    def __init__(self, config: Config, download: bool = False, brought: Brought | None = None) -> None:
        super().__init__()
        self.space = config.space
        self.backbone = build_backbone(config, download, brought)
        # A frozen backbone's own features serve better than a head trained on a few hundred images.
        self.embeds_mean = config.space == "h" and not config.frozen
        self.width = config.posterior_width if self.embeds_mean else self.backbone.width
        self.noise_width = {"h": config.posterior_width, "z": config.projector_width, "none": 0}[config.space]

        inputs = config.posterior_width if config.space == "h" else self.backbone.width
        # The clamped head's last hidden layer is linear.
        self.projector = hidden_layers(inputs, config.projector_width, config.projector_layers - 1 - config.is_clamped)
        last = config.projector_width if len(self.projector) else inputs
        if config.space != "z" or config.is_clamped:
            self.projector.append(Linear(last, config.projector_width, bias=False))
            last = config.projector_width
        if config.space != "none":
            head = ClampedGaussianHead if config.is_clamped else GaussianHead
            self.gaussian = head(last if config.space == "z" else self.backbone.width, self.noise_width)
        self.turn_head = nn.Linear(self.backbone.width, 4) if config.turn_weight else None

    def forward(self, images: Tensor) -> Tensor:
        return self.embedding(self.backbone(images))

    def embedding(self, features: Tensor) -> Tensor:
        return self.gaussian(features).mean if self.embeds_mean else at_least_float32(features)

    def posterior(self, features: Tensor) -> Gaussian:
        return self.gaussian(self.projector(features) if self.space == "z" else features)

    def project(self, features: Tensor, noise: Tensor) -> Projection:
        """Take the backbone's features, [V, N, width], and standard normal noise, [V, K, N, noise_width]."""
        h = features.unsqueeze(1)
        if self.space == "none":
            return Projection(h, self.projector(h), None, None)
        posterior = self.posterior(features)
        draws = posterior.draw(noise)
        if self.space == "h":
            return Projection(draws, self.projector(draws), posterior, draws)
        return Projection(h, draws, posterior, draws)
