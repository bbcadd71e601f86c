"""Parquet in the Hugging Face layout: a column of encoded images, with labels beside it."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sigmaview.data.decode.encoded import RawImage
from sigmaview.data.limits import check_count
from sigmaview.data.sources.hugging_face import IMAGE_COLUMNS, label_texts, stored_image
from sigmaview.data.sources.runs import RunSource
from sigmaview.errors import SigmaviewError, cause_of

_READ_BYTES = 1024**2
RESULT_COLUMNS = {"id", "score", "p_value", "foreign", "embedding", "mean", "sigma", "uncertainty", "status", "reason"}
RESULT_COLUMNS |= {"box_left", "box_top", "box_right", "box_bottom"}


class ParquetSource(RunSource):
    def __init__(self, root: Path, names: list[str]) -> None:
        super().__init__(root, names)
        self.footers = []
        for path in self.paths:
            with _opened(path) as reader:
                self.footers.append(reader.metadata)
                if not _image_column(reader.schema_arrow):
                    raise SigmaviewError(f"{path} has no image column. Store images as bytes, or as Hugging Face does.")
        self.schemas = [footer.schema.to_arrow_schema() for footer in self.footers]
        self.image_columns = [_image_column(schema) for schema in self.schemas]
        self.runs = [(file, group) for file, each in enumerate(self.footers) for group in range(each.num_row_groups)]
        groups = [self.footers[file].row_group(group) for file, group in self.runs]
        self.run_starts = np.cumsum([0, *(group.num_rows for group in groups)])
        check_count(self.run_starts[-1], root)
        self.row_bytes = sum(group.total_byte_size for group in groups) / max(1, self.run_starts[-1])
        files = zip(self.names, self.footers, strict=True)
        self.ids = self._stored_names() or [f"{name}#{row}" for name, each in files for row in range(each.num_rows)]

    def _cells(self, file: int, column: str) -> list[Any]:
        with _opened(self.paths[file], self.footers[file]) as reader:
            return reader.read([column], use_threads=False).flatten().column(0).to_pylist()

    def _stored_names(self) -> list[str] | None:
        """The images' own file names serve as ids only if they tell all rows apart."""
        names = []
        for file, column in enumerate(self.image_columns):
            if not _has_field(self.schemas[file].field(column).type, "path"):
                return None
            names += self._cells(file, f"{column}.path")
        return names if all(names) and len(set(names)) == len(names) else None

    def stored_in(self) -> Sequence[str]:
        return [name for name, each in zip(self.names, self.footers, strict=True) for _ in range(each.num_rows)]

    def cells(self, name: str) -> Sequence[str] | None:
        if not all(name in schema.names for schema in self.schemas):
            return None
        cells = []
        for file, schema in enumerate(self.schemas):
            cells += label_texts(self._cells(file, name), _class_names(schema, name))
        return cells

    def read_run(self, run: int) -> Iterator[RawImage]:
        file, group = self.runs[run]
        size = int(np.clip(_READ_BYTES / (self.row_bytes + 1), 1, 256))
        with _opened(self.paths[file], self.footers[file]) as reader:
            for batch in reader.iter_batches(size, [group], [self.image_columns[file]], use_threads=False):
                yield from (stored_image(cell, self.paths[file].parent) for cell in batch.column(0).to_pylist())


@contextmanager
def _opened(path: Path, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    try:
        with path.open("rb") as stream:
            # Without these options pyarrow reads a whole row group into memory, however large.
            yield pq.ParquetFile(stream, metadata=footer, buffer_size=_READ_BYTES, pre_buffer=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise SigmaviewError(f"{path} is not valid Parquet ({cause_of(error)}). Copy or download it again.") from error


def image_rows(path: Path) -> int:
    """Return how many images a file holds: none if it is a table of something else, such as scores."""
    with suppress(SigmaviewError), _opened(path) as reader:
        return reader.metadata.num_rows if _image_column(reader.schema_arrow) else 0
    return 0


def _has_field(kind: pa.DataType, name: str) -> bool:
    return pa.types.is_struct(kind) and kind.get_field_index(name) >= 0


def _image_column(schema: pa.Schema) -> str | None:
    structs = [field.name for field in schema if _has_field(field.type, "bytes")]
    binary = [field.name for field in schema if field.type in (pa.binary(), pa.large_binary(), pa.binary_view())]
    return min(structs or binary, key=lambda name: name not in IMAGE_COLUMNS, default=None)


def _class_names(schema: pa.Schema, column: str) -> list[str] | None:
    with suppress(KeyError, TypeError, ValueError):
        return list(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column]["names"])
    return None


def is_result_table(path: Path) -> bool:
    """Tell sigmaview's own scores and embeddings, which people save beside their data, from shards of images."""
    with suppress(SigmaviewError), _opened(path) as reader:
        return {"id", "uncertainty", "status"} <= set(reader.schema_arrow.names) <= RESULT_COLUMNS
    return False
