"""An ordered set of images, wherever they are kept."""

import hashlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from sigmaview.data.decode.encoded import RawImage
from sigmaview.data.sources.hugging_face import LABEL_COLUMNS
from sigmaview.errors import SigmaviewError

type Fetch = Callable[[np.ndarray], list[RawImage]]


class NoSuchColumn(SigmaviewError):
    """The images have no column of that name."""


class ImageSource(ABC):
    """Rows of images with their ids. Opening one decodes nothing."""

    ids: Sequence[str]
    location: str | None = None  # text that `open_images` opens again; None for images in memory
    paths: Sequence[Path] = ()  # the files and folders that are read, except single images that those list
    whole: "ImageSource | None" = None  # of a subset: the source that was opened
    part: str = ""  # of a subset: a digest of its rows
    other_files: int = 0
    random_access: bool = True

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<{len(self):,} images from {self.location or 'memory'}>"

    def cells(self, name: str) -> Sequence[str] | None:
        """Return a column as text, or None if there is no such column."""
        return None

    @cached_property
    def labels(self) -> Sequence[str] | None:
        return if_filled(next(filter(None, map(self.cells, LABEL_COLUMNS)), None))

    @cached_property
    def groups(self) -> Sequence[str] | None:
        """Rows with the same text show one physical item. Blank text is no group."""
        return if_filled(self.cells("group"))

    def stored_in(self) -> Sequence[str]:
        """Return the name of the file that holds each row, within the input."""
        return self.ids

    def column(self, name: str) -> np.ndarray:
        """Return a numeric column as float64, with NaN for blank cells."""
        where = (self.whole or self).location or "The input"
        if (cells := self.cells(name)) is None:
            raise NoSuchColumn(f"{where} has no column '{name}'. Give Parquet or a CSV manifest that has it.")
        numbers = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell):  # thousands or decimals: either could be meant
                    raise ValueError(cell)
                numbers[row] = float(cell.replace(",", ".") or "nan")
            except ValueError:
                problem = f"{where}: '{name}' of {self.ids[row]} is not numeric: {cell!r:.80}."
                raise SigmaviewError(f"{problem} Write a plain number, such as 1234.5.") from None
        return numbers

    @abstractmethod
    def fingerprint(self) -> str:
        """Return text that changes when an image is added, removed or changed."""

    @abstractmethod
    def fetcher(self) -> Fetch:
        """Return a function from rows to raw images. It may keep a position, so it serves one thread."""

    def subset(self, rows: Sequence[int] | np.ndarray) -> "ImageSource":
        return Subset(self, np.arange(len(self))[rows if len(rows) else []])

    def permutation(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Return positions in `rows`, as well shuffled as this source can read quickly."""
        return random.permutation(len(rows))

    def sample_rows(self, count: int) -> np.ndarray:
        """Return up to `count` fixed rows from all over the set that are cheap to fetch."""
        return spread(np.arange(len(self)), count)


class Subset(ImageSource):
    def __init__(self, parent: ImageSource, rows: np.ndarray) -> None:
        self.parent, self.rows = parent, rows
        self.ids = [parent.ids[row] for row in rows.tolist()]
        self.paths, self.random_access = parent.paths, parent.random_access
        self.whole, self.part = parent.whole or parent, digest([parent.part, rows.tobytes()])

    def _pick(self, cells: Sequence[str] | None) -> list[str] | None:
        return None if cells is None else [cells[row] for row in self.rows.tolist()]

    def cells(self, name: str) -> Sequence[str] | None:
        return self._pick(self.parent.cells(name))

    @cached_property
    def labels(self) -> Sequence[str] | None:
        return self._pick(self.parent.labels)

    @cached_property
    def groups(self) -> Sequence[str] | None:
        return self._pick(self.parent.groups)

    def fingerprint(self) -> str:
        return digest([self.parent.fingerprint(), self.rows.tobytes()])

    def fetcher(self) -> Fetch:
        fetch = self.parent.fetcher()
        return lambda rows: fetch(self.rows[rows])

    def permutation(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        return self.parent.permutation(self.rows[rows], random)

    def sample_rows(self, count: int) -> np.ndarray:
        return spread(np.argsort(self.rows, kind="stable"), count)


def gathering(sources: Sequence[ImageSource], owners: np.ndarray, own_rows: np.ndarray) -> Fetch:
    """Fetch each row from the source that `owners` names, where it has the place in `own_rows`."""
    fetchers = [source.fetcher() for source in sources]

    def fetch(rows: np.ndarray) -> list[RawImage]:
        raws: dict[int, RawImage] = {}
        for owner in np.unique(owners[rows]).tolist():
            own = rows[owners[rows] == owner]
            raws |= dict(zip(own.tolist(), fetchers[owner](own_rows[own]), strict=True))
        return [raws[row] for row in rows.tolist()]

    return fetch


def if_filled(cells: Sequence[str] | None) -> Sequence[str] | None:
    return cells if cells and any(cells) else None


def spread(rows: np.ndarray, count: int) -> np.ndarray:
    """Return a fixed choice of `rows`, in their order. It is random, since a stride could skip a whole kind."""
    if len(rows) <= count:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))]


def as_text(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def file_name(name: str) -> str:
    """Drop an id's folders, with either slash. The backslash of an escaped byte stays."""
    return re.split(r"/|\\(?!x[89a-f][0-9a-f])", name)[-1]


def digest(parts: Iterable[str | bytes]) -> str:
    state = hashlib.sha256()
    for part in parts:
        state.update(part.encode("utf-8", "backslashreplace") if isinstance(part, str) else part)
        state.update(b"\0")
    return state.hexdigest()[:32]


def stamp(path: str | os.PathLike[str]) -> str:
    """Size and time of a file: unlike its inode, they survive a move to another disk."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files costs seconds)
    except (OSError, ValueError):
        return "absent"
    return f"{status.st_size} {status.st_mtime_ns}"
