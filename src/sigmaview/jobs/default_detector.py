"""Fit and calibrate the default detector behind a frozen backbone, one kind of normal at a time."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import normalize
from tqdm import tqdm

from sigmaview.data import OK, read_batches, row_batches
from sigmaview.data.everyday import everyday_view
from sigmaview.data.sources.source import spread
from sigmaview.data.splits import find_items
from sigmaview.detect import Calibration, Features
from sigmaview.detect.calibration import DEFAULT_RATE
from sigmaview.detect.cross_fitting import Examples, fit_kind
from sigmaview.detect.kinds import INTRUDER, SMALLEST_KIND, find_kinds
from sigmaview.detect.mixture import Mixture
from sigmaview.detect.subject import is_inspection
from sigmaview.errors import SigmaviewError
from sigmaview.jobs.extraction import Extracted
from sigmaview.kernels.search import nearest
from sigmaview.model.self_check import TRIALS, planted_features, shares_caught
from sigmaview.runtime.console import progress
from sigmaview.runtime.device import CPU, detector_device
from sigmaview.views.faults import FAULTS

MOST_SORTED = 2000
BLANK_GAP = 3  # a blank frame has this many times less contrast than any normal one
# Larger faults are seen by every part, so they could not tell which is worth more.
WEIGHING_FAULTS = [FAULTS.index(name) for name in ("spot of 2%", "scratch", "pasted piece", "swapped part")]


@torch.no_grad()
def fit_default(extracted: Extracted, side: float) -> tuple[Mixture, Calibration]:
    """`side` is that of a typical image. Intruders are taken out of `extracted`'s split."""
    blank_below = _without_blank_frames(extracted)
    config, kinds = extracted.extractor.config, _sorted_into_kinds(extracted)
    fitted, planted_scores, faults = [], [], []
    with progress("Learning everyday changes", int(extracted.split.calibration.sum())) as bar:
        for kind in np.unique(kinds[kinds != INTRUDER]):
            rows = np.flatnonzero((kinds == kind) & extracted.split.calibration)
            sample = extracted.features.only(["texture"])[np.isin(extracted.rows, spread(rows, MOST_SORTED))]
            inspection = bool(config.patch_bank_size) and (bool(config.detail) or is_inspection(sample, side))
            examples, planted = _examples(extracted, rows, (kinds == kind) & ~extracted.split.calibration, bar)
            fitted.append(fit_kind(examples, inspection))
            extracted.leave_out(rows[fitted[-1].intruders])
            blank = examples.planted.need("contrast").cpu().numpy() < blank_below
            planted_scores.append(np.where(blank, np.inf, fitted[-1].planted_scores))
            faults.append(planted)
    mixture, normal = (
        Mixture([each.detector for each in fitted], blank_below),
        Features.join([f.normal for f in fitted]),
    )
    marks = mixture.marks_of(normal, normal.marks)
    scores = torch.from_numpy(np.concatenate([each.normal_scores.ravel() for each in fitted]))
    mixture.to(marks.device).defects.keep_normal(marks, normal.need("identity"), scores.to(marks.device))
    calibration = Calibration.of(scores.numpy().reshape(2, -1), extracted.split.items[extracted.split.calibration])
    caught = shares_caught(np.concatenate(planted_scores), np.concatenate(faults), calibration.threshold(DEFAULT_RATE))
    peaks = np.sort(np.concatenate([each.peaks for each in fitted]))
    return mixture, replace(
        calibration, peaks=peaks, caught=caught if calibration.items > 1 else {}
    )  # 1 holds none out


def _without_blank_frames(extracted: Extracted) -> float:
    """Leave them out and return the contrast below which they lie.

    Frames with little contrast are normal if they are common, or if they shade into the rest, as open sea does.
    """
    contrast = extracted.features.need("contrast").numpy()
    ranked, limit = np.sort(contrast), min(extracted.extractor.definition.blank_below, float(np.median(contrast)) / 8)
    before_gap = np.flatnonzero((ranked[:-1] < limit) & (BLANK_GAP * ranked[:-1] < ranked[1:]))
    blank = int(before_gap.max(initial=-1)) + 1
    if blank > max(SMALLEST_KIND * len(contrast), min(3, len(contrast) // 3)):
        return 0.0
    extracted.leave_out(extracted.rows[contrast < ranked[blank]])
    return min(limit, float(ranked[blank]) / BLANK_GAP)


def _sorted_into_kinds(extracted: Extracted) -> np.ndarray:
    """Return the kind of each row of the pool, having left out the intruders and found each kind's items."""
    pool, rows, vectors = extracted.pool, extracted.rows, normalize(extracted.features.embedding)
    sample = spread(np.flatnonzero(extracted.split.calibration[rows]), MOST_SORTED)
    found = find_kinds(vectors[sample], pool.source.subset(rows[sample]).labels)
    kinds, others = np.full(len(pool), INTRUDER), np.setdiff1d(np.flatnonzero(~extracted.intruders[rows]), sample)
    kinds[rows[sample]] = found
    kinds[rows[others]] = found[nearest(vectors[others], vectors[sample], 1)[1][:, 0].numpy()]
    extracted.leave_out(rows[kinds[rows] == INTRUDER])
    # Beside another product, all the parts of one can look like shots of a single item.
    for kind in np.unique(found[found != INTRUDER]) if found.max() > 0 else ():
        own = np.flatnonzero(kinds == kind)
        items = find_items(pool.thumbnails[own], pool.source.subset(own).groups, products=True)
        extracted.split.items[own] = items + extracted.split.items.max() + 1
    return kinds


def _examples(extracted: Extracted, rows: np.ndarray, others: np.ndarray, bar: tqdm) -> tuple[Examples, np.ndarray]:
    extractor, pool, items = extracted.extractor, extracted.pool, torch.from_numpy(extracted.split.items)
    config, wanted = extractor.config, {"texture", *["patches"] * bool(extractor.config.patch_bank_size)}
    wanted |= {"layout"} if config.views.judges_layout else set()
    normal: dict[str, torch.Tensor] = {}

    def keep(places: np.ndarray, features: Features) -> None:
        for name, values in features.only(wanted).tensors().items():
            if name not in normal:  # filled in place, since the patches can take a gigabyte
                normal[name] = values.new_empty(2 * len(rows), *values.shape[1:])
            normal[name][places] = values

    for batch, features in extracted.calibration_batches():
        own = np.isin(batch, rows)
        keep(rows.searchsorted(batch[own]), features[own])
    view = partial(everyday_view, config.views, config.seed)
    for views in read_batches(pool.source, pool.rule, row_batches(rows, extractor.batch_size), view):
        if lost := [pool.source.ids[row] for row, cause in zip(views.rows, views.status, strict=True) if cause != OK]:
            raise SigmaviewError(f"{lost[0]} can no longer be read. Restore it, or fit again without it.")
        features = extractor.from_pixels(torch.from_numpy(views.pixels), wanted).to(CPU)
        keep(len(rows) + rows.searchsorted(views.rows), features)
        bar.update(len(views.rows))

    tried = spread(rows, TRIALS)
    planted, images, faults = planted_features(extractor, next(pool.batches([tried])), {"contrast", *wanted})
    device = detector_device(extractor.device)
    examples = Examples(
        Features(**normal, identity=items[np.tile(rows, 2)]).to(device),
        extracted.of(others).only(["texture", "identity"]).to(device),
        replace(planted, identity=items[tried[images]].to(device)),
        torch.from_numpy(np.where(np.isin(faults, WEIGHING_FAULTS), faults, -1)).to(device),
    )
    return examples, faults
