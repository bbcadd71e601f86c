"""All that an audit needs of an image. It depends on no other image, so it can be kept for the next audit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.curate import quality
from sigmaview.curate.memo import Memo, Table
from sigmaview.data import OK, ImageSource, PixelRule, read_batches, row_batches
from sigmaview.data.decode.encoded import FilePart, RawImage, Unreadable, open_encoded
from sigmaview.data.sources.memory import content_of
from sigmaview.data.sources.source import digest
from sigmaview.kernels.matmul import inner_products
from sigmaview.kernels.search import sample_rows
from sigmaview.model.extractor import FeatureExtractor
from sigmaview.runtime.console import progress
from sigmaview.runtime.device import CPU
from sigmaview.views.colour import luminance
from sigmaview.views.geometry import resize

THUMBNAIL_SIDE = 48
HALF_RANGE = 6e4
COMPONENTS, SAMPLE = 256, 2500

Alter = Callable[[Tensor, np.ndarray], Tensor]


@dataclass(frozen=True)
class Described:
    """`status` covers every image. `keys` and `table` cover the readable `rows`."""

    source: ImageSource
    status: list[str]
    rows: np.ndarray
    keys: list[bytes]
    table: Table
    files: Sequence[str]  # each image's path, if it is a file of its own
    read: int  # how many were not known before
    multi_frame: int

    @property
    def labels(self) -> np.ndarray:
        return np.array(self.source.labels or [""] * len(self.source), object)[self.rows]


@dataclass(frozen=True)
class Describer:
    extractor: FeatureExtractor
    rule: PixelRule
    memo: Memo

    def __call__(self, source: ImageSource, alter: Alter | None = None) -> Described:
        """Read the images that are new. `alter` changes a batch of them, given their rows, always in the same way."""
        fetch = source.fetcher()
        raws = (raw for rows in row_batches(len(source), 64) for raw in fetch(rows))
        keys, files = zip(
            *((_key_of(raw, bool(alter)), raw if isinstance(raw, str) else "") for raw in raws), strict=True
        )
        status, new, multi_frame = [OK] * len(source), np.flatnonzero([key not in self.memo for key in keys]), 0
        with progress("Describing", len(new)) as bar:
            for batch in read_batches(source, self.rule, row_batches(new, self.extractor.batch_size)):
                for row, cause in zip(batch.rows.tolist(), batch.status, strict=True):
                    status[row] = cause
                if (readable := np.array(batch.status) == OK).any():
                    rows, pixels = batch.rows[readable], torch.from_numpy(batch.pixels[readable])
                    found = self._describe(pixels, torch.from_numpy(batch.sizes[readable]), rows, alter)
                    self.memo.add([keys[row] for row in rows.tolist()], found)
                multi_frame += batch.multi_frame
                bar.update(len(batch.rows))
        rows = np.flatnonzero([cause == OK for cause in status])
        known = [keys[row] for row in rows.tolist()]
        return Described(source, status, rows, known, self.memo.table(known), files, len(new), multi_frame)

    @torch.no_grad()
    def _describe(self, pixels: Tensor, sizes: Tensor, rows: np.ndarray, alter: Alter | None) -> Table:
        images, plain = self.extractor.masked(pixels), pixels.permute(0, 3, 1, 2).float()
        features = self.extractor(alter(images, rows) if alter else images, ["statistics", "late_patches"]).to(CPU)
        patches = features.need("late_patches")
        vectors = {
            "embedding": normalize(features.embedding),
            "statistics": features.need("statistics"),
            "extremes": normalize(torch.cat([patches.amax(dim=1), patches.amin(dim=1)], dim=1).float()),
        }
        thumbnails = resize(luminance(plain), THUMBNAIL_SIDE, THUMBNAIL_SIDE)[:, 0]
        thumbnails -= thumbnails.amin(dim=(1, 2), keepdim=True)  # stretched, so that a faint picture keeps its detail
        thumbnails *= 255 / thumbnails.amax(dim=(1, 2), keepdim=True).clamp(min=1)
        digests = b"".join(_key(frame.tobytes())[:8] for frame in pixels.numpy())
        return {
            **{name: values.clamp(-HALF_RANGE, HALF_RANGE).half() for name, values in vectors.items()},
            **quality.measure(plain, sizes),
            "thumbnail": thumbnails.round().byte(),
            "checksum": torch.from_numpy(np.frombuffer(digests, np.int64).copy()),
            "size": sizes,
            "place": torch.full((len(pixels), 2), torch.nan),  # on the report's map
        }


def _key(*parts: str | bytes) -> bytes:
    return bytes.fromhex(digest(parts))[: Memo.KEY_BYTES]


def _key_of(raw: RawImage, altered: bool) -> bytes:
    """A file is known by its path, size and times, and anything else by its content."""
    mark = "altered" * altered
    with suppress(OSError, ValueError, Unreadable):
        if isinstance(raw, FilePart):
            return _key(mark, open_encoded(raw).read())
        if isinstance(raw, str):
            status = Path(raw).stat()  # a copy can keep the time of writing, but not that of the last change
            return _key(mark, raw, f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
        return _key(mark, *content_of(raw))
    return _key("unreadable")


def joint_vectors(tables: Sequence[Table]) -> Tensor:
    """The principal components of the three vectors, centred and of equal weight."""
    count = sum(len(table["embedding"]) for table in tables)
    columns = [torch.cat([table[name] for table in tables]) for name in ("embedding", "statistics", "extremes")]
    samples = [values[sample_rows(count, SAMPLE)].float() for values in columns]
    scale = torch.cat([1 / (each.std(dim=0).norm() + 1e-6).expand(each.shape[1]) for each in samples])
    centre = torch.cat(samples, dim=1).mean(dim=0)
    sample = (torch.cat(samples, dim=1) - centre) * scale
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        directions = torch.svd_lowrank(sample, min(COMPONENTS, *sample.shape), niter=1)[2].T * scale
    pieces = zip(*(values.split(SAMPLE) for values in columns), strict=True)
    return torch.cat([inner_products(torch.cat(piece, dim=1) - centre, directions) for piece in pieces])
