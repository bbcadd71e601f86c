"""Plant faults in good images that a detector has not seen, and say in plain words which it catches."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch

from sigmaview.detect import Calibration, Detector, Features
from sigmaview.detect.calibration import DEFAULT_RATE
from sigmaview.model.extractor import FeatureExtractor
from sigmaview.runtime.device import autocast, detector_device
from sigmaview.views.faults import FAULTS, SPOTS, with_fault

TRIALS = 8  # of each fault
RELIABLY, BLIND = 0.75, 0.2


@torch.no_grad()
def planted_features(
    extractor: FeatureExtractor, pixels: np.ndarray, wanted: Collection[str]
) -> tuple[Features, np.ndarray, np.ndarray]:
    """Plant each fault in each of a few images. Return the features, and the number of each one's image and fault."""
    random, region = np.random.default_rng(0), extractor.region.cpu().numpy() if extractor.region.numel() else None
    faults, images = np.indices((len(FAULTS), len(pixels))).reshape(2, -1)
    parts = []
    for start in range(0, len(faults), extractor.batch_size):
        pairs = list(zip(images, faults, strict=True))[start : start + extractor.batch_size]
        batch = np.array([with_fault(pixels[image], FAULTS[fault], random, region) for image, fault in pairs])
        parts.append(extractor.from_pixels(torch.from_numpy(batch), wanted).to(detector_device(extractor.device)))
    return Features.join(parts), images, faults


@torch.no_grad()
def checked(
    calibration: Calibration, detector: Detector, extractor: FeatureExtractor, pixels: np.ndarray
) -> Calibration:
    """Add the result of a self-check on the frames of a few of the calibration images."""
    features, _, faults = planted_features(extractor, pixels, detector.needs())
    with autocast(features.embedding.device, False):
        scores = detector.score(features).cpu().numpy()
    return replace(calibration, caught=shares_caught(scores, faults, calibration.threshold(DEFAULT_RATE)))


def shares_caught(scores: np.ndarray, faults: np.ndarray, threshold: float) -> dict[str, float]:
    tried = ~np.isnan(scores)
    return {name: float((scores[tried & (faults == at)] > threshold).mean()) for at, name in enumerate(FAULTS)}


def mean_catch(caught: Mapping[str, float]) -> float:
    """Any model catches a blank frame, so that does not count. With no self-check, nothing is known to be caught."""
    return float(np.mean([share for name, share in caught.items() if name != "blank frame"] or 0))


def describe(caught: Mapping[str, float], inspection: bool) -> list[str]:
    if not caught:
        return []
    missed_spots = [size for name, size in SPOTS.items() if caught[name] < RELIABLY]
    sizes = [size for size in SPOTS.values() if size > max(missed_spots, default=0)]
    seen = [f"faint spots from {sizes[0]:.0%} of the image's side"] if sizes else []
    missed = [] if sizes else [f"faint spots of {max(missed_spots):.0%} of the image's side"]
    for name in (name for name in caught if name not in SPOTS):
        (seen if caught[name] >= RELIABLY else missed).append(f"a {name}")
    line = f"Of the faults planted in held-out images, it catches {', '.join(seen) or 'none reliably'}."
    lines = [line + f" It often misses {', '.join(missed)}." * bool(seen and missed)]
    if mean_catch(caught) < BLIND:
        lines.append(
            "Warning: it caught almost none, since the images that set the threshold look as odd as the faults do. "
            "Take out any that are not good, hide the background with --region, raise --detail, or add more."
            if inspection
            else "It judges each image as a whole, so it finds other things and other surfaces, and not small defects. "
            "For those, give the default recipe shots from a fixed camera, or --detail."
        )
    return lines
