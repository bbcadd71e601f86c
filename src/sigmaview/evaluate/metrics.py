"""How well scores tell two groups apart. The second group should score higher."""

import math

import numpy as np


def auroc(normal: np.ndarray, foreign: np.ndarray) -> float | None:
    """The chance that a foreign score exceeds a normal one; ties count half. None if a group is empty."""
    if not len(normal) or not len(foreign):
        return None
    ranked = np.sort(normal)
    below = ranked.searchsorted(foreign, "left") + ranked.searchsorted(foreign, "right")
    return float(below.mean() / (2 * len(normal)))


def fpr95(normal: np.ndarray, foreign: np.ndarray) -> float:
    """The share of foreign images accepted when 95% of normal ones are."""
    return float((foreign <= np.sort(normal)[math.ceil(len(normal) * 95 / 100) - 1]).mean())
