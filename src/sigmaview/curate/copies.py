"""Copies: pictures that match in fine detail once one is turned, mirrored or cropped to lie over the other."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.curate import alignment
from sigmaview.curate.memo import Table
from sigmaview.data.splits import components
from sigmaview.kernels.search import neighbour_graph

PIECE = 256
BY_LAYOUT = 8  # candidates, beside those with the nearest features
ALIGNED, BACKGROUND_RANK = 4, 14  # an image's best candidates are aligned, and one that is surely another picture
LEAST_CORRELATION = 0.7
# Residuals. A copy's is below the first, and far below its background's unless it is below the second.
MOST_RESIDUAL, NEGLIGIBLE_RESIDUAL, BACKGROUND_SHARE = 0.15, 0.005, 0.25
FAINT, FAINT_DISCOUNT = 6, 0.3  # coding takes much of the detail of a picture that deviates by so few grey levels
STRIPED = 0.15  # below this isotropy, different pictures match ever more easily
MOST_LOG_AREA = 0.9
LOOK_ALIKE_SHARE, FEWEST_LOOK_ALIKES, LOOK_ALIKE_MARGIN = 0.1, 6, 0.5
# Of half the side: how far a crop may stray over the edge, a plain copy from its place, and the least that a crop cuts.
OVERHANG, IN_PLACE, LEAST_CROP = 0.02, 0.006, 0.02


@dataclass(frozen=True)
class Copies:
    sets: np.ndarray  # a number for each row, which its copies share
    cropped: np.ndarray  # a mask of the rows that show less than one of their copies


def find_copies(table: Table, neighbours: Tensor, eligible: np.ndarray) -> Copies:
    """`neighbours` holds the rows with the nearest features. A row that is not `eligible` has only exact copies."""
    _, firsts, picture = np.unique(table["checksum"].numpy(), return_index=True, return_inverse=True)
    first, rows = firsts[picture], np.sort(firsts[eligible[firsts]])
    one, other, area = np.empty(0, int), np.empty(0, int), np.empty(0)
    if len(rows) > 1:
        place = np.full(len(first), -1)
        place[rows] = np.arange(len(rows))
        near, faint = torch.from_numpy(place[first][neighbours[rows].numpy()]), table["deviation"][rows] < FAINT
        one, other, area = _edited_copies(table["thumbnail"][rows], faint, near)
        one, other = rows[one], rows[other]
    crops = np.concatenate([other[area < 1 - 2 * LEAST_CROP], one[area > 1 + 2 * LEAST_CROP]])
    return Copies(components(len(first), np.r_[one, : len(first)], np.r_[other, first]), np.isin(first, crops))


def _edited_copies(thumbnails: Tensor, faint: Tensor, neighbours: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the pairs, and the second's area as a share of the first's."""
    one, other, is_background, orientations, warps = _candidates(thumbnails, neighbours)
    found, isotropy = torch.ones(len(one)), torch.ones(len(one))
    is_noisy = faint[one] & faint[other] & (warps == torch.eye(2, 3)).all(dim=(1, 2))
    for part in torch.arange(len(one)).split(PIECE) if len(one) else ():
        wholes = thumbnails[one[part]].float()
        parts = alignment.oriented(thumbnails[other[part]])[torch.arange(len(part)), orientations[part]].float()
        warps[part] = warps[part].where(is_noisy[part, None, None], alignment.refined(wholes, parts, warps[part]))
        found[part], isotropy[part] = alignment.residuals(wholes, parts, warps[part]), alignment.isotropy(parts)
    found[is_noisy] *= FAINT_DISCOUNT

    def lowest(chosen: Tensor) -> Tensor:
        return torch.ones(len(thumbnails)).scatter_reduce(0, one[chosen], found[chosen], "amin")

    is_edit, area = _is_edit(warps), torch.linalg.det(warps[:, :, :2])
    most = _most_residual(lowest(is_background | ~is_edit))
    background = lowest(is_background)
    local = (BACKGROUND_SHARE * torch.maximum(background[one], background[other])).clamp(min=NEGLIGIBLE_RESIDUAL)
    same = found < local.clamp(max=most) * (isotropy / STRIPED).clamp(0.02, 1)
    same &= (is_edit | (most == MOST_RESIDUAL)) & (area.log().abs() < MOST_LOG_AREA)
    return one[same].numpy(), other[same].numpy(), area[same].numpy()


