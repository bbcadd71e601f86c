"""From the descriptions of a set to its findings."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.curate import quality
from sigmaview.curate.alignment import shrunk
from sigmaview.curate.copies import find_copies
from sigmaview.curate.descriptions import Described, Describer, joint_vectors
from sigmaview.curate.foreign import FOREIGN_ABOVE, Strangeness, strangeness
from sigmaview.curate.keeping import CopySet, copy_sets, label_doubts
from sigmaview.curate.labels import LabelCheck, check_labels
from sigmaview.curate.splits import ranks_of
from sigmaview.curate.uncertainty import uncertainty_of
from sigmaview.data import ImageSource
from sigmaview.data.scan import THUMBNAIL_SIDE
from sigmaview.data.splits import components, find_items
from sigmaview.kernels.search import neighbour_graph

NEIGHBOURS = 16
WRONG_ABOVE = 0.5
UNCLEAR_SHARE = 0.2  # of a set's images, the most uncertain


@dataclass(frozen=True)
class Examination:
    """Each row is a readable image."""

    strangeness: Strangeness
    threshold: float
    uncertainty: np.ndarray
    labels: LabelCheck
    unclear: np.ndarray
    findings: dict[str, np.ndarray]  # a mask for each name
    copies: list[CopySet]
    leaks: dict[int, tuple[ImageSource, int]]  # to a copy in the other set, or in an earlier split
    neighbours: np.ndarray  # the closest sound rows that show other items, or -1


def examine(
    images: Described,
    splits: np.ndarray,
    against: Described | None,
    describe: Describer,
    rate: float | None,
    bank_size: int,
) -> Examination:
    """With a `rate`, that share of the images is foreign, in place of those that stand apart."""
    table, count, tables = images.table, len(images.rows), [each.table for each in (images, against) if each]
    flaws = [quality.spoilt(each.table, each.labels) for each in (images, against) if each]
    flaw, vectors = flaws[0], joint_vectors(tables)
    distances, neighbours = neighbour_graph(normalize(vectors), NEIGHBOURS)
    both = {name: torch.cat([each[name] for each in tables]) for name in ("thumbnail", "checksum", "deviation")}
    copies = find_copies(both, neighbours, np.concatenate(flaws) != "blank")
    sets, graph = copies.sets[:count], (distances[:count], neighbours[:count])

    sample = _sample(table["checksum"], sets, flaw != "")
    bank = np.sort(sample[:bank_size])
    items = _items(images, sets, bank)
    strange, uncertainty = strangeness(table, items, bank), uncertainty_of(images, sample, flaw == "blank", describe)
    threshold = (
        FOREIGN_ABOVE if rate is None else float(np.sort(np.float32(strange.scores))[-1 - int(rate * count + 1e-9)])
    )
    foreign = (np.float32(strange.scores) > threshold) & (flaw == "")

    labels = images.labels
    check = check_labels(np.where(flaw == "blank", "", labels).tolist(), vectors[:count], graph, items, uncertainty)
    doubted, hard = (check.suggested != labels) & ~np.isnan(check.errors) & ~foreign, flaw != ""
    ranks = ranks_of(splits[images.rows])
    kept = copy_sets(sets, table, flaw != "", copies.cropped[:count], ranks, label_doubts(sets, labels, check.errors))
    keeper = np.arange(count)
    for each in kept:
        keeper[each.rows] = each.rows[0]
    # Of two labels on one picture, one is wrong, however unsure the rest of the evidence is.
    wrong = doubted & ~hard & ((check.errors > WRONG_ABOVE) | (check.suggested == labels[keeper]))
    unclear = doubted & ~wrong & (hard | (uncertainty > uncertainty.quantile(1 - UNCLEAR_SHARE)).numpy())

    leaks = {row: (images.source, images.rows[keeper[row]]) for row in np.flatnonzero(ranks > ranks[keeper]).tolist()}
    leaks |= _copies_in(against, copies.sets[count:], sets) if against else {}
    leaks = {row: leaks[row] for row in sorted(leaks) if flaw[row] != "blank"}
    findings = {
        "foreign": foreign,
        **{name: flaw == name for name in ("blurred", "dark", "blank")},
        "copy": (keeper != np.arange(count)) & ((ranks == ranks[keeper]) | (flaw == "blank")),
        "leak": np.isin(np.arange(count), list(leaks)),
        "wrong label": wrong,
    }
    near = _sound_neighbours(graph[1].numpy(), items, hard)
    return Examination(strange, threshold, uncertainty.numpy(), check, unclear, findings, kept, leaks, near)


def _copies_in(other: Described, other_sets: np.ndarray, sets: np.ndarray) -> dict[int, tuple[ImageSource, int]]:
    elsewhere = dict(zip(other_sets.tolist(), other.rows.tolist(), strict=True))
    return {row: (other.source, elsewhere[number]) for row, number in enumerate(sets.tolist()) if number in elsewhere}


def _sound_neighbours(neighbours: np.ndarray, items: np.ndarray, flawed: np.ndarray) -> np.ndarray:
    """Put -1 for each neighbour that is flawed, shows the same item or lies in the other set."""
    own = neighbours.clip(max=len(items) - 1)
    return np.where((neighbours < len(items)) & (items[own] != items[:, None]) & ~flawed[own], own, -1)


def _sample(checksums: Tensor, sets: np.ndarray, flawed: np.ndarray) -> np.ndarray:
    """One sound row of each set of copies, in an order that is random but changes little when the images do."""
    order = checksums.numpy().argsort(kind="stable")
    order = order if flawed.all() else order[~flawed[order]]
    return order[np.sort(np.unique(sets[order], return_index=True)[1])]


def _items(images: Described, sets: np.ndarray, bank: np.ndarray) -> np.ndarray:
    """Join the groups, the copies, and every image that looks like another shot of one in the bank."""
    thumbnails = torch.cat([shrunk(piece, THUMBNAIL_SIDE) for piece in images.table["thumbnail"].split(4096)])
    groups = images.source.groups and [images.source.groups[row] for row in images.rows.tolist()]
    shots, count = find_items(thumbnails.round().byte().numpy(), groups, bank, products=True), len(sets)
    return components(count + sets.max() + 1, shots, count + sets)[shots].astype(np.int64)
