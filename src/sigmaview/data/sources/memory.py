"""Images that a Python program hands over: lists, arrays, tensors, torch and Hugging Face data sets."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from sigmaview.data.decode.encoded import CANNOT_OPEN, RawImage, Unreadable
from sigmaview.data.decode.formats import check_size
from sigmaview.data.limits import check_count
from sigmaview.data.sources.hugging_face import IMAGE_COLUMNS, label_texts, stored_image
from sigmaview.data.sources.source import Fetch, ImageSource, as_text, digest, stamp
from sigmaview.errors import SigmaviewError, cause_of

_SHARED_EDGES = 0.75  # the channels of a photo correlate more than this, and different photos less
_SAMPLED_ENTRIES = 64  # a data set may decode a whole photo for each entry that is looked at


class ListSource(ImageSource):
    """Anything with a length and an index. An entry is an image, or a pair or dict of image and label."""

    def __init__(self, entries: Any) -> None:
        check_count(len(entries), "The data set")
        self.entries, self.folder = entries, Path.cwd()
        self.ids = [str(row) for row in range(len(entries))]
        if isinstance(entries, list | tuple):
            self.entries = [_as_bytes(entry) for entry in entries]  # a pipe or a download can be read only once
            for row, entry in enumerate(entries):
                if isinstance(image := _split(entry)[0], str | os.PathLike):
                    self.ids[row] = as_text(os.fspath(image))

    @cached_property
    def labels(self) -> Sequence[str] | None:
        entries = map(self._entry, range(len(self)))
        if _split(next((entry for entry in entries if not isinstance(entry, Unreadable)), None))[1] is None:
            return super().labels
        # torchvision's `targets` spare a pass over all the images.
        targets = None if getattr(self.entries, "target_transform", None) else getattr(self.entries, "targets", None)
        if targets is None or len(targets) != len(self):
            targets = [_split(self._entry(row))[1] for row in range(len(self))]
        return label_texts(targets, getattr(self.entries, "classes", None))

    def _entry(self, row: int) -> Any:
        try:
            return self.entries[row]
        except OSError as error:  # the data set's own loader met a bad file
            return Unreadable(f"damaged: {cause_of(error)}")

    def _raw_image(self, row: int) -> RawImage:
        image = _as_bytes(_split(self._entry(row))[0])
        if isinstance(image, str | os.PathLike):
            return str(self.folder / Path(image).expanduser())
        if isinstance(image, dict):
            return stored_image(image, self.folder)
        if isinstance(image, Image.Image):
            return _loaded(image)
        if isinstance(image, bytes | Unreadable):
            return image
        if hasattr(image, "__array__"):
            return as_array(image)
        return Unreadable(f"not an image: {type(image).__name__}")

    def fetcher(self) -> Fetch:
        # Entries are taken in the calling thread, since a data set need not be safe in several.
        return lambda rows: [self._raw_image(row) for row in rows.tolist()]

    def sample_rows(self, count: int) -> np.ndarray:
        cheap = isinstance(self.entries, list | tuple | np.ndarray)
        return super().sample_rows(count if cheap else min(count, _SAMPLED_ENTRIES))

    def fingerprint(self) -> str:
        return digest(part for row in range(len(self)) for part in content_of(self._raw_image(row)))


class HubSource(ListSource):
    """A Hugging Face `Dataset`. Its images stay encoded, so that they go through our reader."""

    def __init__(self, table: Any) -> None:
        kinds = {name: feature for name, feature in table.features.items() if type(feature).__name__ == "Image"}
        self.image_column = next((name for name in (*kinds, *IMAGE_COLUMNS) if name in table.features), "")
        if not self.image_column:
            raise SigmaviewError("The data set has no image column. Use cast_column(name, datasets.Image()).")
        if kinds:
            table = table.cast_column(self.image_column, type(kinds[self.image_column])(decode=False))
        super().__init__(table)

    def _entry(self, row: int) -> Any:
        entry = super()._entry(row)
        return entry if isinstance(entry, Unreadable) else (entry[self.image_column], None)

    def cells(self, name: str) -> Sequence[str] | None:
        if name not in self.entries.features:
            return None
        return label_texts(self.entries[name], getattr(self.entries.features[name], "names", None))


class FrameSource(ListSource):
    """A pandas DataFrame with a column of paths or of images."""

    def __init__(self, frame: Any) -> None:
        column = next((name for name in ("path", *IMAGE_COLUMNS) if name in frame.columns), None)
        if column is None:
            raise SigmaviewError(
                "The DataFrame has no column 'path' or 'image'. Rename one, or give that column alone."
            )
        super().__init__(frame[column].tolist())
        self.frame = frame

    def cells(self, name: str) -> Sequence[str] | None:
        if name not in self.frame.columns:
            return None
        column = self.frame[name].convert_dtypes().astype(object)  # whole numbers stay whole beside a missing one
        return label_texts(column.where(column.notna(), None).tolist(), None)


def is_open_file(value: Any) -> bool:
    return hasattr(value, "read") and not hasattr(value, "__getitem__")


def _as_bytes(entry: Any) -> Any:
    """Return the content of an open file or a buffer, and any other entry as it is."""
    if not is_open_file(entry):
        return bytes(entry) if isinstance(entry, bytearray | memoryview) else entry
    try:
        with suppress(AttributeError, io.UnsupportedOperation):
            entry.seek(0)
        if isinstance(entry.read(0), str):
            raise ValueError("it is open as text; use the mode 'rb'")
        return entry.read()
    except (OSError, ValueError) as error:
        return Unreadable(f"{CANNOT_OPEN}: {cause_of(error)}")


def as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor, perhaps on a GPU or of a type that NumPy lacks
        values = (values.float() if values.is_floating_point() else values).detach().cpu()
    return np.asarray(values)


def stack_shape(shape: tuple[int, ...], dtype: np.dtype, where: object) -> tuple[int, ...]:
    """Return an array's shape with the images along the first axis. A single frame gains that axis."""
    if dtype.kind not in "buif":
        raise SigmaviewError(f"{where} holds {dtype} values, and pickles are never loaded. Give a uint8 array.")
    if len(shape) == 2 or (len(shape) == 3 and (shape[2] <= 4 or shape[0] == 3)):
        return (1, *shape)
    if len(shape) == 3 or (len(shape) == 4 and (shape[3] <= 4 or shape[1] in (1, 3, 4))):
        return shape
    raise SigmaviewError(f"{where} has shape {list(shape)}. Give [n, H, W], [n, H, W, C] or [n, C, H, W], C up to 4.")


