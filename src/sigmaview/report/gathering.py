"""What a report shows: the chosen images, with their pictures, heat maps and nearest references."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import normalize

from sigmaview.data import OK, Images, ImageSource, read_batches, row_batches
from sigmaview.detect.detector import REASONS
from sigmaview.kernels.search import nearest, sample_rows
from sigmaview.model.results import Results
from sigmaview.model.scorer import Scorer
from sigmaview.report.findings import Exhibit, Findings, Neighbour
from sigmaview.report.heat import heat_map
from sigmaview.report.layout import flatten
from sigmaview.report.reading import (
    LARGE_SIDE,
    MOST_THUMBNAILS,
    THUMBNAIL_BYTES,
    THUMBNAIL_SIDE,
    large_bytes,
    read_pictures,
)
from sigmaview.report.references import find_references, reference_source

MOST_STRANGE, FEWEST_STRANGE, UNCERTAIN, NEIGHBOURS = 60, 12, 12, 3
FLAGGED_THUMBNAILS = 2000  # this leaves some for ordinary images, which the map needs


def gather(
    scorer: Scorer,
    source: ImageSource,
    found: Results,
    title: str,
    summary: list[str],
    rate: float,
    detector: str = "default",
    references: Images | None = None,
) -> Findings:
    calibration, rule = scorer.calibrations[detector], scorer.record.rule
    verdicts = found.verdicts(detector, calibration, rate)
    flagged = verdicts["foreign"] & found.readable
    strangest = distinct_order(verdicts["score"])[: np.clip(flagged.sum(), FEWEST_STRANGE, MOST_STRANGE)]
    uncertain = distinct_order(verdicts["uncertainty"])[:UNCERTAIN]
    shown, room = {*strangest, *uncertain}, large_bytes(len(source)) / 2  # the references get the other half
    large = read_pictures(source, shown, rule, LARGE_SIDE, room)
    small = set(thumbnail_rows(verdicts["score"], flagged)) - shown
    local = flagged & (verdicts["reason"] == REASONS["patches"])
    heated = {row: bool(local[row]) for row in strangest}
    return Findings(
        title=title,
        summary=summary,
        scores=verdicts,
        threshold=calibration.threshold(rate),
        false_alarms=rate,
        calibration=calibration,
        places=flatten(found.spread(found.features.embedding), strangest),
        pictures=large | read_pictures(source, small, rule, THUMBNAIL_SIDE, THUMBNAIL_BYTES),
        exhibits=_exhibits(scorer, source, list(large), heated, reference_source(scorer, references), room),
        strangest=strangest,
        uncertain=uncertain,
        labels=source.labels if len(set(source.labels or ())) > 1 else None,
        location=source.location,
    )


def distinct_order(values: np.ndarray, duplicates: Sequence[list[int]] = ()) -> list[int]:
    """Return the readable rows, highest first, with one row for each set of duplicates."""
    repeated = {row for rows in duplicates for row in sorted(rows, key=lambda row: -values[row])[1:]}
    order = np.argsort(-values, kind="stable")[: np.count_nonzero(~np.isnan(values))]
    return [row for row in order.tolist() if row not in repeated]


def thumbnail_rows(scores: np.ndarray, flagged: np.ndarray) -> list[int]:
    """Every readable row if there is room. Else the strangest of the flagged, and a random sample."""
    order = np.array(distinct_order(scores), int)
    wanted = [
        *order[flagged[order]][:FLAGGED_THUMBNAILS].tolist(),
        *order[sample_rows(len(order), MOST_THUMBNAILS).numpy()].tolist(),
    ]
    return list(dict.fromkeys(wanted))[:MOST_THUMBNAILS]


@torch.no_grad()
def _exhibits(
    scorer: Scorer,
    source: ImageSource,
    rows: list[int],
    heated: dict[int, bool],
    references: ImageSource | None,
    room: float,
) -> dict[int, Exhibit]:
    """Heat maps need every patch, which scoring does not keep, so these few images are embedded again.

    The patches cost far more than the embedding, so only the `heated` get them. It is true for a local defect.
    """
    default, knn, rule = scorer.detectors["default"], scorer.detectors["knn"], scorer.record.rule
    bank, owners, ids = knn.get_buffer("bank"), knn.get_buffer("owners"), scorer.record.reference_ids
    wanted = {"identity", *default.needs()}
    heats, neighbours = {}, {}
    groups = [row for row in rows if row in heated], [row for row in rows if row not in heated]
    batches = (batch for group in groups for batch in row_batches(np.array(group), scorer.extractor.batch_size))
    for batch in read_batches(source, rule, batches):
        with_patches = batch.rows[0] in heated
        features = scorer.features(torch.from_numpy(batch.pixels), wanted if with_patches else {"identity"})
        oddness = default.each_patch(features) if with_patches else None
        places = nearest(normalize(features.embedding), bank, NEIGHBOURS, features.identity, owners)[1].tolist()
        for at, row in enumerate(batch.rows.tolist()):
            if batch.status[at] == OK:
                heats[row] = None if oddness is None else heat_map(oddness[at].float().cpu().numpy(), heated[row])
                neighbours[row] = places[at]
    found = find_references(scorer, references, {place for places in neighbours.values() for place in places})
    by_row = read_pictures(references, set(found.values()), rule, LARGE_SIDE, room) if references else {}
    known = {place: by_row.get(row) for place, row in found.items()}
    return {
        row: Exhibit(heats[row], [Neighbour(ids[place], known.get(place)) for place in places])
        for row, places in neighbours.items()
    }
