"""Which of a set of copies to keep, and why."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sigmaview.curate.memo import Table

SHARPER, GREY = 0.1, 1  # a log ratio of sharpness; grey levels of colour


class CopySet(NamedTuple):
    rows: list[int]  # the first is the one to keep
    why: str


def copy_sets(
    sets: np.ndarray, table: Table, flawed: np.ndarray, cropped: np.ndarray, ranks: np.ndarray, doubts: np.ndarray
) -> list[CopySet]:
    """Return the sets, largest first. Each merit in turn narrows the choice, within its margin."""
    merits = {
        "it is in the earlier split": (-ranks, 0),
        "it is not blurred, dark or blank": (~flawed, 0),
        "its label fits best": (-doubts, 0),
        "it is not cropped": (~cropped, 0),
        "it has colour": (table["colour"].numpy() > GREY, 0),
        "it has the most pixels": (table["size"].prod(dim=1).numpy(), 0),
        "it is the sharpest": (table["sharpness"].numpy(), SHARPER),
    }
    found = []
    for rows in members(sets):
        best, reasons = rows, list[str]()
        for reason, (values, margin) in merits.items():
            left = best[values[best] >= values[best].max() - float(margin)]
            best, reasons = left, reasons + [reason] * (len(left) < len(best))
        reasons += ["it comes first among equals"] * (len(best) > 1)
        found.append(CopySet([int(best[0]), *rows[rows != best[0]].tolist()], "; ".join(reasons)))
    return sorted(found, key=lambda each: (-len(each.rows), min(each.rows)))


def members(sets: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of each set that has more than one."""
    rows = np.flatnonzero(np.bincount(sets)[sets] > 1)
    rows = rows[sets[rows].argsort(kind="stable")]
    return (each for each in np.split(rows, np.flatnonzero(np.diff(sets[rows])) + 1) if len(each))


def label_doubts(sets: np.ndarray, labels: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The mean chance of error of a row's copies with the same label, so that only a label can tell them apart."""
    pairs = np.unique(np.stack([sets, np.unique(labels, return_inverse=True)[1]]), axis=1, return_inverse=True)[
        1
    ].ravel()
    chances = np.where(labels == "", 1, np.nan_to_num(errors, nan=0.5))
    return (np.bincount(pairs, chances) / np.bincount(pairs))[pairs]
