"""Decode rows in threads, a little ahead of whoever uses them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from sigmaview.data.decode.encoded import RawImage, Unreadable
from sigmaview.data.decode.reader import bicubic, decode
from sigmaview.data.decode.rule import PixelRule
from sigmaview.data.sources.source import ImageSource

OK = "ok"
MAX_THREADS = 16
_BATCHES_AHEAD = 2
_MAX_CHUNK = 64  # images in one task: enough to hide its cost, few enough for Ctrl-C to be prompt
_COUNTING = threading.Lock()

View = Callable[[int, Image.Image, tuple[int, int]], Image.Image]


@dataclass
class Batch:
    rows: np.ndarray  # int64 [n]
    pixels: np.ndarray  # uint8 [n, H, W, 3], zeros where unreadable
    sizes: np.ndarray  # int64 [n, 2], the upright image's own height and width
    status: list[str]  # "ok", or the cause
    multi_frame: int = 0  # how many files had further frames

    @property
    def aspect(self) -> np.ndarray:
        return (self.sizes[:, 1] / self.sizes[:, 0]).astype(np.float32)


def row_batches(rows: int | np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """Cut rows, or the first so many, into consecutive batches. The last may be shorter."""
    every = np.arange(rows) if isinstance(rows, int | np.integer) else np.asarray(rows, np.int64)
    return (every[start : start + batch_size] for start in range(0, len(every), batch_size))


def read_batches(
    source: ImageSource, rule: PixelRule, row_batches: Iterable[np.ndarray], view: View | None = None
) -> Iterator[Batch]:
    """Yield one batch for each array of rows, in order. `view` takes the row, image and size, in place of resizing."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    fetch, threads = source.fetcher(), min(cores, MAX_THREADS)

    def tasks(wanted: np.ndarray) -> list[Callable[[], Batch]]:
        rows = checked_rows(wanted, len(source))
        count, raws = len(rows), fetch(rows)
        pixels = np.zeros((count, *rule.shape), np.uint8)
        batch = Batch(rows, pixels, np.ones((count, 2), np.int64), [OK] * count)
        chunk = min(max(count // threads, 1), _MAX_CHUNK)
        return [partial(_fill, batch, at, raws[at : at + chunk], rule, view) for at in range(0, count or 1, chunk)]

    return (filled[0] for filled in run_ahead(map(tasks, row_batches), threads))


def checked_rows(wanted: np.ndarray, count: int) -> np.ndarray:
    rows = np.asarray(wanted, np.int64)
    if len(rows) and not 0 <= rows.min() <= rows.max() < count:
        raise IndexError(f"rows {rows.min()} to {rows.max()} are not all among {count} images")
    return rows


def run_ahead[Result](jobs: Iterable[Iterable[Callable[[], Result]]], threads: int) -> Iterator[list[Result]]:
    """Yield the results of each job's tasks, in order, while the next jobs run."""
    executor = ThreadPoolExecutor(threads, "sigmaview-read")
    waiting: deque = deque()
    try:
        for tasks in jobs:
            waiting.append([executor.submit(task) for task in tasks])
            if len(waiting) > _BATCHES_AHEAD:
                yield [future.result() for future in waiting.popleft()]
        while waiting:
            yield [future.result() for future in waiting.popleft()]
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _fill(batch: Batch, start: int, raws: list[RawImage], rule: PixelRule, view: View | None) -> Batch:
    for place, raw in enumerate(raws, start):
        resize = partial(view, int(batch.rows[place])) if view else bicubic
        try:
            batch.pixels[place], batch.sizes[place], more = decode(raw, rule, resize)
            with _COUNTING:
                batch.multi_frame += more
        except Unreadable as cause:
            batch.status[place] = str(cause).encode(errors="backslashreplace").decode()
    return batch
