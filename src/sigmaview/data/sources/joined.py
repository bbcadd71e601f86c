"""Several inputs, one after another."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sigmaview.data.sources.opening import open_images
from sigmaview.data.sources.source import Fetch, ImageSource, as_text, digest, gathering


class Joined(ImageSource):
    """Each id begins with its input as it was given, so that equal names in two folders stay apart."""

    def __init__(self, locations: Sequence[str]) -> None:
        self.sources = [open_images(location) for location in locations]
        self.starts = np.cumsum([0, *map(len, self.sources)])
        self.ids = [
            given if list(source.ids) == [as_text(Path(location).name)] else f"{given.rstrip('/')}/{name}"
            for location, given, source in zip(locations, map(as_text, locations), self.sources, strict=True)
            for name in source.ids
        ]
        self.paths = [path for source in self.sources for path in source.paths]
        self.other_files = sum(source.other_files for source in self.sources)
        self.random_access = all(source.random_access for source in self.sources)

    def cells(self, name: str) -> Sequence[str] | None:
        columns = [source.cells(name) or [""] * len(source) for source in self.sources]
        return [cell for column in columns for cell in column] if any(map(any, columns)) else None

    def fingerprint(self) -> str:
        return digest(source.fingerprint() for source in self.sources)

    def fetcher(self) -> Fetch:
        owners = np.arange(len(self.sources)).repeat(np.diff(self.starts))
        return gathering(self.sources, owners, np.arange(len(self)) - self.starts[owners])


def open_several(locations: Sequence[str]) -> ImageSource:
    return open_images(locations[0]) if len(locations) == 1 else Joined(locations)
