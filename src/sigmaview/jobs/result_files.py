"""CSV, JSON Lines, Parquet and .npz files of results, written a batch at a time."""

import csv
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sigmaview.model.results import Columns, as_rows
from sigmaview.model.similar import SIGNATURE

ROW_GROUP = 4096
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_columns(parts: Iterable[Columns], path: Path, suffix: str, signature: str = "") -> None:
    """Parquet and .npz files record the `signature` of the extractor that made their embeddings."""
    writers: dict[str, Callable[[Iterable[Columns], Path], None]] = {
        ".csv": _write_csv,
        ".jsonl": _write_jsonl,
        ".parquet": partial(_write_parquet, signature=signature),
        ".npz": partial(_write_npz, signature=signature),
    }
    writers[suffix.lower()](parts, path)


def print_rows(parts: Iterable[Columns], file: TextIO) -> None:
    for part in parts:
        print(*map(json.dumps, as_rows(part)), sep="\n", file=file, flush=True)


def _write_jsonl(parts: Iterable[Columns], path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        print_rows(parts, file)


def spreadsheet_text(text: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text


def _as_text(value: object) -> str:
    return spreadsheet_text(value) if isinstance(value, str) else str(value).lower().replace("nan", "")


def _write_csv(parts: Iterable[Columns], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for number, part in enumerate(parts):
            if number == 0:
                writer.writerow(part)
            writer.writerows(map(_as_text, row) for row in zip(*part.values(), strict=True))


def _as_arrow(values: np.ndarray) -> pa.Array:
    """NaN becomes null, except in vectors: Parquet readers do not agree on null fixed-size lists."""
    if values.ndim == 1:
        return pa.array(values, pa.string() if values.dtype == object else None, from_pandas=True)
    return pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])


def _write_parquet(parts: Iterable[Columns], path: Path, signature: str) -> None:
    tables = (pa.table({name: _as_arrow(values) for name, values in part.items()}) for part in parts)
    waiting = [next(tables)]
    with pq.ParquetWriter(
        path, waiting[0].schema.with_metadata({SIGNATURE: signature}), use_dictionary=["status"]
    ) as writer:
        for table in tables:
            if sum(map(len, waiting)) >= ROW_GROUP:
                writer.write_table(pa.concat_tables(waiting))
                waiting.clear()
            waiting.append(table)
        writer.write_table(pa.concat_tables(waiting))


def _write_npz(parts: Iterable[Columns], path: Path, signature: str) -> None:
    """A zip is written one member at a time, so each numeric column is first collected in a temporary file."""
    with ExitStack() as stack:
        texts: dict[str, list[str]] = {}
        spools, first = {}, {}
        for part in parts:
            for name, values in part.items():
                if values.dtype == object:
                    texts.setdefault(name, []).extend(values)
                    continue
                if name not in spools:
                    spools[name], first[name] = stack.enter_context(tempfile.TemporaryFile(dir=path.parent)), values
                spools[name].write(values.tobytes())
        archive = stack.enter_context(zipfile.ZipFile(path, "w"))
        archive.comment = signature.encode()
        for name, column in texts.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.array(column))
        for name, spool in spools.items():
            header = np.lib.format.header_data_from_array_1_0(first[name])
            header |= {"shape": (len(texts["id"]), *first[name].shape[1:]), "fortran_order": False}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                spool.seek(0)
                shutil.copyfileobj(spool, member)
