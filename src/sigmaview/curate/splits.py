"""A set that holds its own splits: their labels are shared, and a copy from one split to another is a leak."""

import copy

import numpy as np

from sigmaview.data import ImageSource
from sigmaview.data.sources.selection import SPLIT_FOLDER, SPLITS, find_splits, split_name
from sigmaview.runtime.console import note


def with_splits(source: ImageSource) -> tuple[ImageSource, np.ndarray]:
    """Return the images without masks and with labels that name no split, and each one's split or ""."""
    if cells := source.cells("split"):
        splits = np.array([name if (name := split_name(cell)) in SPLITS else "" for cell in cells], object)
    else:
        places = source.stored_in()
        files, paired = find_splits(list(dict.fromkeys(places)))
        split_of = {place: split for split in paired for place in files[split]}
        splits = np.array([split_of.get(place, "") for place in places], object)
    if len(set(splits) - {""}) < 2:
        return source, np.full(len(source), "", object)
    kept, given = np.flatnonzero(splits != "ground_truth"), source
    source = copy.copy(given) if len(kept) == len(given) else given.subset(kept)
    source.location = given.location
    source.labels = source.labels and [
        SPLIT_FOLDER.sub("", f"{label}/", count=1).rstrip("/") for label in source.labels
    ]
    masks = f" Passed over {len(given) - len(kept):,} masks." * (len(kept) < len(given))
    note(f"The set has the splits {', '.join(sorted(set(splits[kept]) - {''}))}. A copy across them is a leak.{masks}")
    return source, splits[kept]


def ranks_of(splits: np.ndarray) -> np.ndarray:
    """Of copies, the one with the lowest rank stays. An image outside every split counts as one to train on."""
    return np.array([SPLITS.index(split or "train") for split in splits], int)
