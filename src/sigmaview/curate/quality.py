"""Blank, dark and blurred images. Each rule compares an image with its own set, so a dim or soft set is no finding."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from sigmaview.views.colour import luminance
from sigmaview.views.geometry import resize

# In grey levels. Open sea and clear sky are nearly flat too, but they have a colour.
FLAT, NEARLY_FLAT, COLOURLESS, DARK = 0.25, 3, 6, 50
# As shares of the set's median.
BLANK_SHARE, DARK_SHARE, BLURRED_SHARE = 0.15, 0.35, 0.28
BLURRED_SPREADS, FEWEST_IN_A_CLASS = 2.5, 20
ROUNDING = 0.05


def measure(images: Tensor, sizes: Tensor) -> dict[str, Tensor]:
    """Take float [n, 3, s, s] images from 0 to 255, and their own heights and widths."""
    light, small = luminance(images)[:, 0], resize(images, 32, 32)
    sides, sharpness = sizes.amin(dim=1).clamp(16, max(16, images.shape[-1])), torch.empty(len(images))
    for side in sides.unique().tolist():  # an image that was enlarged for the network is judged at its own size
        sharpness[sides == side] = _sharpness(interpolate(light[sides == side, None], side, mode="bicubic"))
    brightest = images.amax(dim=1)[:, ::2, ::2].flatten(1)
    return {
        "deviation": light.std(dim=(1, 2)),
        "colour": (small.amax(dim=1) - small.amin(dim=1)).mean(dim=(1, 2)),
        "highlights": brightest.topk(max(1, brightest.shape[1] // 100)).values[:, -1],
        "sharpness": sharpness,
    }


def _sharpness(pictures: Tensor) -> Tensor:
    """The log ratio of the finest detail to that at a quarter of the size."""
    bands = _laplacian(_laplacian(pictures)), _laplacian(resize(pictures, *[pictures.shape[-1] // 4] * 2))
    # The fourth power lets a sharp subject outweigh a soft ground.
    fine, coarse = (band.square().square().mean(dim=(1, 2, 3)) ** 0.25 + ROUNDING for band in bands)
    return (fine / coarse).log()


def _laplacian(p: Tensor) -> Tensor:
    return p[..., 1:-1, 1:-1] - (p[..., :-2, 1:-1] + p[..., 2:, 1:-1] + p[..., 1:-1, :-2] + p[..., 1:-1, 2:]) / 4


def spread_of(values: np.ndarray) -> float:
    """About a standard deviation, which a seventh of outliers on either side leave as it is."""
    return float(np.subtract(*np.quantile(values, [0.85, 0.15])) / 2)


def spoilt(measures: dict[str, Tensor], labels: np.ndarray) -> np.ndarray:
    """Return "blank", "dark", "blurred" or "" for each image."""
    deviation, colour, highlights, sharpness = (
        measures[name].numpy() for name in ("deviation", "colour", "highlights", "sharpness")
    )
    nearly_flat = deviation < min(NEARLY_FLAT, BLANK_SHARE * np.median(deviation))
    dark = highlights < min(DARK, DARK_SHARE * np.median(highlights))
    blank = (deviation < FLAT) | (nearly_flat & (colour < COLOURLESS) & ~dark)
    margin = max(-math.log(BLURRED_SHARE), BLURRED_SPREADS * spread_of(sharpness))
    median, (_, classes, sizes) = np.median(sharpness), np.unique(labels, return_inverse=True, return_counts=True)
    usual = np.full(len(sharpness), median)
    for number in np.flatnonzero(sizes >= FEWEST_IN_A_CLASS):  # a class may be soft by nature, up to a point
        usual[classes == number] = np.clip(np.median(sharpness[classes == number]), median - margin / 2, median)
    blurred = sharpness < usual - margin
    return np.select([blank, dark, blurred], ["blank", "dark", "blurred"], "").astype(object)
