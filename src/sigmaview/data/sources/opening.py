"""Choose the source for whatever the user gave as images."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from sigmaview.data.decode.formats import IMAGE_SUFFIXES
from sigmaview.data.sources import memory
from sigmaview.data.sources.arrays import open_array_file
from sigmaview.data.sources.folder import FileSource, begins_as_image, is_hidden, list_folder
from sigmaview.data.sources.image_folder import open_image_folder
from sigmaview.data.sources.manifest import MANIFEST_SUFFIXES, open_manifest
from sigmaview.data.sources.named import open_named
from sigmaview.data.sources.parts import INNER_ID, PartsSource
from sigmaview.data.sources.selection import SPLITS, find_splits, split_name
from sigmaview.data.sources.shards import TAR_SUFFIXES, TarSource
from sigmaview.data.sources.source import ImageSource
from sigmaview.errors import SigmaviewError
from sigmaview.runtime.console import note

_KINDS = "a folder of images, an image, a CSV manifest, Parquet, tar shards, .npy or .npz"


class Indexed(Protocol):
    """A list, a tensor, or a torch or Hugging Face data set."""

    def __getitem__(self, index: Any, /) -> Any: ...


type Images = ImageSource | str | os.PathLike[str] | Image.Image | np.ndarray | Indexed | Iterable[Any]


def open_images(images: Images, prefer: str | None = None) -> ImageSource:
    """List the images without decoding any. Of a folder with several splits, take only the one to `prefer`."""
    if isinstance(images, ImageSource):
        return images
    if isinstance(images, str | os.PathLike):
        try:
            source = _open_location(os.fspath(images), prefer)
        except OSError as error:
            where, cause = error.filename or images, error.strerror or error
            raise SigmaviewError(f"Cannot read {where}: {cause}. Check the path and its permissions.") from None
    else:
        source = _open_object(images)
    if not len(source):
        others = f" among {source.other_files:,} other files" if source.other_files else ""
        raise SigmaviewError(f"No images in {source.location or 'the input'}{others}. Give {_KINDS}.")
    return source


def _open_object(images: Any) -> ImageSource:
    if isinstance(images, Image.Image | bytes | bytearray | memoryview) or memory.is_open_file(images):
        return memory.ListSource([images])
    if isinstance(images, Mapping):
        raise SigmaviewError(f"The input has the parts {', '.join(map(str, list(images)[:8]))}. Give one of them.")
    if hasattr(images, "features") and hasattr(images, "column_names") and hasattr(images, "__len__"):
        return memory.HubSource(images)
    if hasattr(images, "columns") and hasattr(images, "iloc"):
        return memory.FrameSource(images)
    if hasattr(images, "__array__"):
        array = memory.as_array(images)
        if array.ndim == 1 and array.dtype.kind in "OU":  # a column of paths
            return memory.ListSource(array.tolist())
        source = memory.ListSource(array.reshape(memory.stack_shape(array.shape, array.dtype, "The array")))
        return memory.refuse_if_ambiguous(source, array.shape, "The array")
    if hasattr(images, "__len__") and hasattr(images, "__getitem__"):
        return memory.ListSource(images)
    if isinstance(images, Iterable) and not hasattr(images, "__getitem__"):  # such as Path.glob(...)
        return memory.ListSource(list(images))
    raise SigmaviewError(f"Cannot take images from a {type(images).__name__}. Give a path, array or sized data set.")


def _open_location(text: str, prefer: str | None) -> ImageSource:
    """A path that exists is taken as it is, whatever characters it holds."""
    path = Path(text).expanduser().absolute()
    whole, _, part = str(path).rpartition("#")
    if text and path.is_dir():
        return _open_directory(path, prefer=prefer)
    if whole and part.isidentifier() and Path(whole).is_dir() and not path.exists():
        return _open_directory(Path(whole), split=split_name(part))
    if path.is_file() or (whole.lower().endswith(".npz") and Path(whole).is_file()):
        source = _open_file(path) if path.is_file() else open_array_file(Path(whole), part)
        source.location, source.paths = str(path), [path if path.is_file() else Path(whole)]
        return (
            _split_of_manifest(source, prefer) if prefer and path.name.lower().endswith(MANIFEST_SUFFIXES) else source
        )
    if (named := open_named(text)) is not None:
        return named
    root = next((parent for parent in path.parents if parent.is_dir()), path)
    if re.search(r"[*?[]", str(pattern := path.relative_to(root))):
        return _open_directory(root, pattern.parts)
    raise SigmaviewError(f"There is no file or folder '{text}'. Give {_KINDS}.")


def _split_of_manifest(source: ImageSource, prefer: str) -> ImageSource:
    splits = np.array([split_name(cell) for cell in source.cells("split") or ()], object)
    if prefer not in splits or len(set(splits) & set(SPLITS)) < 2:
        return source
    chosen = source.subset(np.flatnonzero(splits == prefer))
    chosen.location = source.location
    note(f"Took the {prefer} split: {len(chosen):,} of {len(source):,} rows. For all, rename the column split.")
    return chosen


def _open_file(path: Path) -> ImageSource:
    name = path.name.lower()
    if name.endswith(".parquet"):
        from sigmaview.data.sources.parquet import ParquetSource

        return ParquetSource(path.parent, [path.name])
    if name.endswith(TAR_SUFFIXES):
        return TarSource(path.parent, [path.name])
    if name.endswith((".npy", ".npz")):
        return open_array_file(path)
    if name.endswith(MANIFEST_SUFFIXES):
        files = open_manifest(path)
        return PartsSource(files, _open_part) if any(files.cells(INNER_ID) or ()) else files
    if name.endswith(IMAGE_SUFFIXES) or begins_as_image(str(path)):
        return FileSource(path.parent, [path.name])
    remedy = {".zip": "Unpack it first", ".xlsx": "Save it as CSV", ".xls": "Save it as CSV"}.get(path.suffix.lower())
    raise SigmaviewError(f"{path} is not a kind of file that can be read. {remedy or f'Give {_KINDS}'}.")


def _open_part(location: str) -> ImageSource:
    if location.lower().endswith(MANIFEST_SUFFIXES):  # one that named itself would never end
        raise SigmaviewError(
            f"{location} is a manifest, and cannot stand beside an {INNER_ID}. Give the images' own path."
        )
    return open_images(location)


def _open_directory(
    root: Path, pattern: tuple[str, ...] = (), split: str | None = None, prefer: str | None = None
) -> ImageSource:
    images, others = list_folder(root, pattern)
    locked = [name for name in images if name.endswith("/")]
    open_shards, shards = _find_shards(root, others, len(images) - len(locked))
    names = every = sorted(shards + locked) if shards else images
    files, paired = find_splits(every) if split or prefer else ({}, set())
    if prefer in paired:
        split = prefer
        note(f"Took the {split} split: {len(files[split]):,} of {len(every):,} files. For all, give '{root / '*'}'.")
    if split and not (names := files.get(split, [])):
        found = ", ".join(files) or "none"
        raise SigmaviewError(f"{root} has no split '{split}' (found: {found}). Give a subfolder or a glob.")
    for name in set(locked).intersection(names) if shards else ():
        os.scandir(root / name).close()  # shards have no row to report it in, so raise the cause
    source = open_shards(root, names) if shards else open_image_folder(root, names, is_split=bool(split))
    source.location = str(root.joinpath(*pattern)) + (f"#{split}" if split else "")
    source.other_files += len(images) + len(others) - len(every)
    return source


def _find_shards(root: Path, files: list[str], loose_images: int) -> tuple[Any, list[str]]:
    """Return the class that reads a folder's shards, and their names: none if its loose images are what it holds."""
    tables, archives = (
        [name for name in files if name.lower().endswith(suffixes) and not is_hidden(Path(name).name)]
        for suffixes in (".parquet", TAR_SUFFIXES)
    )
    if tables:
        from sigmaview.data.sources.parquet import ParquetSource, image_rows, is_result_table

        tables = [name for name in tables if not is_result_table(root / name)]
        # A downloaded data set may have a picture for its README; a folder of photos may have its scores.
        if sum(image_rows(root / name) for name in tables) > loose_images or not (loose_images or archives):
            return ParquetSource, tables
    return TarSource, [] if loose_images else archives