def refuse_if_ambiguous(source: ImageSource, shape: tuple[int, ...], where: object) -> ImageSource:
    """[3, H, W] is read as one image and [4, H, W] as four, but refused if the planes' edges suggest the opposite."""
    if len(shape) == 3 and shape[0] in (3, 4) and shape[2] > 4:
        planes = np.array(source.fetcher()(np.arange(len(source)))).reshape(shape)[:3].astype(np.float32)
        edges = np.diff(planes, 2).reshape(3, -1)
        if (edges.std(axis=1) > 0).all() and edges.std() < 2 * planes.std():  # flat or noise: no sign
            shared = np.asarray(np.corrcoef(edges))[np.triu_indices(3, 1)] > _SHARED_EDGES
            if shared.all() if shape[0] == 4 else not shared.any():
                raise SigmaviewError(
                    f"{where} has shape {list(shape)}, which could be one colour image or {shape[0]} grey ones. "
                    f"Give array[None] for one image, or array[:, None] for {shape[0]}."
                )
    return source


def _split(entry: Any) -> tuple[Any, Any]:
    if isinstance(entry, tuple | list) and entry:
        return entry[0], entry[1] if len(entry) > 1 else None
    if isinstance(entry, dict) and (key := next((key for key in IMAGE_COLUMNS if key in entry), None)):
        return entry[key], entry.get("label")
    return entry, None


def _loaded(image: Image.Image) -> RawImage:
    """Decode here: the same lazy image may be listed twice, and two threads must not load it at once."""
    try:
        check_size(*image.size)
        image.load()
    except Unreadable as cause:
        return cause
    except (OSError, ValueError, SyntaxError, AssertionError) as error:
        return Unreadable(f"damaged or closed: {cause_of(error)}")
    return image


def content_of(raw: RawImage) -> Iterator[str | bytes]:
    if isinstance(raw, np.ndarray):
        yield from (f"{raw.shape} {raw.dtype}", raw.tobytes())
    elif isinstance(raw, Image.Image):
        yield from (f"{raw.size} {raw.mode} {raw.getpalette()}", raw.tobytes())
    elif isinstance(raw, str):
        yield f"{Path(raw).name} {stamp(raw)}"
    else:
        yield raw if isinstance(raw, bytes) else str(raw)
