"""CSV and TSV lists of images, as people and spreadsheets save them."""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sigmaview.data.limits import MAX_MANIFEST_BYTES, MAX_TITLE_LINES, check_count
from sigmaview.data.sources.folder import FileSource, column_key
from sigmaview.data.sources.source import NoSuchColumn, if_filled
from sigmaview.errors import SigmaviewError
from sigmaview.runtime.files import read_text

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_DELIMITERS = ",;\t|"
_GUARD = re.compile(r"^'(?=[=+@-])")  # what we write to keep a spreadsheet from running a cell
_FOOTERS = ("total", "```")
_PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image")


def open_manifest(path: Path) -> FileSource:
    columns = read_columns(path)
    source = FileSource(path.parent, [path_in(cell) for cell in columns["path"]])
    source.ids, source.columns, source.labels = columns["path"], columns, if_filled(columns.get("label"))
    return source


def path_in(cell: str) -> str:
    return os.fsdecode(cell.replace("\\", "/").encode(errors="replace"))


def read_columns(path: Path, path_headers: tuple[str, ...] = _PATH_HEADERS) -> dict[str, list[str]]:
    """Return each named column as text. The first of `path_headers` that the file has becomes `path`."""
    lines = io.StringIO(checked_text(path), newline="")
    header_line, delimiter, header = _find_header(lines, path, path_headers)
    columns: dict[str, list[str]] = {name: [] for name in header if name}
    for name in ("path", "label", "group"):
        if header.count(name) > 1:
            raise SigmaviewError(f"{path}, line {header_line}: two columns are called '{name}'. Rename one.")
    places = {name: header.index(name) for name in columns}
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=len(header) > 1, strict=True)
    for line, cells in _rows(reader, header_line, path):
        if len(header) == 1:  # with one column, a delimiter can only be part of a name
            cells = [delimiter.join(cells).rstrip(delimiter)]
        cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
        name = cells[places["path"]]
        repeats_header = column_key(name) in path_headers and _header(cells, path_headers) == header
        if not any(cells) or _is_footer(cells[0], name) or repeats_header:
            continue
        if any(cells[len(header) :]):
            raise SigmaviewError(f"{path}, line {line}: more cells than headers. Quote cells that hold {delimiter!r}.")
        if not name or "\0" in name:
            raise SigmaviewError(f"{path}, line {line}: there is no usable path. Fill it in or delete the line.")
        for column, place in places.items():
            columns[column].append(cells[place] if column == "path" else _GUARD.sub("", cells[place]))
        check_count(len(columns["path"]), path)
    return columns


def _is_footer(first: str, path: str) -> bool:
    """A spreadsheet's total stands in the first column, with a count or nothing under the paths."""
    word = path if re.search(r"[^\d.,\s]", path) else first
    return word.rstrip(": ").casefold() in _FOOTERS


def checked_text(path: Path) -> str:
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise SigmaviewError(f"{path} is larger than {MAX_MANIFEST_BYTES >> 20} MiB. Split it, or use Parquet.")
    if (text := read_text(path)) is None:
        raise SigmaviewError(f"{path} is not text. Save it as plain text in UTF-8.")
    return text


def _header(cells: list[str], path_headers: tuple[str, ...]) -> list[str]:
    names = [column_key(cell) for cell in cells]
    path_name = next((name for name in path_headers if name in names), None)
    return ["path" if name == path_name else "" if name == "path" else name for name in names]


def _find_header(lines: io.StringIO, path: Path, path_headers: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """Find the line and the delimiter that give a path column. `lines` is left below the header."""
    found = []
    for number, line in enumerate(itertools.islice(lines, MAX_TITLE_LINES + 1), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            header = _header(cells, path_headers)
            # A title such as "File: photos" may look like a header. One with more columns of ours outranks it.
            rank = len({"label", "group"} & set(header)), "path" in map(column_key, cells)
            if "path" in header:
                found.append((rank, lines.tell(), number, delimiter, header))
    if not found:
        raise NoSuchColumn(f"{path} has no 'path' column. Begin it with a header such as: path,label,group")
    _, end, number, delimiter, header = max(found, key=lambda each: each[0])
    lines.seek(end)
    return number, delimiter, header


def _rows(reader: Any, header_line: int, path: Path) -> Iterator[tuple[int, list[str]]]:
    line = header_line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise SigmaviewError(f"{path}, line {line}: {error}. Check the quotes on that line.") from None
