"""The steps that follow the extraction of features in `fit`."""

import math
import uuid
from collections.abc import Mapping

import numpy as np
import torch

from sigmaview.data.sources.source import spread
from sigmaview.detect import Calibration, Detector
from sigmaview.detect.calibration import far_out
from sigmaview.errors import SigmaviewError
from sigmaview.jobs.default_detector import fit_default
from sigmaview.jobs.extraction import Extracted
from sigmaview.jobs.split import FEWEST_HELD_OUT
from sigmaview.model.record import ModelRecord, Preprocessing, Spectrum
from sigmaview.model.scorer import Scorer
from sigmaview.model.self_check import TRIALS, checked
from sigmaview.nn.module_backbone import ModuleBackbone
from sigmaview.runtime.device import detector_device
from sigmaview.train.metrics import effective_rank, singular_values

COLLAPSED_RANK, COLLAPSED_SPREAD = 1.1, 1e-4


def checked_spectrum(extracted: Extracted) -> Spectrum:
    """Measure how the embeddings vary, and refuse a network that has collapsed."""
    embeddings = extracted.features.embedding[:: max(1, len(extracted.rows) // 1000)]
    deviation, values = (
        float(torch.nn.functional.normalize(embeddings).std(dim=0, correction=0).norm()),
        singular_values(embeddings),
    )
    could_collapse = not extracted.extractor.config.frozen and len(extracted.checksums.unique()) > FEWEST_HELD_OUT
    rank = effective_rank(values)
    if extracted.extractor.config.frozen and not math.isfinite(deviation):
        raise SigmaviewError("The backbone gives features that are not finite. Check its weights and its code.")
    if not math.isfinite(deviation) or (could_collapse and (deviation < COLLAPSED_SPREAD or rank < COLLAPSED_RANK)):
        raise SigmaviewError(
            "The model has collapsed: it gives different images the same embedding, so it was not saved. "
            "Lower lr or beta, and start again with --overwrite."
        )
    return Spectrum(rank, float((values.max() ** 2 / values.square().sum()).nan_to_num()))


def train_uncertainty(extracted: Extracted) -> None:
    device, clean = extracted.extractor.device, extracted.of(extracted.split.altered).embedding
    viewed, degraded = (each.only(["statistics"]).to(device) for each in (extracted.viewed, extracted.degraded))
    extracted.extractor.uncertainty.fit(clean.to(device), viewed, degraded)


@torch.no_grad()
def fit_detector(detector: Detector, extracted: Extracted) -> None:
    extractor, reference = extracted.extractor, extracted.of(extracted.split.fitting(detector))
    reference = extractor.with_heads(reference.to(extractor.device), detector.needs_to_fit())
    detector.fit(reference.to(detector_device(extractor.device)))


@torch.no_grad()
def own_scores(detector: Detector, extracted: Extracted, chosen: np.ndarray) -> np.ndarray:
    """Let the detector learn the usual evidence of the `chosen` calibration images. Return their scores."""
    extractor, device = extracted.extractor, detector_device(extracted.extractor.device)
    rows, evidence = [], []
    for batch, features in extracted.calibration_batches():
        if (kept := chosen[batch]).any():
            features = extractor.with_heads(features[kept].to(extractor.device), detector.needs())
            rows.append(batch[kept])
            evidence.append(detector.evidence(features.to(device)))
    order = np.concatenate(rows).argsort()
    return detector.settle(torch.cat(evidence))[0].cpu().numpy()[order]


def fit_and_calibrate(
    detectors: Mapping[str, Detector], extracted: Extracted, side: float
) -> tuple[dict[str, Detector], dict[str, Calibration]]:
    """The default goes first, since it finds the intruders. One with no images to calibrate on is dropped."""
    split, rows = extracted.split, extracted.rows
    default, calibration = (
        fit_default(extracted, side)
        if extracted.extractor.config.frozen
        else _fit_combined(detectors["default"], extracted)
    )
    fitted, calibrations = {"default": default}, {"default": calibration}
    for name, detector in detectors.items():
        chosen = split.calibrating(detector)
        if (
            name not in fitted
            and chosen[rows].any()
            and split.fitting(detector)[rows].sum() > (not detector.leaves_own_out)
        ):
            fit_detector(detector, extracted)
            scores, scored = own_scores(detector, extracted, chosen), rows[chosen[rows]]
            fitted[name], calibrations[name] = detector, Calibration.of(scores, split.items[scored])
    return fitted, calibrations


def _fit_combined(detector: Detector, extracted: Extracted) -> tuple[Detector, Calibration]:
    split, rows = extracted.split, extracted.rows
    fit_detector(detector, extracted)
    set_aside = rows[split.references[rows]][detector.get_buffer("set_aside").cpu().numpy()]
    scores, held = own_scores(detector, extracted, split.calibration), rows[split.calibration[rows]]
    odd = far_out(scores) & (len(scores) - far_out(scores).sum() >= FEWEST_HELD_OUT)
    extracted.leave_out(np.concatenate([set_aside, held[odd]]))
    calibration, frames = (
        Calibration.of(scores[~odd], split.items[held[~odd]]),
        extracted.frames(spread(held[~odd], TRIALS)),
    )
    return detector, checked(calibration, detector, extracted.extractor, frames)


def assemble(
    extracted: Extracted,
    detectors: dict[str, Detector],
    calibrations: dict[str, Calibration],
    spectrum: Spectrum,
    data_fingerprint: str,
) -> Scorer:
    extractor, pool, split = extracted.extractor, extracted.pool, extracted.split
    is_reference = split.references[extracted.rows]
    rows, tints = extracted.rows[is_reference], extracted.tints[is_reference]
    extractor.remember(extracted.checksums[is_reference], torch.from_numpy(split.items[rows]))
    if isinstance(extractor.network.backbone, ModuleBackbone):
        extractor.network.backbone.remember_outputs()
    record = ModelRecord(
        config=extractor.config,
        preprocessing=Preprocessing(pool.rule.white_level),
        features=extractor.definition,
        detectors={name: detector.definition() for name, detector in detectors.items()},
        spectrum=spectrum,
        tint=(float(tints.mean()), float(tints.std(correction=0))),
        intruders=list(pool.source.subset(np.flatnonzero(extracted.intruders)).ids),
        data_fingerprint=data_fingerprint,
        model_id=uuid.uuid4().hex,
        training_images=int(split.training.sum()),
        reference_ids=[pool.source.ids[row] for row in rows.tolist()],
    )
    return Scorer(record, extractor, detectors, calibrations)
