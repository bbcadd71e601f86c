"""What an audit's page shows: its findings with their pictures, and all that it needs to save a manifest."""

from pathlib import Path

import numpy as np
import torch

from sigmaview.curate.descriptions import Described, Describer
from sigmaview.curate.examination import Examination
from sigmaview.curate.results import Audit, among_themselves
from sigmaview.data import OK, ImageSource, read_batches
from sigmaview.data.sources.parts import manifest_cells
from sigmaview.detect.detector import REASONS
from sigmaview.kernels.search import sample_rows, squared_distances
from sigmaview.model.results import Columns
from sigmaview.report.findings import Exhibit, Findings, Neighbour, Review
from sigmaview.report.heat import Heat, heat_map
from sigmaview.report.layout import flatten
from sigmaview.report.reading import (
    LARGE_SIDE,
    MOST_THUMBNAILS,
    THUMBNAIL_BYTES,
    THUMBNAIL_SIDE,
    large_bytes,
    read_pictures,
)

GALLERY, LARGE, COMPARED, HEATED = 12, 24, 48, 6  # so many of a kind are shown; enlarged; beside neighbours; with heat
NEIGHBOURS, FIRST_MEMBERS = 3, 6  # the second as in review.js
ON_THE_MAP, MOST_LEAKS = 300, 500


def findings_of(
    audit: Audit, found: Examination, images: Described, splits: np.ndarray, describe: Describer
) -> Findings:
    source, scores, clean = images.source, audit.scores, set(audit.clean)
    strangest, uncertain = (
        [row for row in order if row in clean][:GALLERY] for order in (audit.strangest, audit.uncertain)
    )
    doubts = _doubts(scores)
    judged = audit.findings["foreign"], audit.findings["wrong label"], *doubts.values()
    compared = [*(row for rows in judged for row in rows[:COMPARED]), *strangest]
    near = {row: _neighbours(row, found, images) for row in compared}
    leaks = {int(images.rows[row]): other for row, other in found.leaks.items()}

    room = large_bytes(round(1.4 * len(source)))  # each row also holds its line of the manifest
    large = {*audit.findings["foreign"][:LARGE], *audit.findings["wrong label"][:LARGE], *strangest, *uncertain}
    sections = [
        [row for rows in audit.duplicates for row in rows[:FIRST_MEMBERS]],
        *doubts.values(),
        *audit.findings.values(),
    ]
    small = _thumbnail_rows(sections, [row for rows in near.values() for row in rows], images.rows) - large
    pictures = read_pictures(source, small, describe.rule, THUMBNAIL_SIDE, THUMBNAIL_BYTES)
    pictures |= read_pictures(source, large, describe.rule, LARGE_SIDE, 0.75 * room)

    is_local = scores["reason"] == REASONS["patches"]
    heats = {
        row: _heat([row, *near[row][:2]], is_local[row], images, describe) for row in audit.findings["foreign"][:HEATED]
    }
    exhibits = {
        row: Exhibit(heats.get(row), [Neighbour(source.ids[at], pictures.get(at), scores["label"][at]) for at in rows])
        for row, rows in near.items()
    }
    partners = _partners({row: leaks[row] for row in audit.findings["leak"]}, describe, room / 4)
    sets = [(rows, each.why) for rows, each in zip(audit.duplicates, found.copies, strict=True)]
    manifest = manifest_cells(source, images.files) | ({"split": splits.tolist()} if any(splits) else {})
    return Findings(
        title=f"Audit of {Path(source.location or 'the images').name}",
        summary=audit.summary,
        scores=scores,
        threshold=found.threshold,
        false_alarms=np.nan,
        calibration=among_themselves(scores["score"]),
        places=_places(images, audit.strangest[:100], describe),
        pictures=pictures,
        exhibits={row: exhibit for row, exhibit in exhibits.items() if row in pictures},
        strangest=strangest,
        uncertain=uncertain,
        labels=source.labels,
        location=source.location,
        review=Review(audit.findings, doubts, sets, partners, manifest),
    )


def _doubts(scores: Columns) -> dict[str, list[int]]:
    """The images that look more like another class and have no finding, the likeliest errors first."""
    errors = scores["label_error"]
    rows = np.flatnonzero(
        (scores["suggested_label"] != scores["label"]) & ~np.isnan(errors) & (scores["findings"] == "")
    )
    unclear, doubtful = np.flatnonzero(scores["unclear"]), rows[~scores["unclear"][rows]]
    unclear, doubtful = (each[np.argsort(-errors[each], kind="stable")].tolist() for each in (unclear, doubtful))
    return {"doubtful": doubtful[:COMPARED], "unclear": unclear}


def _partners(leaks: dict[int, tuple[ImageSource, int]], describe: Describer, room: float) -> dict[int, Neighbour]:
    shown = list(leaks.values())[:MOST_LEAKS]
    sources = {source for source, _ in leaks.values()}
    pictures = {
        source: read_pictures(
            source, {at for each, at in shown if each is source}, describe.rule, THUMBNAIL_SIDE, room / len(sources)
        )
        for source in sources
    }
    return {
        row: Neighbour(source.ids[at], pictures[source].get(at), source.labels[at] if source.labels else "")
        for row, (source, at) in leaks.items()
    }


def _neighbours(row: int, found: Examination, images: Described) -> list[int]:
    near = found.neighbours[images.rows.searchsorted(row)]
    return images.rows[near[near >= 0][:NEIGHBOURS]].tolist()


def _thumbnail_rows(sections: list[list[int]], neighbours: list[int], readable: np.ndarray) -> set[int]:
    """Every row if there is room. Else the sections share the room, and a few others are drawn for the map."""
    if len(readable) <= MOST_THUMBNAILS:
        return set(readable.tolist())
    in_turns = sorted((rank, row) for rows in sections for rank, row in enumerate(rows[:MOST_THUMBNAILS]))
    wanted = [
        *neighbours,
        *readable[sample_rows(len(readable), ON_THE_MAP).numpy()].tolist(),
        *(row for _, row in in_turns),
    ]
    return set([*dict.fromkeys(wanted)][:MOST_THUMBNAILS])


@torch.no_grad()
def _heat(rows: list[int], is_local: bool, images: Described, describe: Describer) -> Heat | None:
    """How far each patch of the first row lies from those of the others, beside how far the second row's do."""
    (batch,) = read_batches(images.source, describe.rule, [np.array(rows)])
    if len(rows) < 3 or set(batch.status) != {OK}:
        return None
    patches = describe.extractor.from_pixels(torch.from_numpy(batch.pixels), ["patches"]).need("patches").float().cpu()
    own, usual = (
        squared_distances(patches[at].flatten(0, 1)[None], patches[at + 1 :].flatten(0, 2)).clamp(min=1e-6)
        for at in (0, 1)
    )
    return heat_map((own / usual.quantile(0.98)).log().view(patches.shape[1:3]).numpy(), is_local)


def _places(images: Described, first: list[int], describe: Describer) -> np.ndarray:
    """The map of the last audit is kept, and new images are added to it."""
    table, places = images.table, np.full((len(images.source), 2), np.nan, np.float32)
    places[images.rows] = flatten(
        table["embedding"].numpy(), images.rows.searchsorted(first).tolist(), table["place"].numpy()
    )
    describe.memo.change(images.keys, "place", torch.from_numpy(places[images.rows]))
    return places
