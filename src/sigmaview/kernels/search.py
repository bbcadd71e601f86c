"""The neighbour search: the largest inner products with a bank of any size, in bounded memory.

A query never matches a row of the bank whose `owners` entry is the query's own `identity`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.kernels.matmul import inner_products

QUERY_CHUNK, BANK_CHUNK, PATCH_BANK_CHUNK = 512, 16_384, 4096
EXCLUDED = -1e6
EXACT_UP_TO, CLUSTER_SIZE, CLUSTERS_SEARCHED = 12_000, 1000, 6


def nearest(
    queries: Tensor, bank: Tensor, count: int, identity: Tensor | None = None, owners: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the cosine distances and the rows, [n, count], of unit vectors' neighbours, nearest first."""
    distances, rows = [], []
    # An exported graph takes a batch of any size, so it cannot count chunks.
    starts = [0] if torch.compiler.is_exporting() else range(0, len(queries), QUERY_CHUNK)
    for part in [slice(start, start + QUERY_CHUNK) for start in starts] if len(starts) > 1 else [slice(None)]:
        chunks = _products(queries[part], bank, BANK_CHUNK, None if identity is None else identity[part], owners)
        tops = [products.topk(min(count, products.shape[1]), dim=1) for products in chunks]
        best, places = torch.cat([top.values for top in tops], dim=1).topk(min(count, bank.shape[0]), dim=1)
        distances.append((1 - best).clamp(max=2))
        rows.append(torch.cat([top.indices + at * BANK_CHUNK for at, top in enumerate(tops)], dim=1).gather(1, places))
    return torch.cat(distances), torch.cat(rows)


def neighbour_graph(vectors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`nearest` among the vectors themselves, in linear time: in a large set, each searches only a few clusters."""
    own, count = torch.arange(len(vectors)), min(count, len(vectors) - 1)
    if len(vectors) <= EXACT_UP_TO:
        return nearest(vectors, vectors, count, own, own)
    sample = vectors[sample_rows(len(vectors), len(vectors) // 16)]
    centres = sample[: len(vectors) // CLUSTER_SIZE]
    for _ in range(4):  # k-means
        centres = normalize(centres.index_add(0, nearest(sample, centres, 1)[1][:, 0], sample))
    searched = nearest(vectors, centres, CLUSTERS_SEARCHED)[1]
    distances, rows = torch.full((*searched.shape, count), 3.0), own[:, None, None].repeat(1, searched.shape[1], count)
    for cluster in searched[:, 0].unique().tolist():
        members, (queries, turn) = own[searched[:, 0] == cluster], (searched == cluster).nonzero(as_tuple=True)
        found, places = nearest(vectors[queries], vectors[members], count, queries, members)
        distances[queries, turn, : found.shape[1]], rows[queries, turn, : found.shape[1]] = found, members[places]
    best, places = distances.flatten(1).topk(count, largest=False)
    return best, rows.flatten(1).gather(1, places)


def best_match(
    patches: Tensor, bank: Tensor, offsets: Tensor, identity: Tensor | None, owners: Tensor | None
) -> Tensor:
    """Return the largest of `patches @ bank.T + offsets`, [n, patches]. Finding its row too would be much slower."""
    chunks = _products(patches, bank, PATCH_BANK_CHUNK, identity, owners, offsets)
    return torch.stack([products.amax(dim=2) for products in chunks]).amax(dim=0)


def squared_distances(points: Tensor, bank: Tensor) -> Tensor:
    """Return the squared Euclidean distance from each of [n, points, width] to the nearest row of the bank."""
    return points.square().sum(dim=2) - 2 * best_match(points, bank, -bank.square().sum(dim=1) / 2, None, None)


def _products(
    queries: Tensor,
    bank: Tensor,
    size: int,
    identity: Tensor | None,
    owners: Tensor | None,
    offsets: Tensor | None = None,
) -> Iterator[Tensor]:
    for chunk in (slice(start, start + size) for start in range(0, bank.shape[0], size)):
        products = inner_products(queries, bank[chunk].to(queries.dtype))
        bias = None if offsets is None else offsets[chunk]
        if identity is not None and owners is not None:
            own = identity.view(-1, *[1] * (queries.ndim - 1)) == owners[chunk]
            if bias is None:
                products.masked_fill_(own, EXCLUDED)
            else:
                bias = torch.where(own, EXCLUDED, bias)
        yield products if bias is None else products.add_(bias.to(products.dtype))


def sample_rows(count: int, most: int) -> Tensor:
    """Return a fixed random choice of at most `most` of `count` rows."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]
