"""The files that a command writes: which of them may be replaced, and how."""

import os
import re
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from sigmaview.data import ImageSource
from sigmaview.data.sources.parquet import RESULT_COLUMNS, is_result_table
from sigmaview.errors import SigmaviewError
from sigmaview.model.export import VERDICT
from sigmaview.runtime.files import replacing_together

CSV_HEADERS = re.compile(
    rb"id,score,p_value,foreign,uncertainty,status(,reason(,box_[a-z]+){0,4})?"
    rb"(,findings,path,label,suggested_label,label_error,unclear)?"
    rb"|set,id,status(,keep,why,label,labels_differ)?|id,against_id,label,against_label|query,rank,id,similarity"
)
JSON_ROW = re.compile(rb'{"id": ".*", "score": \S+, "p_value": \S+, "foreign": .*"box_bottom": \S+}$')
PAGE_MARK, ONNX_MARK = b'<p class="muted">sigmaview report</p>', VERDICT.encode()
MARK_WITHIN = 2**16  # bytes of the start of a page, or of the end of an ONNX file


def check_outputs(suffixes: Mapping[Path, tuple[str, ...]], inputs: Iterable[ImageSource], overwrite: bool) -> None:
    """Refuse, before any long work, an output that could not be written or would destroy something."""
    for path, allowed in suffixes.items():
        if path.suffix.lower() not in allowed:
            raise SigmaviewError(f"Cannot write {path}: its name must end in {' or '.join(allowed)}.")
        if path.exists() and not path.is_file():
            raise SigmaviewError(f"{path} is not a plain file. Give a file name.")
        if path.exists() and path.stat().st_size and not _is_our_result(path):
            if any(path.samefile(read) for source in inputs for read in source.paths if read.exists()):
                raise SigmaviewError(f"{path} is part of the input, and writing would destroy it. Choose another name.")
            if not overwrite:
                raise SigmaviewError(
                    f"{path} is not one of sigmaview's results. Choose another name, or add --overwrite."
                )
        folder = next(folder for folder in path.resolve().parents if folder.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise SigmaviewError(f"Cannot write {path}: {folder} is not a folder that you may write to.")


def _is_our_result(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return is_result_table(path)
    if suffix == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.removesuffix(".npy") for name in archive.namelist()}
        return {"id", "uncertainty", "status"} <= names <= RESULT_COLUMNS
    with path.open("rb") as file:
        if suffix == ".csv":
            return bool(CSV_HEADERS.fullmatch(file.readline(MARK_WITHIN).strip()))
        if suffix == ".jsonl":
            return bool(JSON_ROW.match(file.readline(MARK_WITHIN)))
        if suffix == ".onnx":
            file.seek(max(0, path.stat().st_size - MARK_WITHIN))
        return (ONNX_MARK if suffix == ".onnx" else PAGE_MARK) in file.read(MARK_WITHIN)


def writing(*paths: Path) -> AbstractContextManager[list[Path]]:
    """Yield scratch files that replace all of `paths` or none. A link stays, and its target is replaced."""
    return replacing_together(*(path.resolve() for path in paths))
