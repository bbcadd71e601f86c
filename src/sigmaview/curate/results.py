"""What an audit returns."""

from dataclasses import dataclass

import numpy as np

from sigmaview.curate.descriptions import Described
from sigmaview.curate.examination import Examination
from sigmaview.data.sources.source import as_text
from sigmaview.detect import Calibration
from sigmaview.model.card import as_html
from sigmaview.model.results import Columns
from sigmaview.report import distinct_order

FINDINGS = ("foreign", "blurred", "dark", "blank", "unreadable", "copy", "leak", "wrong label")


@dataclass(frozen=True, repr=False)
class Audit:
    """`scores`, `copies` and `leaks` are tables: each goes straight into a DataFrame. The rest holds rows of `scores`.

    `strangest` and `uncertain` go from the highest down, with one row for each set of `duplicates`.
    A set begins with the copy to keep.
    """

    scores: Columns
    strangest: list[int]
    uncertain: list[int]
    duplicates: list[list[int]]
    summary: list[str]
    findings: dict[str, list[int]]
    clean: list[int]
    copies: Columns
    leaks: Columns
    embeddings: np.ndarray  # of unit length; NaN for an unreadable image

    def __repr__(self) -> str:
        return "\n".join(self.summary)

    def _repr_html_(self) -> str:
        ids = self.scores["id"]
        rows = {
            name: f"{len(rows):,}" + f", such as {', '.join(ids[rows[:3]])}" * bool(rows)
            for name, rows in self.findings.items()
        }
        return as_html("sigmaview audit", self.summary[:1], rows)


def among_themselves(scores: np.ndarray) -> Calibration:
    """A p-value counts the image itself already. Dropping the top score keeps it from being counted twice."""
    return Calibration.of(np.sort(scores[~np.isnan(scores)])[:-1])


def tabulate(images: Described, against: Described | None, found: Examination) -> Audit:
    source, rows = images.source, images.rows

    def spread(values: np.ndarray, missing: object) -> np.ndarray:
        full = np.full(
            (len(source), *values.shape[1:]), missing, np.float32 if values.dtype.kind == "f" else values.dtype
        )
        full[rows] = values
        return full

    score, errors = spread(found.strangeness.scores, np.nan), spread(found.labels.errors, np.nan)
    masks = {name: spread(mask, False) for name, mask in found.findings.items()} | {"unreadable": np.isnan(score)}
    findings = {name: _worst_first(masks[name], errors if name == "wrong label" else score) for name in FINDINGS}
    named = np.full(len(source), "", object)
    for name in FINDINGS:
        named[masks[name]] = [f"{earlier}; {name}" if earlier else name for earlier in named[masks[name]]]
    scores = {
        "id": _texts(source.ids),
        "score": score,
        "p_value": among_themselves(score).p_values(score),
        "foreign": ~(score <= np.float32(found.threshold)) | masks["blank"],
        "uncertainty": spread(found.uncertainty, np.nan),
        "status": _texts(images.status),
        "reason": spread(found.strangeness.reasons, "not checked"),
        "findings": named,
        "path": _texts(map(as_text, images.files)),
        "label": _texts(source.labels or [""] * len(source)),
        "suggested_label": spread(found.labels.suggested, ""),
        "label_error": errors,
        "unclear": spread(found.unclear, False),
    }
    sets = [rows[each.rows].tolist() for each in found.copies]
    copies, leaks = _copies(scores, sets, [each.why for each in found.copies]), _leaks(scores, rows, found)
    strangest, uncertain = (distinct_order(scores[name], sets) for name in ("score", "uncertainty"))
    summary = _summary(scores, findings, copies, against)
    clean, embeddings = np.flatnonzero(named == "").tolist(), spread(images.table["embedding"].numpy(), np.nan)
    return Audit(scores, strangest, uncertain, sets, summary, findings, clean, copies, leaks, embeddings)


def _texts(values: object) -> np.ndarray:
    return np.fromiter(values, object)  # type: ignore[call-overload]


def _worst_first(mask: np.ndarray, values: np.ndarray) -> list[int]:
    return np.flatnonzero(mask)[np.argsort(-values[mask], kind="stable")].tolist()


def _copies(scores: Columns, sets: list[list[int]], reasons: list[str]) -> Columns:
    rows, sizes = [row for each in sets for row in each], [len(each) for each in sets]
    keep = np.isin(rows, [each[0] for each in sets])
    differ = np.array([len(set(scores["label"][each]) - {""}) > 1 for each in sets], bool)
    return {
        "set": np.arange(1, len(sets) + 1).repeat(sizes),
        **{name: scores[name][rows] for name in ("id", "status")},
        "keep": keep,
        "why": np.where(keep, _texts(reasons).repeat(sizes), ""),
        "label": scores["label"][rows],
        "labels_differ": differ.repeat(sizes),
    }


def _leaks(scores: Columns, rows: np.ndarray, found: Examination) -> Columns:
    own, others = rows[list(found.leaks)], found.leaks.values()
    return {
        "id": scores["id"][own],
        "against_id": _texts(source.ids[row] for source, row in others),
        "label": scores["label"][own],
        "against_label": _texts(source.labels[row] if source.labels else "" for source, row in others),
    }


def _summary(scores: Columns, findings: dict[str, list[int]], copies: Columns, against: Described | None) -> list[str]:
    count, flagged = len(scores["id"]), int((scores["findings"] != "").sum())
    counts = ", ".join(f"{len(rows):,} {name}" for name, rows in findings.items() if rows)
    lines = [
        f"{flagged:,} of {count:,} images have a finding: {counts}."
        if flagged
        else f"None of the {count:,} images has a finding."
    ]
    if sets := int(copies["keep"].sum()):
        differ = int((copies["keep"] & copies["labels_differ"]).sum())
        lines.append(
            f"{len(copies['id']):,} images fall into {sets:,} set(s) of copies"
            + f", {differ:,} with different labels" * bool(differ)
            + "."
        )
    if against:
        unread = len(against.source) - len(against.rows)
        lines.append(
            f"They were compared with {len(against.rows):,} other images."
            + f" A further {unread:,} of those could not be read." * bool(unread)
        )
    judged = ~np.isnan(scores["label_error"])
    if not any(scores["label"]):
        lines.append("The images have no labels to check. Subfolders give them, and so does a column called label.")
    elif not judged.any():
        lines.append("No labels were checked: that takes two labels with three different images each.")
    elif unjudged := int((~judged & (scores["label"] != "") & (scores["status"] == "ok")).sum()):
        lines.append(f"{unjudged:,} label(s) were not checked, since the image is blank or the label too rare.")
    if unclear := int(scores["unclear"].sum()):
        lines.append(f"{unclear:,} image(s) do not look like their label, but are too unclear to call it wrong.")
    return lines
