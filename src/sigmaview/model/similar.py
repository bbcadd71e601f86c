"""The images most like some others, by the cosine of their embeddings."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.data import Images, ImageSource, open_images
from sigmaview.errors import SigmaviewError
from sigmaview.kernels.search import nearest
from sigmaview.model.results import Columns, Results
from sigmaview.model.scorer import Scorer

SIGNATURE = b"sigmaview"
Piece = tuple[np.ndarray, Tensor]  # the ids and embeddings of readable images


def find_similar(scorer: Scorer, queries: ImageSource, among: Images, count: int) -> Columns:
    """Only the best so far are kept, so the memory does not grow with the images searched."""
    if count < 1:
        raise SigmaviewError(f"The count must be at least 1, not {count}.")
    pieces = _stored(scorer, among) or map(_piece, scorer.run(open_images(among)))
    names, vectors = _piece(Results.join(list(scorer.run(queries))))
    distances, ids = torch.empty(len(names), 0), np.empty((len(names), 0), object)
    for known, embeddings in (piece for piece in pieces if len(piece[0])):
        if embeddings.shape[1] != vectors.shape[1]:
            raise _other_model(among)
        found, rows = nearest(normalize(vectors), normalize(embeddings), count)
        distances, ids = torch.cat([distances, found], dim=1), np.hstack([ids, known[rows.numpy()]])
        distances, order = (each[:, :count] for each in distances.sort(dim=1, stable=True))
        ids = np.take_along_axis(ids, order.numpy(), axis=1)
    return {
        "query": names.repeat(ids.shape[1]),
        "rank": np.tile(np.arange(1, ids.shape[1] + 1), len(names)),
        "id": ids.ravel(),
        "similarity": (1 - distances).clamp(max=1).numpy().ravel(),
    }


def _piece(part: Results) -> Piece:
    return np.array(part.ids, object)[part.readable], part.features.embedding


def _stored(scorer: Scorer, among: Images) -> Iterator[Piece] | None:
    """Return the pieces of a file that `embed` wrote, or of a table of embeddings. Any other input gives None."""
    if (isinstance(among, Mapping) or hasattr(among, "iloc")) and "embedding" in (table := cast(Any, among)):
        return iter([_finite(np.array(table["id"], object), np.stack(table["embedding"]))])
    if not isinstance(among, str | os.PathLike) or not (path := Path(among).expanduser()).is_file():
        return None
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
        with np.load(path) as archive:
            if not {"id", "embedding"} <= set(archive):
                return None
            signature, tables = archive.zip.comment, iter([(archive["id"].astype(object), archive["embedding"])])
    elif path.suffix.lower() == ".parquet":
        import pyarrow.parquet as pq

        from sigmaview.data.sources.parquet import is_result_table

        if not is_result_table(path):
            return None
        if "embedding" not in (schema := pq.read_schema(path)).names:
            raise SigmaviewError(f"{path} holds scores. Give images, or a file that `sigmaview embed` wrote.")
        signature, batches = (
            (schema.metadata or {}).get(SIGNATURE),
            pq.ParquetFile(path).iter_batches(16_384, columns=["id", "embedding"]),
        )
        tables = (
            (np.array(each[0].to_pylist(), object), each[1].flatten().to_numpy().reshape(len(each), -1))
            for each in batches
        )
    else:
        return None
    if signature and signature.decode(errors="replace") != scorer.extractor.signature():
        raise _other_model(among)
    return (_finite(ids, embeddings) for ids, embeddings in tables)


def _finite(ids: np.ndarray, embeddings: np.ndarray) -> Piece:
    readable = np.isfinite(embeddings).all(axis=1)
    return ids[readable], torch.from_numpy(embeddings[readable]).float()


def _other_model(among: object) -> SigmaviewError:
    name = among if isinstance(among, str | os.PathLike) else "The table"
    return SigmaviewError(f"{name} holds another model's embeddings. Embed again with this one, or give the images.")
