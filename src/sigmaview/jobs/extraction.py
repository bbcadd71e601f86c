"""Extract the features of a run's own images, each of them once."""

import math
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor

from sigmaview.data import OK, ImagePool, read_batches, row_batches
from sigmaview.detect import Detector, Features
from sigmaview.errors import SigmaviewError
from sigmaview.jobs.reading import note_unreadable
from sigmaview.jobs.split import FEWEST_HELD_OUT, Split
from sigmaview.model.extractor import HEAD_INPUTS, PATCHES, FeatureExtractor, tints
from sigmaview.runtime.console import progress
from sigmaview.runtime.device import CPU
from sigmaview.runtime.tensor_files import packed
from sigmaview.views import Views, degrade

SPOOLED_BYTES = 2**26


class Extracted:
    """The features of the references and the calibration images, on the CPU.

    `features` has only a sample of each image's patches, and `rows` gives each one's row in the pool, in order.
    `viewed` and `degraded` follow the split's altered rows. The calibration images' whole features are spooled.
    """

    @torch.no_grad()
    def __init__(self, extractor: FeatureExtractor, pool: ImagePool, split: Split, detectors: Collection[Detector]):
        self.extractor, self.pool, self.split = extractor, pool, split
        self.rule = replace(pool.rule, size=extractor.config.side)
        self._spool = tempfile.SpooledTemporaryFile(SPOOLED_BYTES)  # noqa: SIM115
        self._spooled: list[tuple[np.ndarray, int]] = []
        # The paper's heads may not be trained yet, so their outputs are computed later, from HEAD_INPUTS.
        skipped = {"mean", "sigma", "identity", *["patches"] * (not extractor.config.patch_bank_size)}
        to_fit = HEAD_INPUTS.union(*(detector.needs_to_fit() for detector in detectors)) - skipped
        to_score = to_fit.union(*(detector.needs() for detector in detectors)) - skipped
        to_score |= {"layout"} if extractor.config.frozen and extractor.config.views.judges_layout else set()
        patches_each = math.ceil(1.1 * extractor.config.patch_bank_size / split.references.sum())
        views = Views(extractor.config.side, extractor.config.views)

        rows, kept, sums, colours, viewed, degraded = [], [], [], [], [], []
        for batch, pixels in self._batches():
            images, calibrates = extractor.masked(pixels), split.calibration[batch[0]]
            features = extractor(images, to_score if calibrates else to_fit).to(CPU)
            if calibrates:
                self._spooled.append((batch, self._spool.write(packed(features.tensors()))))
            if split.altered[batch[0]]:
                overview = extractor.overview(images)
                small = (255 * overview).round().byte().permute(0, 2, 3, 1)
                viewed.append(extractor(views.one(small, pool.aspect[batch]), HEAD_INPUTS).to(CPU))
                degraded.append(extractor(degrade.degraded(overview), ["statistics"]).to(CPU))
            rows.append(batch)
            kept.append(_with_few_patches(features.only(to_fit), patches_each))
            sums.append(extractor.checksums(pixels).cpu())
            colours.append(tints(pixels))

        every = np.concatenate([np.empty(0, int), *rows])
        if any(mask[every].sum() < min(mask.sum(), FEWEST_HELD_OUT) for mask in (split.altered, split.held_out)):
            raise SigmaviewError("Too many images can no longer be read. Restore them, and go on with --resume.")
        order, altered_order = every.argsort(), every[split.altered[every]].argsort()
        self.rows, self.features, self.checksums = every[order], Features.join(kept)[order], torch.cat(sums)[order]
        self.tints, self.intruders = torch.cat(colours)[order], np.zeros(len(pool), bool)
        self.viewed, self.degraded = Features.join(viewed)[altered_order], Features.join(degraded)[altered_order]

    def of(self, mask: np.ndarray) -> Features:
        features = replace(self.features, identity=torch.from_numpy(self.split.items[self.rows]))
        return features if mask[self.rows].all() else features[mask[self.rows]]

    def leave_out(self, rows: np.ndarray) -> None:
        """Keep intruders from fitting or calibrating any detector."""
        self.intruders[rows], self.split.references[rows], self.split.calibration[rows] = True, False, False

    def calibration_batches(self) -> Iterator[tuple[np.ndarray, Features]]:
        self._spool.seek(0)
        for rows, size in self._spooled:
            yield rows, Features(**load(self._spool.read(size)), identity=torch.from_numpy(self.split.items[rows]))

    def frames(self, rows: np.ndarray) -> np.ndarray:
        return next(read_batches(self.pool.source, self.rule, [rows])).pixels

    def _batches(self) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield rows that have the same roles, with the very pixels that scoring would read."""
        split, pool, faults = self.split, self.pool, []
        used = split.references | split.calibration
        roles = [used & (split.calibration == a) & (split.altered == b) for a, b in product((True, False), repeat=2)]
        batches = [rows for role in roles for rows in row_batches(np.flatnonzero(role), self.extractor.batch_size)]
        if self.rule == pool.rule:
            read = ((pixels, [OK] * len(pixels)) for pixels in pool.batches(batches))
        else:
            read = ((batch.pixels, batch.status) for batch in read_batches(pool.source, self.rule, batches))
        with progress("Extracting features", int(used.sum())) as bar:
            for rows, (pixels, status) in zip(batches, read, strict=True):
                faults += [f"{pool.source.ids[row]}: {why}" for row, why in zip(rows, status, strict=True) if why != OK]
                if (readable := np.array(status) == OK).any():
                    yield rows[readable], torch.from_numpy(pixels[readable]).to(self.extractor.device)
                bar.update(len(rows))
        note_unreadable(faults)


def _with_few_patches(features: Features, count: int) -> Features:
    found, images = features.tensors(), torch.arange(len(features))[:, None]
    for name in sorted(PATCHES & found.keys()):
        found[name] = found[name][images, torch.rand(found[name].shape[:2]).argsort(dim=1)[:, :count]]
    return Features(**found)
