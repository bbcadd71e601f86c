"""Where each image lies on the map: t-SNE on a sample, and the others beside their neighbours in it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.kernels.search import nearest, sample_rows

SAMPLE_ROWS, ITERATIONS, PERPLEXITY = 1000, 400, 30
NEIGHBOURS, CHUNK_ROWS = 5, 8192
MOST_NEW = 0.1
REACH = 0.15  # a neighbour farther than this from the closest one, on the map, is in another cluster


def flatten(embeddings: np.ndarray, first: Sequence[int] = (), earlier: np.ndarray | None = None) -> np.ndarray:
    """Return float32 [n, 2] within [-1, 1], on one scale. Non-finite rows give NaN.

    The `first` rows join the sample, since a rare image has no true neighbour in a random one.
    If nearly all rows have `earlier` places, they keep them.
    """
    is_update = earlier is not None and np.isnan(earlier[:, 0]).mean() < MOST_NEW
    places = np.array(earlier) if is_update else np.full((len(embeddings), 2), np.nan, np.float32)
    finite = np.isfinite(embeddings).all(axis=1)
    usable = np.isfinite(places[:, 0]) if is_update else finite
    rows = np.flatnonzero(usable)
    if not len(rows):
        return places
    wanted = [*(row for row in first if usable[row]), *rows[sample_rows(len(rows), SAMPLE_ROWS).numpy()]]
    sample = list(dict.fromkeys(wanted))[:SAMPLE_ROWS]
    bank = _unit(embeddings[sample])
    if not is_update:
        distinct, copies = bank.unique(dim=0, return_inverse=True)  # t-SNE would push copies apart
        places[sample] = _tsne(distinct.numpy())[copies.numpy()]
    anchors = torch.from_numpy(places[sample])
    others = np.flatnonzero(finite & np.isnan(places[:, 0]))
    for start in range(0, len(others), CHUNK_ROWS):
        chunk = others[start : start + CHUNK_ROWS]
        places[chunk] = _beside_neighbours(_unit(embeddings[chunk]), bank, anchors).numpy()
    return places


def _unit(embeddings: np.ndarray) -> Tensor:
    return normalize(torch.from_numpy(embeddings).float())


def _tsne(points: np.ndarray) -> np.ndarray:
    if len(points) < 3 or points.shape[1] < 2:
        flat = np.outer(np.arange(len(points), dtype=float), [1.0, 0.0])
    else:
        from sklearn.manifold import TSNE  # slow to import, and every command would pay for it

        centred = points - points.mean(axis=0)  # parts under a fixed camera differ very little
        tsne = TSNE(perplexity=min(PERPLEXITY, len(points) / 3), max_iter=ITERATIONS, random_state=0)
        flat = tsne.fit_transform(centred / np.abs(centred).max())
    flat -= (flat.min(axis=0) + flat.max(axis=0)) / 2
    return (flat / (np.abs(flat).max() or 1)).astype(np.float32)


def _beside_neighbours(points: Tensor, bank: Tensor, anchors: Tensor) -> Tensor:
    distances, rows = nearest(points, bank, NEIGHBOURS)
    around = anchors[rows]
    weights = ((around - around[:, :1]).norm(dim=2) < REACH) / distances.clamp(min=1e-7) ** 2
    return (around * normalize(weights, p=1)[..., None]).sum(dim=1)
