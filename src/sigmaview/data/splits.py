"""Which images show one item, and which items to hold out."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from sigmaview.errors import SigmaviewError
from sigmaview.kernels.search import nearest

CANDIDATES = 32
# Two thumbnails are alike when they lie this much closer together than the last of their candidates...
CLOSER_THAN_BACKGROUND = 0.35
# ...or, whatever surrounds them, within this cosine distance.
COPY_DISTANCE = 0.03
LARGEST_SHARE = 0.1
MOST_SHOTS = 8
ROTATED_COPY, MOST_ROTATED = 0.05, 2000
MAX_SEEDS = 16_384


def whitened_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return unit vectors that ignore exposure, and in which what all the images share counts for little."""
    vectors = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    vectors -= vectors.mean(axis=1, keepdims=True)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1
    vectors -= vectors.mean(axis=0)
    energy, directions = np.linalg.eigh((vectors.T @ vectors).astype(np.float64))
    stretch = (directions / np.sqrt(energy.clip(0) + energy.mean() + 1e-6)).astype(np.float32)
    for start in range(0, len(vectors), 16_384):  # in place, to keep memory flat
        piece = vectors[start : start + 16_384] @ stretch
        vectors[start : start + 16_384] = piece / np.linalg.norm(piece, axis=1, keepdims=True).clip(1e-12)
    return vectors


def look_alike_pairs(thumbnails: np.ndarray, seeds: np.ndarray) -> list[tuple[float, int, int]]:
    """Return (distance, seed, other) for every image that looks like one of the seeds, closest first."""
    vectors = torch.from_numpy(whitened_thumbnails(thumbnails))
    found = nearest(vectors[torch.from_numpy(seeds)], vectors, min(CANDIDATES, len(vectors) // 2 + 1))
    distances, others = (values.numpy() for values in found)
    alike = distances < (CLOSER_THAN_BACKGROUND * distances[:, -1:]).clip(min=COPY_DISTANCE)
    alike &= others != seeds[:, None]
    pairs = distances[alike].tolist(), seeds[alike.nonzero()[0]].tolist(), others[alike].tolist()
    return sorted(zip(*pairs, strict=True))


def rotated_copies(thumbnails: np.ndarray) -> list[tuple[float, int, int]]:
    """Return pairs that match once one is turned or mirrored, and far better than either matches any other image."""

    def unit(pictures: np.ndarray) -> torch.Tensor:
        values = torch.from_numpy(pictures.reshape(len(pictures), -1).astype(np.float32))
        return torch.nn.functional.normalize(values - values.mean(dim=1, keepdim=True))

    vectors, own, pairs = unit(thumbnails), torch.arange(len(thumbnails)), []
    usual = nearest(vectors, vectors, 1, own, own)[0][:, 0].numpy()
    for pictures, count in itertools.islice(itertools.product((thumbnails, thumbnails[..., ::-1]), range(4)), 1, None):
        found = nearest(unit(np.rot90(pictures, count, (1, 2))), vectors, 1, own, own)
        distances, others = (values[:, 0].numpy() for values in found)
        copies = np.flatnonzero(distances.clip(1e-6) < (ROTATED_COPY * np.minimum(usual, usual[others])).clip(max=1e-3))
        pairs += [(0.0, row, others[row]) for row in copies.tolist()]
    return pairs


def find_items(
    thumbnails: np.ndarray, groups: Sequence[str] | None, seeds: np.ndarray | None = None, products: bool = False
) -> np.ndarray:
    """Number the items: one for each named group, and one for each set of look-alikes that has no name.

    Only the seeds' look-alikes are sought, which keeps the time linear in the number of images.
    With `products`, turned copies are sought too, and a large set of look-alikes counts as one product's many parts.
    """
    seeds = np.arange(min(len(thumbnails), MAX_SEEDS)) if seeds is None else seeds
    copies = rotated_copies(thumbnails[:MOST_ROTATED]) if products else []
    items = _linked(copies + look_alike_pairs(thumbnails, seeds), groups, len(thumbnails))
    sizes = np.bincount(items)
    for item in np.flatnonzero(sizes > max(MOST_SHOTS, LARGEST_SHARE * len(items))) if products else ():
        rows = np.flatnonzero(items == item)
        if len(rows) < len(items) and not (groups and any(groups[row] for row in rows.tolist())):
            distinct, copy_of = np.unique(thumbnails[rows], axis=0, return_inverse=True)
            items[rows] = items.max() + 1 + find_items(distinct, None)[copy_of.ravel()]
    return np.unique(items, return_inverse=True)[1]


def _linked(pairs: list[tuple[float, int, int]], groups: Sequence[str] | None, count: int) -> np.ndarray:
    names = groups or [""] * count
    first_of: dict[str, int] = {}
    leader = [first_of.setdefault(name, row) if name else row for row, name in enumerate(names)]
    size = np.bincount(leader, minlength=len(leader)).tolist()

    def find(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    # Without a bound, a chain of near misses could swallow the set, and leave nothing to calibrate against.
    most_copies = len(leader) // 2
    most_shots = min(max(CANDIDATES, LARGEST_SHARE * len(leader)), most_copies)
    for distance, one, other in pairs:
        trusted_apart = names[one] and names[other] and distance >= COPY_DISTANCE
        one, other, largest = find(one), find(other), most_copies if distance < COPY_DISTANCE else most_shots
        if one != other and not trusted_apart and size[one] + size[other] <= largest:
            leader[other] = one
            size[one] += size[other]
    return np.unique([find(row) for row in range(len(leader))], return_inverse=True)[1]


def components(count: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Number the sets of rows that these pairs link."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    return connected_components(coo_array((np.ones(len(one)), (one, other)), shape=(count, count)), directed=False)[1]


def hold_out(items: np.ndarray, seeds: np.ndarray, wanted: int, fewest: int) -> np.ndarray:
    """Return a mask of about `wanted` images: whole items, taken in the order of the seeds."""
    sizes = np.bincount(items)
    chosen = np.zeros(len(sizes), bool)
    taken = 0
    # Only its first row can nominate an item, or large items would be taken more often than small ones.
    first_rows = np.unique(items, return_index=True)[1]
    seeded = items[seeds]
    nominates = first_rows[seeded] == seeds
    for item in seeded[nominates].tolist():
        if taken < wanted and taken + sizes[item] <= max(0.6 * len(items), wanted):
            chosen[item] = True
            taken += sizes[item]
    if taken < fewest:
        raise SigmaviewError(
            f"The {len(sizes)} group(s) cannot be split so that {fewest} image(s) are held out. "
            "Give each physical item its own group, or leave the group column out."
        )
    return chosen[items]
