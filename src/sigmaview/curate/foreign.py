"""How far each image stands from the others: in its object, its texture, or its most extreme patches."""

from dataclasses import dataclass

import numpy as np
import torch

from sigmaview.curate.memo import Table
from sigmaview.curate.quality import spread_of
from sigmaview.detect import Features
from sigmaview.detect.detector import REASONS
from sigmaview.detect.intruders import find_intruders
from sigmaview.detect.neighbours import LocalDensity

FOREIGN_ABOVE, ODD_AS_A_WHOLE = 3.5, 2.5  # spreads above the median
LEAST_SPREAD = 0.03  # of log distances: among pictures that are all alike, a few per cent is rounding
PIECE = 4096
# Each description, how much its main directions are stretched, and its name among the reasons.
EVIDENCE = ("embedding", 0.3, "embedding"), ("statistics", 0, "statistics"), ("extremes", 0, "patches")


@dataclass(frozen=True)
class Strangeness:
    scores: np.ndarray  # in spreads above the median
    reasons: np.ndarray


def strangeness(table: Table, items: np.ndarray, bank: np.ndarray) -> Strangeness:
    """Compare every row with the rows of `bank`, except those of its own item."""
    owners, columns = torch.from_numpy(items), []
    sound = bank[~find_intruders(table["embedding"][bank].float()).numpy()] if len(bank) > 2 else bank
    for name, emphasis, _ in EVIDENCE:
        detector = LocalDensity(emphasis=emphasis, looks_past=(0, 0.02), floor=1e-4)
        detector.fit(Features(table[name][sound].float(), owners[sound]))
        pieces = zip(table[name].split(PIECE), owners.split(PIECE), strict=True)
        logs = torch.cat([detector.evidence(Features(values.float(), own)) for values, own in pieces]).log().numpy()
        columns.append(_standardised((logs - np.median(logs[bank], axis=0)).max(axis=1), bank, LEAST_SPREAD))
    # An image that is odd as a whole has odd patches too, and they are not the cause.
    whole = np.max(columns[:2], axis=0) > ODD_AS_A_WHOLE
    loudest = np.where(whole, np.argmax(columns[:2], axis=0), np.argmax(columns, axis=0))
    reasons = np.array([REASONS[reason] for *_, reason in EVIDENCE], object)[loudest]
    return Strangeness(_standardised(np.logaddexp.reduce(columns), bank, 0.5), reasons)


def _standardised(values: np.ndarray, usual: np.ndarray, least_spread: float) -> np.ndarray:
    return (values - np.median(values[usual])) / max(spread_of(values[usual]), least_spread)
