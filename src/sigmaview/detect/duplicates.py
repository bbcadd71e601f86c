"""Near-duplicates: images that agree both in their embeddings and in their layout of light and dark."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.detect.search import nearest_to_each

CANDIDATES = 8
EMBEDDING_DISTANCE = 0.1
SKETCH_DIFFERENCE = 0.15  # of the sketches' own contrast


def near_duplicates(embeddings: Tensor, sketches: np.ndarray) -> list[list[int]]:
    """Return the sets of rows that show the same picture, largest first."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    vectors, own = normalize(embeddings), torch.arange(len(embeddings))
    distances, others = nearest_to_each(vectors, own, vectors, own, CANDIDATES)
    one, place = (distances < EMBEDDING_DISTANCE).nonzero(as_tuple=True)
    other = others[one, place]
    layout = torch.from_numpy(sketches).flatten(1).float()
    layout -= layout.mean(dim=1, keepdim=True)
    contrast = layout.norm(dim=1) + 1
    same = torch.cat(
        [
            (layout[a] - layout[b]).norm(dim=1) < SKETCH_DIFFERENCE * torch.minimum(contrast[a], contrast[b])
            for a, b in zip(one.split(65_536), other.split(65_536), strict=True)
        ]
    )
    links = coo_array((np.ones(int(same.sum())), (one[same].numpy(), other[same].numpy())), shape=(len(own),) * 2)
    sets: dict[int, list[int]] = {}
    for row, number in enumerate(connected_components(links, directed=False)[1].tolist()):
        sets.setdefault(number, []).append(row)
    return sorted((rows for rows in sets.values() if len(rows) > 1), key=len, reverse=True)
