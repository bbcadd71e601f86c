"""Read the files that Pillow would cut to their high byte, scramble or refuse."""

import logging
import math
import operator
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from sigmaview.data.decode.encoded import Unreadable
from sigmaview.data.decode.formats import check_size
from sigmaview.data.decode.samples import Samples, samples_of
from sigmaview.data.limits import MAX_SAMPLE_BYTES

HIGH_BIT_DEPTH_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA = 1, 2

type Admit = Callable[[int, int], object]  # told the width and height before decoding starts

# A row's status names what is wrong with it. Without a handler, these libraries would also print to the terminal.
for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


def read_samples(file: BinaryIO, header: Image.Image) -> Samples | None:
    """Return the first frame, or None, having decoded nothing, for a file that Pillow reads rightly."""
    if header.format == "PNG":
        return _png(file, header)
    if header.format not in ("PPM", "JPEG2000"):
        return None
    if header.mode in HIGH_BIT_DEPTH_MODES:
        return samples_of(np.asarray(header))
    return _pnm(file, header) if header.format == "PPM" else _jpeg2000(file)


def _png(file: BinaryIO, header: Image.Image) -> Samples | None:
    file.seek(24)
    depth, colour_type = file.read(2)
    if depth != 16 and not (depth in (2, 4) and colour_type == 0):  # Pillow loses the transparency of 2- and 4-bit grey
        return None
    import imagecodecs

    orientation = Image.Image.getexif(header).get(ExifTags.Base.Orientation, 1)  # PNG's own method would decode
    file.seek(0)
    return Samples(np.atleast_3d(imagecodecs.png_decode(file.read())), orientation)


def _pnm(file: BinaryIO, header: Any) -> Samples | None:
    tile = header.tile[0]
    if not (header.mode == "RGB" and tile.codec_name == "ppm" and tile.args[-1] == 65535):
        return None
    file.seek(tile.offset)
    values = np.frombuffer(file.read(6 * header.width * header.height), ">u2")
    return Samples(values.reshape(header.height, header.width, 3))


def _jpeg2000(file: BinaryIO) -> Samples | None:
    file.seek(0)
    data = file.read()
    bits = (data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F) + 1  # Ssiz, in the code stream's SIZ segment
    if bits < 16:  # Pillow scales by the declared depth, which is right where that is the data's own
        return None
    import imagecodecs

    return Samples(np.atleast_3d(imagecodecs.jpeg2k_decode(data)))


def read_tiff(file: BinaryIO, admit: Admit) -> tuple[Samples, bool] | None:
    """Return the first page and whether there are more, or None for a file that Pillow reads rightly."""
    import tifffile

    with tifffile.TiffFile(file, name="image") as tiff:
        if not tiff.pages:
            raise Unreadable("damaged: the TIFF file has no page")
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength)
        if max(map(operator.add, page.dataoffsets, page.databytecounts), default=0) > tiff.filehandle.size:
            raise Unreadable("truncated file")
        if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) or page.dtype is None:
            return None
        bands, colours = page.samplesperpixel, 3 if page.photometric == _RGB else 1
        plain = page.sampleformat == 1 and page.planarconfig == 1 and bands == colours
        # Pillow's TIFF plugin applies the global pixel limit again when it decodes.
        allowed = page.imagewidth * page.imagelength <= (Image.MAX_IMAGE_PIXELS or math.inf)
        if page.bitspersample < 8 or (page.bitspersample == 8 and plain and allowed):
            return None
        alpha = page.extrasamples[0] if page.extrasamples else 0
        has_alpha = alpha in (_PREMULTIPLIED_ALPHA, _PLAIN_ALPHA) and bands == colours + 1
        if colours == 1 and not has_alpha:
            if bands not in (1, 3):
                raise Unreadable(f"has {bands} bands and names no colours; save one band, or three as RGB")
            colours = bands
        if page.nbytes > MAX_SAMPLE_BYTES:
            raise Unreadable(f"too large: over {MAX_SAMPLE_BYTES >> 30} GiB of samples")
        admit(page.imagewidth, page.imagelength)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, interleaved samples]
        values = (planes[0] if len(planes) == 1 else planes[..., 0].transpose(1, 2, 0))[..., : colours + has_alpha]
        if has_alpha and alpha == _PREMULTIPLIED_ALPHA:
            values = _divided_by_alpha(values)
        orientation = int(page.tags.valueof(ExifTags.Base.Orientation, 1))
        inverted = page.photometric == _MIN_IS_WHITE and bands == 1
        return Samples(values, orientation, inverted), tiff.pages.is_multipage


def _divided_by_alpha(values: np.ndarray) -> np.ndarray:
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    cover = values[..., -1:] / np.float32(opaque)
    ceiling = np.inf if values.dtype.kind == "f" else opaque
    values[..., :-1] = np.minimum(values[..., :-1] / np.maximum(cover, 1e-6), ceiling)
    return values
