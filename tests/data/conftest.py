import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from sigmaview.data import PixelRule, find_white_level, open_images, read_batches


@pytest.fixture
def read():
    """Read all images as one batch, by default under their own white level."""

    def read(images, size=16, level="own"):
        source = open_images(images)
        rule = PixelRule(size, find_white_level(source) if level == "own" else level)
        return next(read_batches(source, rule, [np.arange(len(source))]))

    return read


@pytest.fixture
def stack():
    """Forty different 16 px pictures, which a 16 px rule must return unchanged."""
    return np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)


@pytest.fixture
def png():
    def png(pixels):
        encoded = io.BytesIO()
        Image.fromarray(pixels).save(encoded, "PNG")
        return encoded.getvalue()

    return png


@pytest.fixture
def put(png):
    """Write an array as PNG, whatever the name says, or bytes as they are."""

    def put(path, content):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else png(content))
        return path

    return put


@pytest.fixture
def parquet(png):
    def parquet(path, pictures, group_rows=7, metadata=None, **columns):
        cells = [{"bytes": png(picture), "path": f"{row}.png"} for row, picture in enumerate(pictures)]
        pq.write_table(pa.table({"photo": cells, **columns}, metadata=metadata), path, row_group_size=group_rows)
        return path

    return parquet
