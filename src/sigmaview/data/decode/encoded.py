"""What a source hands to the decoder for one row."""

# Paths stay text here: a Path object for each of a million files costs seconds.
# ruff: noqa: PTH114, PTH116, PTH123

import io
import os
import stat
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

CANNOT_OPEN = "cannot be opened"
NO_MEMORY = "too large for the memory that is free"


class Unreadable(Exception):
    """One image cannot be used. The message becomes the status of its row."""


class FilePart(NamedTuple):
    """An image stored inside a larger file."""

    path: str
    offset: int
    length: int


type Encoded = str | bytes | FilePart  # text is a path
type RawImage = Encoded | Image.Image | np.ndarray | Unreadable


def open_encoded(raw: Encoded) -> BinaryIO:
    if isinstance(raw, bytes):
        return io.BytesIO(raw)
    try:
        if isinstance(raw, FilePart):
            with open(raw.path, "rb") as container:
                container.seek(raw.offset)
                return io.BytesIO(container.read(raw.length))
        if stat.S_ISDIR(mode := os.stat(raw).st_mode):
            os.scandir(raw).close()  # raises the cause, for a subfolder that could not be listed
        if not stat.S_ISREG(mode):  # opening a pipe would wait for ever
            raise Unreadable("not a regular file")
        return open(raw, "rb")
    except FileNotFoundError:
        raise Unreadable("broken link" if isinstance(raw, str) and os.path.islink(raw) else "missing file") from None
    except OSError as error:
        raise Unreadable(f"{CANNOT_OPEN}: {error.strerror}") from None
