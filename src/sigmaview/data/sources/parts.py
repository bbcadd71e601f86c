"""Name single images of any input in a manifest, and find them again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from sigmaview.data.sources.folder import FileSource, column_key
from sigmaview.data.sources.source import Fetch, ImageSource, digest, gathering, if_filled
from sigmaview.errors import SigmaviewError

INNER_ID = "inner_id"


def manifest_cells(source: ImageSource, files: Sequence[str]) -> dict[str, Sequence[str]]:
    """An image that is no file of its own, or whose name a cell cannot hold, gets its input's path and its id there."""
    blank = [""] * len(source)
    holders = source.holders() if isinstance(source, PartsSource) else [source.location or ""] * len(source)
    plain = [bool(path) and path.isprintable() and path == path.strip() and "\\" not in path for path in files]
    cells: dict[str, Sequence[str]] = {"path": [(files if fits else holders)[row] for row, fits in enumerate(plain)]}
    if not all(plain):
        cells[INNER_ID] = ["" if fits else name for name, fits in zip(source.ids, plain, strict=True)]
    return cells | {"label": source.labels or blank} | ({"group": source.groups} if source.groups else {})


class PartsSource(ImageSource):
    """The rows of a manifest, of which those with an `inner_id` lie inside the input at their path."""

    def __init__(self, files: FileSource, opener: Callable[[str], ImageSource]) -> None:
        self.files, inner = files, files.cells(INNER_ID) or []
        self.ids = [name or path for name, path in zip(inner, files.ids, strict=True)]
        self.sources: list[ImageSource] = [files]
        self.owners, self.rows = np.zeros(len(files), int), np.arange(len(files))
        by_path = defaultdict(list)
        for row in (row for row, name in enumerate(inner) if name):
            by_path[files.names[row]].append(row)
        for path, rows in by_path.items():
            source = opener(path if "@" in path and not Path(path).is_absolute() else str(Path(files.root, path)))
            places = {name.strip(): place for place, name in enumerate(source.ids)}
            if absent := next((inner[row] for row in rows if inner[row] not in places), None):
                raise SigmaviewError(
                    f"{path} holds no image {absent!r:.200}. Correct that {INNER_ID}, or delete its line."
                )
            self.owners[rows], self.rows[rows] = len(self.sources), [places[inner[row]] for row in rows]
            self.sources.append(source)
        self.random_access = all(source.random_access for source in self.sources)

    def holders(self) -> list[str]:
        return [self.sources[owner].location or "" for owner in self.owners.tolist()]

    def cells(self, name: str) -> Sequence[str] | None:
        return self.files.columns.get(column_key(name))

    @cached_property
    def labels(self) -> Sequence[str] | None:
        return if_filled(self.cells("label"))

    def fingerprint(self) -> str:
        return digest([*(source.fingerprint() for source in self.sources), *self.ids])

    def fetcher(self) -> Fetch:
        return gathering(self.sources, self.owners, self.rows)
