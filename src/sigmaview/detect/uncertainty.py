"""How little an image pins its embedding down: the scale of a Gaussian, trained by likelihood."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from sigmaview.detect.detector import Features
from sigmaview.kernels.search import nearest

# With a few hundred images, anything more than a linear map with a ridge penalty overfits.
RIDGE = 0.5
STATISTICS_WEIGHT = 0.25
SMALLEST_SQUARED_ERROR = 1e-2
BLANK_UNCERTAINTY = 2**0.5  # the distance between two unrelated unit vectors


class UncertaintyHead(nn.Module):
    """Predicts the root mean square distance from a picture's unit-length embedding to the clean image's.

    The log of that is linear in the embedding, the early layer's statistics and the log distance to clean images.
    """

    bank: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, neighbours: int, floor: float) -> None:
        super().__init__()
        self.neighbours, self.floor = neighbours, floor
        self.bank = nn.Buffer(torch.empty(0))
        self.weight = nn.Buffer(torch.empty(0))
        self.bias = nn.Buffer(torch.zeros(()))

    def forward(self, embedding: Tensor, statistics: Tensor) -> Tensor:
        return (self._inputs(embedding, statistics) @ self.weight + self.bias).clamp(-10, 5).exp()

    def _inputs(self, embedding: Tensor, statistics: Tensor) -> Tensor:
        unit = normalize(embedding)
        # The very nearest may be the image itself.
        distances = nearest(unit, self.bank, self.neighbours + 1)[0][:, min(1, len(self.bank) - 1) :]
        return torch.cat([distances.clamp(min=self.floor).mean(dim=1, keepdim=True).log(), unit, statistics], dim=1)

    @torch.enable_grad()
    def fit(self, clean: Tensor, *degraded: Features) -> None:
        """Maximise the likelihood of the `clean` embeddings, given each set of degraded pictures of the same images."""
        self.bank = normalize(clean)
        pictures = Features.join(degraded)
        errors = (normalize(pictures.embedding) - self.bank.repeat(len(degraded), 1)).square().sum(dim=1)
        errors += SMALLEST_SQUARED_ERROR
        inputs = self._inputs(pictures.embedding, pictures.need("statistics"))
        centre, spread = inputs.mean(dim=0), inputs.std(dim=0)
        scale = 1 / (spread + 0.1 * spread.median() + 1e-6)
        scale[1 + clean.shape[1] :] *= STATISTICS_WEIGHT
        inputs = (inputs - centre) * scale
        weight, bias = torch.zeros_like(centre, requires_grad=True), (errors.mean().log() / 2).requires_grad_()
        optimiser = torch.optim.LBFGS([weight, bias], max_iter=50, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimiser.zero_grad()
            log_scale = (inputs @ weight + bias).clamp(-10, 5)
            value = (log_scale + errors * (-2 * log_scale).exp() / 2).mean() + RIDGE * weight[1:].square().sum()
            value.backward()
            return value

        optimiser.step(loss)
        self.weight = (weight * scale).detach()
        self.bias = (bias - centre @ self.weight).detach()
