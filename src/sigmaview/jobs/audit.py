"""`audit`: the strangest, the most uncertain and the repeated images of one set, with no separate reference."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sigmaview.config import Config
from sigmaview.data import OK, Images, ImageSource, PixelRule, find_white_level, open_images
from sigmaview.detect import KNN, Detector
from sigmaview.detect.calibration import DEFAULT_RATE, Calibration, check_rate, images_needed
from sigmaview.detect.catalogue import combined_detector
from sigmaview.detect.duplicates import near_duplicates
from sigmaview.errors import SigmaviewError
from sigmaview.jobs import steps
from sigmaview.jobs.detail import build_extractor
from sigmaview.jobs.extraction import Extracted
from sigmaview.jobs.fit import isolated, train_backbone
from sigmaview.jobs.outputs import check_outputs, writing
from sigmaview.jobs.reading import read_images, rows_to_read, with_every_pixel_seen, with_sizes
from sigmaview.jobs.result_files import write_columns
from sigmaview.jobs.split import split_images
from sigmaview.model.extractor import HEAD_INPUTS
from sigmaview.model.results import Columns, Results
from sigmaview.model.scorer import Scorer
from sigmaview.nn import Network
from sigmaview.recipes import make_config
from sigmaview.report import distinct_order, gather, write_report
from sigmaview.runtime.device import CPU, find_device
from sigmaview.train.checkpoint import TrainState
from sigmaview.train.hooks import Hooks
from sigmaview.train.workspace import open_workspace

ADAPT_SETTINGS: dict[str, Any] = {"space": "none", "bank_size": 4000}
WANTED = "uncertainty", "thumbnail"
SCORES, DUPLICATES, REPORT = "scores.csv", "duplicates.csv", "report.html"


@dataclass(frozen=True)
class Audit:
    """`strangest` and `uncertain` list rows, highest first, with one row for each set of `duplicates`."""

    scores: Columns
    strangest: list[int]
    uncertain: list[int]
    duplicates: list[list[int]]
    summary: list[str]


def audit(
    images: Images,
    out: str | Path | None = None,
    *,
    false_alarms: float = DEFAULT_RATE,
    recipe: str | Path = "adapt",
    device: str | torch.device = CPU,
    overwrite: bool = False,
    **settings: Any,
) -> Audit:
    """Judge each image against the others, leaving out its own copies and look-alikes."""
    check_rate(false_alarms)
    config, device = make_config(recipe, (ADAPT_SETTINGS if recipe == "adapt" else {}) | settings), find_device(device)
    if config.detail:
        raise SigmaviewError("An audit takes no closer look, so leave detail out. `fit` and `score` do.")
    source = open_images(images)
    if len(source) <= images_needed(false_alarms):
        raise SigmaviewError(
            f"Too few images: {len(source)} found, and a rate of {false_alarms:g} needs "
            f"{images_needed(false_alarms) + 1}. Add more, or raise --false-alarms."
        )
    paths = [] if out is None else [Path(out) / name for name in (SCORES, DUPLICATES, REPORT)]
    check_outputs(dict.fromkeys(paths, (".csv", ".html")), [source], overwrite)
    with isolated(config, device):
        scorer, found = _scored_among_themselves(source, with_every_pixel_seen(with_sizes(config, source)), device)
    scores, readable = found.verdicts("default", scorer.calibrations["default"], false_alarms), found.readable
    copies = near_duplicates(found.features.embedding, found.features.need("thumbnail").numpy())
    readable_rows = np.flatnonzero(readable)
    duplicates = [readable_rows[rows].tolist() for rows in copies]
    summary = [
        f"Each of {readable.sum():,} images was compared with the others, leaving out its own copies and look-alikes.",
        f"The strangest {scores['foreign'][readable].sum():,} are flagged. An audit flags about "
        f"{100 * false_alarms:g}% of any folder, even a clean one, so start from the top.",
        f"{sum(map(len, duplicates)):,} images fall into {len(duplicates):,} sets of near-duplicates.",
        *[f"{(~readable).sum():,} could not be checked: see the status column."] * (not readable.all()),
    ]
    if paths:
        rows = [row for members in duplicates for row in members]
        numbers = np.repeat(np.arange(1, len(duplicates) + 1), [len(members) for members in duplicates])
        title = f"Audit of {Path(source.location or 'the images').name}"
        findings = gather(
            scorer, source, found, title, summary, false_alarms, "default", source, duplicates, audit=True
        )
        sets = {"set": numbers, "id": scores["id"][rows], "status": scores["status"][rows]}
        with writing(*paths) as (scores_file, sets_file, page):
            write_columns([scores], scores_file, ".csv")
            write_columns([sets], sets_file, ".csv")
            write_report(findings, page)
    orders = (distinct_order(scores[name], duplicates) for name in ("score", "uncertainty"))
    return Audit(scores, next(orders), next(orders), duplicates, summary)


def _scored_among_themselves(source: ImageSource, config: Config, device: torch.device) -> tuple[Scorer, Results]:
    """Take the steps of `fit` that the outputs need, with the whole folder as its own calibration."""
    network = Network(config, download=config.pretrained).to(device)
    pool = read_images(source, config, PixelRule(config.canvas or config.side, find_white_level(source)))
    split = split_images(pool, config)
    split = replace(split, calibration=split.references | split.held_out)
    with open_workspace(None, False, False) as workspace:
        train_backbone(network, pool, split, TrainState(config, ""), workspace, Hooks())
    detectors: dict[str, Detector] = {"default": combined_detector(config), "knn": KNN()}
    extracted = Extracted(build_extractor(network, config), pool, split, detectors.values())
    spectrum = steps.checked_spectrum(extracted)
    steps.train_uncertainty(extracted)
    for detector in detectors.values():
        steps.fit_detector(detector, extracted)
    scorer = steps.assemble(extracted, detectors, {}, spectrum, source.fingerprint())
    in_source = rows_to_read(len(source), config)
    found = _results(scorer, extracted, source, in_source[extracted.rows])

    scores, seen = found.scores["default"], np.isin(np.flatnonzero(found.readable), in_source[split.training])
    if not config.frozen:  # a network gives lower scores to the images that it was trained on
        scores[seen] += np.median(scores[~seen]) - np.median(scores[seen])
    # A p-value counts the image itself already. Dropping the top score keeps it from being counted twice.
    return replace(scorer, calibrations={"default": Calibration.of(np.sort(scores)[:-1])}), found


@torch.no_grad()
def _results(scorer: Scorer, extracted: Extracted, source: ImageSource, own_rows: np.ndarray) -> Results:
    """Score the extracted images from their features, and read only the others."""
    extractor, other_rows = scorer.extractor, np.setdiff1d(np.arange(len(source)), own_rows)
    features = extractor.with_heads(extracted.features.only(HEAD_INPUTS).to(extractor.device), WANTED).to(CPU)
    features = replace(features, thumbnail=torch.from_numpy(extracted.pool.thumbnails[extracted.rows])).only(WANTED)
    scores, reasons = steps.own_scores(scorer.detectors["default"], extracted, extracted.split.calibration)
    own = Results([], [OK] * len(own_rows), features, {"default": scores}, reasons={"default": reasons})
    found = Results.join([own, *scorer.batches(source.subset(other_rows), WANTED, ["default"])])
    rows = np.concatenate([own_rows, other_rows])
    status, order = [found.status[place] for place in rows.argsort()], rows[found.readable].argsort()
    in_order = [{"default": values["default"][order]} for values in (found.scores, found.reasons)]
    return Results(list(source.ids), status, found.features[order], in_order[0], reasons=in_order[1])
