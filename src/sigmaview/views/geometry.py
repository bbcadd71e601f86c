"""Crop, flip, turn and blur. Each is a pair of matrices an image: one for its rows, one for its columns."""

import torch
from torch import Tensor


def resampling_matrix(start: Tensor, length: Tensor, source: int, size: int, reverse: Tensor) -> Tensor:
    """Return [n, size, source] weights that stretch a span of pixels to `size`, bilinear with antialiasing."""
    start, length = start[:, None, None], length[:, None, None]
    places = torch.arange(size, device=start.device)[:, None] + 0.5
    pixels = torch.arange(source, device=start.device) + 0.5
    step = length / size
    centres = start + step * torch.where(reverse[:, None, None], size - places, places)
    reach = step.clamp(min=1)
    inside = (pixels > start) & (pixels < start + length)
    weights = (reach - (pixels - centres).abs_()).clamp_(min=0).mul_(inside)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def blur_matrix(sigma: Tensor, size: int, radius: int) -> Tensor:
    """Return [n, size, size] Gaussian weights with reflected edges. A sigma of 0 gives the identity."""
    offsets = torch.arange(-radius, radius + 1, device=sigma.device)
    # The floor keeps denormal numbers, which are very slow on CPUs, out of the products.
    exponents = -0.5 * (offsets / sigma.clamp(min=1e-3)[:, None]).square()
    kernel = exponents.clamp(min=-30).softmax(dim=1)
    reached = (torch.arange(size, device=sigma.device)[:, None] + offsets).abs()
    reflected = (size - 1) - (size - 1 - reached).abs()
    shape = (len(sigma), size, len(offsets))
    return kernel.new_zeros(len(sigma), size, size).scatter_add_(
        2, reflected.expand(shape), kernel[:, None].expand(shape)
    )


def apply_matrices(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    across = (images.flatten(1, 2) @ columns.mT).unflatten(1, (images.shape[1], -1))
    return rows[:, None] @ across


def crop(images: Tensor, box: Tensor, size: int, flip: Tensor, vertical_flip: Tensor) -> Tensor:
    top, left, height, width = box.unbind(dim=1)
    rows = resampling_matrix(top, height, images.shape[2], size, vertical_flip)
    columns = resampling_matrix(left, width, images.shape[3], size, flip)
    return apply_matrices(images, rows, columns)


def blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    matrix = blur_matrix(sigma, images.shape[-1], radius)
    return apply_matrices(images, matrix, matrix)


def turn(images: Tensor, turns: Tensor) -> Tensor:
    turns = turns[:, None, None, None]
    images = torch.where(turns % 2 == 1, images.rot90(1, (2, 3)), images)
    return torch.where(turns >= 2, images.flip(2, 3), images)