def _most_residual(unexplained: Tensor) -> float:
    """Where many images have a close match that no edit explains, as under a fixed camera, a copy is closer still."""
    close = unexplained[unexplained < MOST_RESIDUAL].sort().values
    if len(close) <= max(FEWEST_LOOK_ALIKES, LOOK_ALIKE_SHARE * len(unexplained)):
        return MOST_RESIDUAL
    return LOOK_ALIKE_MARGIN * float(close[max(FEWEST_LOOK_ALIKES, round(LOOK_ALIKE_SHARE / 2 * len(unexplained)))])


def _candidates(thumbnails: Tensor, neighbours: Tensor) -> tuple[Tensor, ...]:
    """Return the pairs worth aligning, whether each is its first row's background, its orientation and a rough warp."""
    own = torch.arange(len(thumbnails))
    coarse = torch.cat([alignment.shrunk(piece, alignment.COARSE_SIDE) for piece in thumbnails.split(4096)])
    others = torch.cat([neighbours, neighbour_graph(_layouts(coarse), BY_LAYOUT)[1]], dim=1).sort(dim=1).values
    void = (others < 0) | (others == own[:, None]) | (others.diff(dim=1, prepend=own[:, None] * 0 - 1) == 0)
    parts = alignment.coarse_detail(coarse)
    pieces = [alignment.best_crops(thumbnails[rows], parts[others[rows]]) for rows in own.split(PIECE // 4)]
    correlations, orientations, warps = map(torch.cat, zip(*pieces, strict=True))
    correlations, order = correlations.masked_fill(void, 0).sort(dim=1, descending=True)
    ranks = torch.arange(order.shape[1])
    is_background = ranks == (~void).sum(dim=1, keepdim=True).clamp(2, BACKGROUND_RANK) - 1
    is_background &= ranks >= ALIGNED
    one, rank = (((ranks < ALIGNED) | is_background) & (correlations > LEAST_CORRELATION)).nonzero(as_tuple=True)
    column = order[one, rank]
    return one, others[one, column], is_background[one, rank], orientations[one, column], warps[one, column]


def _layouts(coarse: Tensor) -> Tensor:
    """The strengths of the lowest cosine frequencies, which no rotation or mirror changes. Embeddings do change."""
    side = coarse.shape[-1]
    cosines = torch.cos(torch.pi * (torch.arange(side) + 0.5) * torch.arange(8)[:, None] / side)
    strengths = (cosines @ coarse @ cosines.T).abs()
    vectors = normalize((strengths + strengths.mT).flatten(1)[:, 1:].sqrt())
    return normalize(vectors - vectors.mean(dim=0))


def _is_edit(warps: Tensor) -> Tensor:
    """A copy lies exactly over its original, or upright within it. Another shot of the same scene does neither."""
    scales, shifts = warps.diagonal(dim1=1, dim2=2), warps[:, :, 2].abs()
    upright = warps[:, :, :2].flip(2).diagonal(dim1=1, dim2=2).abs().amax(dim=1) < OVERHANG
    inside = ((scales + shifts).amax(dim=1) < 1 + OVERHANG) & (scales.amin(dim=1) < 1 - LEAST_CROP)
    around = ((scales - shifts).amin(dim=1) > 1 - OVERHANG) & (scales.amax(dim=1) > 1 + LEAST_CROP)
    return ((warps - torch.eye(2, 3)).abs().amax(dim=(1, 2)) < IN_PLACE) | (upright & (inside | around))
