"""Embeddings laid flat on their two principal components."""

import numpy as np

SAMPLE_ROWS = 4096  # plenty to find two directions, and it bounds the cost
CHUNK_ROWS = 8192


def _main_directions(centred: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return [d, 2] by subspace iteration, which avoids a d x d decomposition. A missing direction is zero."""
    basis = rng.standard_normal((centred.shape[1], 12))
    for _ in range(6):
        basis = np.linalg.qr(centred.T @ (centred @ basis)).Q
    directions = basis @ np.linalg.svd(centred @ basis, full_matrices=False).Vh[:2].T
    return np.pad(directions, [(0, 0), (0, 2 - directions.shape[1])])


def flatten(embeddings: np.ndarray) -> np.ndarray:
    """Return float32 [n, 2] within [-1, 1], on one scale for both axes. Rows that are not finite give NaN."""
    places = np.full((len(embeddings), 2), np.nan, np.float32)
    rows = np.flatnonzero(np.isfinite(embeddings).all(axis=1))
    if not len(rows):
        return places
    rng = np.random.default_rng(0)
    sample = embeddings[rng.permutation(rows)[:SAMPLE_ROWS]].astype(np.float64)
    directions = _main_directions(sample - sample.mean(axis=0), rng).astype(np.float32)
    # Measured from one of their own, identical rows give exact zeros: no rounding noise is blown up into a cloud.
    origin = embeddings[rows[0]]
    chunks = np.split(rows, range(CHUNK_ROWS, len(rows), CHUNK_ROWS))
    flat = np.concatenate([(embeddings[chunk] - origin) @ directions for chunk in chunks])
    flat -= (flat.min(axis=0) + flat.max(axis=0)) / 2
    places[rows] = flat / (np.abs(flat).max() or 1)
    return places
