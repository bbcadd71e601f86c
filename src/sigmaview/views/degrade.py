"""Ways to take information out of float [n, 3, s, s] images. `strength` is [n], from 0 to 1."""

from collections.abc import Callable

import torch
from torch import Generator, Tensor

from sigmaview.views import geometry


def _uniform(images: Tensor, generator: Generator, *shape: int) -> Tensor:
    return torch.rand(len(images), *shape, generator=generator).to(images.device)


def blur(images: Tensor, strength: Tensor, generator: Generator) -> Tensor:
    """A Gaussian blur whose sigma reaches 4% of the side."""
    side = images.shape[-1]
    return geometry.blur(images, 0.04 * side * strength, radius=max(1, side // 8))


def crop(images: Tensor, strength: Tensor, generator: Generator) -> Tensor:
    """Enlarge a square at a random place, whose side falls from the whole to a fifth."""
    side = images.shape[-1]
    extent = (side * 0.2**strength).round()[:, None].expand(-1, 2)
    box = torch.cat([(_uniform(images, generator, 2) * (side - extent + 1)).floor(), extent], dim=1)
    never = torch.zeros_like(strength, dtype=torch.bool)
    return geometry.crop(images, box, side, never, never)


def noise(images: Tensor, strength: Tensor, generator: Generator) -> Tensor:
    """Gaussian noise whose sigma reaches a quarter of the range."""
    values = torch.randn(images.shape, generator=generator).to(images.device)
    return (images + 0.25 * strength[:, None, None, None] * values).clamp(0, 1)


def occlusion(images: Tensor, strength: Tensor, generator: Generator) -> Tensor:
    """A grey square at a random place, which covers up to half of the image."""
    side = images.shape[-1]
    extent = (side * (strength / 2).sqrt())[:, None, None]
    offsets = torch.arange(side, device=images.device) - _uniform(images, generator, 2, 1) * (side - extent)
    rows, columns = ((offsets >= 0) & (offsets < extent)).unbind(dim=1)
    return images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0.5)


DEGRADATIONS: dict[str, Callable[[Tensor, Tensor, Generator], Tensor]] = {
    "blur": blur,
    "crop": crop,
    "occlusion": occlusion,
    "noise": noise,
}
# Occlusion stays out of training, so that it can test whether the uncertainty generalises.
TRAINED_DEGRADATIONS = ("blur", "noise", "crop")


def degraded(images: Tensor) -> Tensor:
    """Give each image one of the trained degradations, at a random strength."""
    images = images.clone()
    kinds, strengths = torch.randint(len(TRAINED_DEGRADATIONS), (len(images),)), torch.rand(len(images))
    for kind, name in enumerate(TRAINED_DEGRADATIONS):
        if (chosen := kinds == kind).any():
            strength = strengths[chosen].to(images.device)
            images[chosen] = DEGRADATIONS[name](images[chosen], strength, torch.default_generator)
    return images
