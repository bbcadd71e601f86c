"""Everything on one report, ready to be written."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sigmaview.detect import Calibration
from sigmaview.model.results import Columns
from sigmaview.report.heat import Heat
from sigmaview.report.pictures import Picture


@dataclass(frozen=True)
class Neighbour:
    """A reference image that lies close to an exhibit."""

    id: str
    picture: Picture | None  # None where the image is not at hand
    label: str = ""


@dataclass(frozen=True)
class Exhibit:
    """What a row in a gallery has besides its picture."""

    heat: Heat | None
    neighbours: list[Neighbour]


@dataclass(frozen=True)
class Review:
    """What an audit adds to a report, for a person to act on."""

    findings: dict[str, list[int]]  # rows by the finding's name, in display order
    doubts: dict[str, list[int]]  # the rows whose labels are "doubtful" and "unclear", which is no finding
    sets: list[tuple[list[int], str]]  # the rows of copies, and why the first is the one to keep
    leaks: dict[int, Neighbour]  # each row's copy in the other set
    manifest: dict[str, Sequence[str]]  # a cell for every row


@dataclass(frozen=True)
class Findings:
    """A row is a position in `scores`."""

    title: str
    summary: list[str]  # plain sentences
    scores: Columns  # id, score, p_value, foreign, uncertainty, status, reason; NaN where status is not "ok"
    threshold: float
    false_alarms: float
    calibration: Calibration
    places: np.ndarray  # on the map, float32 [n, 2]; NaN where the image was unreadable
    pictures: dict[int, Picture]
    exhibits: dict[int, Exhibit]  # all in `pictures`
    strangest: list[int]  # rows in display order, flagged or not
    uncertain: list[int]  # likewise
    labels: Sequence[str] | None = None
    location: str | None = None
    review: Review | None = None  # in an audit, the images were judged among themselves, so none is known to be normal
