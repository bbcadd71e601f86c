"""An audit's uncertainty: the head of `fit`, trained on one altered picture of each of a few images."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from sigmaview.curate.descriptions import Described, Describer
from sigmaview.detect import Features
from sigmaview.detect.uncertainty import BLANK_UNCERTAINTY, UncertaintyHead
from sigmaview.views import Views
from sigmaview.views.degrade import degraded

ALTERED, VIEWED_SHARE, PIECE = 384, 0.5, 8192


def uncertainty_of(images: Described, sample: np.ndarray, blank: np.ndarray, describe: Describer) -> Tensor:
    """`sample` holds places in the table, of which the first are altered."""
    table, chosen, extractor = images.table, np.sort(sample[:ALTERED]), describe.extractor
    alter = partial(_altered, Views(extractor.config.side, extractor.config.views), table["checksum"][chosen])
    altered = describe(images.source.subset(images.rows[chosen]), alter)
    head = UncertaintyHead(extractor.uncertainty.neighbours, extractor.uncertainty.floor)
    pictures = Features(altered.table["embedding"].float(), statistics=altered.table["statistics"].float())
    head.fit(table["embedding"][chosen[altered.rows]].float(), pictures)
    pieces = zip(table["embedding"].split(PIECE), table["statistics"].split(PIECE), strict=True)
    found = torch.cat([head(embedding.float(), statistics.float()) for embedding, statistics in pieces])
    return torch.where(torch.from_numpy(blank), found.clamp(min=BLANK_UNCERTAINTY), found)


def _altered(views: Views, seeds: Tensor, images: Tensor, rows: np.ndarray) -> Tensor:
    """Each image is altered in a way that follows from its pixels, whatever else is in the set."""
    pictures = []
    for image, seed in zip(images.cpu().split(1), seeds[rows].tolist(), strict=True):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed % 2**32)
            pixels = (255 * image).round().byte().permute(0, 2, 3, 1)
            pictures.append(
                views.one(pixels, np.ones(1, np.float32)) if torch.rand(()) < VIEWED_SHARE else degraded(image)
            )
    return torch.cat(pictures).to(images.device)
