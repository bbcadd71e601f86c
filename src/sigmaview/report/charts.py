"""The geometry of the score histogram."""

import math
from dataclasses import dataclass

import numpy as np

LONG_TAIL = 20  # past this ratio of greatest to median score, a linear axis squeezes most images into a bar or two


@dataclass(frozen=True)
class Bars:
    counts: list[int]
    heights: list[float]


@dataclass(frozen=True)
class Histogram:
    """Every position and size is a fraction of the chart."""

    scored: Bars
    flagged: Bars  # a part of `scored`, on the same scale
    calibration: Bars
    ticks: list[tuple[float, str]]
    threshold: float | None
    logarithmic: bool


def _round_values(low: float, high: float) -> np.ndarray:
    """Up to six evenly spaced round numbers between the bounds."""
    decade = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (decade * factor) < 6)
    return np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step


def _bars(counts: np.ndarray, tallest: int) -> Bars:
    # The few foreign images matter most, so a bar that holds any stays visible.
    heights = np.where(counts > 0, np.maximum(counts / max(tallest, 1), 0.025), 0)
    return Bars(counts.tolist(), heights.tolist())


def histogram(scores: np.ndarray, flagged: np.ndarray, calibration: np.ndarray, threshold: float) -> Histogram | None:
    """Bin the finite scores and the calibration scores on one axis. Return None where nothing was scored."""
    groups = [group[np.isfinite(group)].astype(float) for group in (scores, scores[flagged], calibration)]
    if not len(groups[0]):
        return None
    marks = np.array([threshold] if math.isfinite(threshold) else [])
    values = np.concatenate([*groups, marks])
    logarithmic = bool(values.min() > 0 and values.max() > LONG_TAIL * np.median(values))
    if logarithmic:
        *groups, marks, values = map(np.log10, (*groups, marks, values))

    margin = max(np.ptp(values) * 0.04, np.abs(values).max() * 1e-4) if np.ptp(values) else abs(values[0]) / 2 or 1
    low, high = values.min() - margin, values.max() + margin
    bins = int(np.clip(2 * math.sqrt(len(values)), 20, 80))
    scored, foreign, normal = (np.histogram(group, bins, (low, high))[0] for group in groups)

    ticks = _round_values(low, high)
    if logarithmic:
        ticks = np.unique(np.ceil(ticks))
        ticks = ticks[ticks <= high]
    return Histogram(
        scored=_bars(scored, int(scored.max())),
        flagged=_bars(foreign, int(scored.max())),
        calibration=_bars(normal, int(normal.max())),
        ticks=[((tick - low) / (high - low), f"{10**tick if logarithmic else tick:g}") for tick in ticks],
        threshold=(marks[0] - low) / (high - low) if len(marks) else None,
        logarithmic=logarithmic,
    )


@dataclass(frozen=True)
class Curve:
    """Two shares that rise together, shown up to `x_limit`."""

    title: str
    x_label: str
    y_label: str
    x: np.ndarray
    y: np.ndarray
    x_limit: float = 1

    @property
    def points(self) -> str:
        """Fit the curve to a box of 100, with at most one point for each half unit along it."""
        x, y = (100 * values[self.x <= self.x_limit] for values in (self.x / self.x_limit, self.y))
        kept = np.unique(np.floor(2 * (x + y)), return_index=True)[1]
        return " ".join(f"{x[at]:.1f},{100 - y[at]:.1f}" for at in [*kept, -1])
