"""Lay one thumbnail over another, and measure what is left unexplained.

A warp is the affine map, as `affine_grid` takes it, from the places of a `part` to those of the `whole` that holds it.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from sigmaview.kernels.matmul import inner_products
from sigmaview.views.geometry import resampling_matrix

COARSE_SIDE, ALIGNED_SIDE, COMPARED_SIDE = 12, 24, 32
SPANS = {1.0: 1, 0.92: 2, 0.84: 3, 0.76: 4}  # the length of a crop's side, and at how many places it is tried
STEPS, WINDOW = 6, 8


def oriented(pictures: Tensor) -> Tensor:
    """Return [..., 8, s, s]: the four rotations of each picture, and of its mirror image."""
    return torch.stack(
        [each.rot90(turns, (-2, -1)) for each in (pictures, pictures.flip(-1)) for turns in range(4)], -3
    )


@cache
def _spans() -> tuple[Tensor, Tensor]:
    pairs = [((1 - length) * at / max(1, count - 1), length) for length, count in SPANS.items() for at in range(count)]
    return torch.tensor(pairs).unbind(dim=1)  # type: ignore[return-value]


def shrunk(pictures: Tensor, side: int) -> Tensor:
    start, source = torch.zeros(1), pictures.shape[-1]
    weights = resampling_matrix(start, start + source, source, side, start > 0)[0]
    return weights @ pictures.float() @ weights.T


def _unit(pictures: Tensor) -> Tensor:
    values = pictures.flatten(-2)
    return functional.normalize(values - values.mean(dim=-1, keepdim=True), dim=-1)


def coarse_detail(pictures: Tensor) -> Tensor:
    """Turn [..., COARSE_SIDE, COARSE_SIDE] pictures into unit vectors without their smoothest parts."""
    return functional.normalize(inner_products(pictures.flatten(-2), _coarse_filter()), dim=-1)


@cache
def _coarse_filter() -> Tensor:
    return _detail(torch.eye(COARSE_SIDE**2).unflatten(1, (COARSE_SIDE, -1)), 3).flatten(1).T.contiguous()


def best_crops(wholes: Tensor, parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Try each of the [n, k] `parts`, which `coarse_detail` made, in every orientation on crops of its whole.

    Return the best correlation, [n, k], with its orientation and its warp.
    """
    (starts, lengths), side = _spans(), wholes.shape[-1]
    weights = resampling_matrix(starts * side, lengths * side, side, COARSE_SIDE, starts < 0).flatten(0, 1)
    crops = inner_products(inner_products(wholes.mT.float().contiguous(), weights).mT.contiguous(), weights)
    crops = crops.view(len(wholes), len(starts), COARSE_SIDE, len(starts), COARSE_SIDE).transpose(2, 3)
    places = oriented(torch.arange(COARSE_SIDE**2).view(COARSE_SIDE, -1)).flatten()
    turned = parts.flatten(0, 1).index_select(1, places).view(len(wholes), -1, COARSE_SIDE**2)
    products = turned @ coarse_detail(crops).flatten(1, 2).mT
    correlation, best = products.view(*parts.shape[:2], -1).max(dim=2)
    orientation, down, across = torch.unravel_index(best, (8, len(starts), len(starts)))
    centres, zero = 2 * starts + lengths - 1, torch.zeros_like(correlation)
    warps = torch.stack([lengths[across], zero, centres[across], zero, lengths[down], centres[down]], dim=2)
    return correlation, orientation, warps.unflatten(2, (2, 3))


def _warped(pictures: Tensor, warps: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Also return a mask of the places that lie within the picture."""
    grid = functional.affine_grid(warps, [len(warps), 1, *pictures.shape[1:]], align_corners=False)
    values = functional.grid_sample(pictures[:, None], grid, mode, "border", align_corners=False)[:, 0]
    return values, (grid[..., 0].abs() <= 1) & (grid[..., 1].abs() <= 1)


def _detail(pictures: Tensor, side: int) -> Tensor:
    """Take away what a picture with `side` pixels across would hold."""
    start = torch.zeros(1)
    up = resampling_matrix(start, start + side, side, pictures.shape[-1], start > 0)[0]
    return pictures - up @ shrunk(pictures, side) @ up.T


def refined(wholes: Tensor, parts: Tensor, warps: Tensor) -> Tensor:
    """Improve the warps by Gauss-Newton steps, in the inverse compositional form of Lucas and Kanade's method."""
    wholes, target = shrunk(wholes, ALIGNED_SIDE), _unit(_detail(shrunk(parts, ALIGNED_SIDE), 4))
    places = (torch.arange(ALIGNED_SIDE) + 0.5) * 2 / ALIGNED_SIDE - 1
    down, across = torch.gradient(target.view_as(wholes), spacing=2 / ALIGNED_SIDE, dim=(1, 2))
    slopes = [slope * factor for slope in (across, down) for factor in (places, places[:, None], 1)]
    jacobian = torch.stack(slopes, dim=1).flatten(2)
    hessian = jacobian @ jacobian.mT
    solver = torch.linalg.solve(hessian + torch.eye(6) * 1e-2, jacobian)
    for _ in range(STEPS):
        values, inside = _warped(wholes, warps, "bilinear")
        errors = (_unit(_detail(values, 4)) - target) * inside.flatten(1)
        step = (solver @ errors[:, :, None]).view(-1, 2, 3).clamp(-0.1, 0.1)
        warps = warps @ torch.linalg.inv(torch.eye(3) + functional.pad(step, (0, 0, 0, 1)))
    return warps


def isotropy(pictures: Tensor) -> Tensor:
    """The weaker direction's share of the gradients, relative to the stronger: 0 for stripes, and at most 1."""
    gradients = torch.stack(torch.gradient(shrunk(pictures, ALIGNED_SIDE), dim=(1, 2)), dim=1).flatten(2)
    weaker, stronger = torch.linalg.eigvalsh(gradients @ gradients.mT).unbind(dim=1)
    return weaker / (stronger + 1e-6)


def residuals(wholes: Tensor, parts: Tensor, warps: Tensor) -> Tensor:
    """One less the correlation of fine detail. It is taken window by window, since a change of colour is local."""
    values, inside = _warped(wholes, warps, "bicubic")
    a, b = (shrunk(_detail(each, 12) * inside, COMPARED_SIDE) for each in (values, parts))
    aa, bb, ab = functional.avg_pool2d(torch.stack([a * a, b * b, a * b], dim=1), WINDOW).flatten(2).unbind(dim=1)
    b_as_a = bb * aa.sum(dim=1, keepdim=True) / (bb.sum(dim=1, keepdim=True) + 1e-6)
    weights = (aa + b_as_a + 1e-6).sqrt()  # detail that only one of them has counts too
    correlations = (ab / (aa * bb + 1e-6).sqrt()).clamp(min=0)
    return 1 - (correlations * weights).sum(dim=1) / weights.sum(dim=1)
