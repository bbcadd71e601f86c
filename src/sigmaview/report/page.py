"""Findings as one HTML file that needs nothing else."""

import base64
import gzip
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from sigmaview.model.results import Columns
from sigmaview.report.charts import histogram
from sigmaview.report.findings import Exhibit, Findings, Neighbour, Review
from sigmaview.report.pictures import Album, Picture, heat_overlay

SCRIPTS = ("rows.js", "choices.js", "cards.js", "map.js", "table.js", "review.js")  # each may use those before it
PLAIN_UP_TO = 1e6  # characters of rows; more are compressed


def _source(name: str) -> str:
    return (files("sigmaview.report") / "templates" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """How the Content-Security-Policy names the one script and the one style sheet that it allows."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _packed(values: np.ndarray) -> str:
    # A third the size of JSON numbers, and it can hold NaN.
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def _row_data(findings: Findings, flagged: np.ndarray, album: Album) -> dict[str, Any] | str:
    """All that grows with the number of images."""
    scores = findings.scores
    x, y = findings.places.T
    columns = {name: scores[name] for name in ("score", "p_value", "uncertainty")} | {"x": x, "y": y}
    rows = {
        "ids": scores["id"].tolist(),
        "labels": None if findings.labels is None else list(findings.labels),
        "columns": {name: _packed(values) for name, values in columns.items()},
        "reasons": {row: scores["reason"][row] for row in np.flatnonzero(flagged).tolist()},
        "causes": {row: status for row, status in enumerate(scores["status"]) if status != "ok"},
    }
    if review := findings.review:
        named = np.flatnonzero((scores["findings"] != "") & (scores["status"] == "ok")).tolist()
        reasons = {
            row: scores["findings"][row].replace("foreign", f"foreign ({scores['reason'][row]})") for row in named
        }
        rows |= {"reasons": reasons, "review": _review_data(review, scores, album)}
    text = json.dumps(rows, separators=(",", ":"))
    return rows if len(text) <= PLAIN_UP_TO else base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _review_data(review: Review, scores: Columns, album: Album) -> dict[str, Any]:
    doubted = [*review.findings["wrong label"], *(row for rows in review.doubts.values() for row in rows)]
    return {
        "findings": review.findings | review.doubts,
        "doubts": {row: [scores["suggested_label"][row], float(scores["label_error"][row])] for row in doubted},
        "sets": review.sets,
        "leaks": {row: _neighbour_data(other, album) for row, other in review.leaks.items()},
        "manifest": review.manifest,
    }


def _neighbour_data(neighbour: Neighbour, album: Album) -> dict[str, Any]:
    return {
        "id": neighbour.id,
        "label": neighbour.label,
        "picture": neighbour.picture and album.add(neighbour.picture.uri),
    }


def _exhibit_data(exhibit: Exhibit, picture: Picture, album: Album) -> dict[str, Any]:
    heat = exhibit.heat
    return {
        "heat": heat and album.add(heat_overlay(heat.grid, picture.size)),
        "remark": heat and heat.remark,
        "neighbours": [_neighbour_data(each, album) for each in exhibit.neighbours],
    }


def _script_data(findings: Findings, flagged: np.ndarray) -> dict[str, Any]:
    album, pictures = Album(), findings.pictures
    return {
        "rows": _row_data(findings, flagged, album),
        "pictureOf": {int(row): album.add(picture.uri) for row, picture in pictures.items()},
        "exhibits": {int(row): _exhibit_data(each, pictures[row], album) for row, each in findings.exhibits.items()},
        "pictures": album.uris,
        "strangest": [int(row) for row in findings.strangest],
        "uncertain": [int(row) for row in findings.uncertain],
        "calibrationImages": findings.calibration.images,
    }


def write_report(findings: Findings, path: Path) -> None:
    readable = findings.scores["status"] == "ok"
    flagged = findings.scores["foreign"] & readable
    normal = np.empty(0) if findings.review else findings.calibration.scores
    render(
        "audit.html" if findings.review else "page.html",
        path,
        findings=findings,
        counts={"all": len(readable), "readable": int(readable.sum()), "flagged": int(flagged.sum())},
        chart=histogram(findings.scores["score"], flagged, normal, findings.threshold),
        data=_script_data(findings, flagged),
        script="\n".join(map(_source, SCRIPTS)),
    )


def render(template: str, path: Path, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(digest=_digest, grouped="{:,}".format, percent="{:.2%}".format)
    page = environment.get_template(template).render(style=_source("style.css"), **values)
    # A title taken from a path may hold bytes that are not UTF-8.
    path.write_bytes(page.encode(errors="backslashreplace"))
