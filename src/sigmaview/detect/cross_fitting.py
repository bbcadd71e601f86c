"""Fit the model of one kind of normal, and score its own images as if they were new."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sigmaview.detect.calibration import DEFAULT_RATE, far_out
from sigmaview.detect.detector import Detector, Features
from sigmaview.detect.gaussian import PatchGaussian
from sigmaview.detect.kind import Kind
from sigmaview.detect.mahalanobis import Mahalanobis
from sigmaview.detect.neighbours import LocalDensity
from sigmaview.detect.subject import object_share

FOLDS, RUNS = 5, 25
FEWEST_FOR_NEIGHBOURS = 8
LEAST_WEIGHT, LEAST_UNIT = 0.1, 0.1
# The spread of a part's log score is pulled towards this prior, which counts as so many items.
PRIOR_SCALE, PRIOR_ITEMS = 0.2, 10
PIECE = 8


@dataclass(frozen=True)
class Examples:
    """The images of one kind. A view or a planted fault has the identity of the item that it was made from."""

    normal: Features  # the images in the order of their files, then an everyday view of each
    others: Features  # further references, which only join the neighbours' bank
    planted: Features
    faults: Tensor  # a number for each kind of planted fault that should weigh the evidence, or -1


@dataclass(frozen=True)
class FittedKind:
    detector: Kind
    normal_scores: np.ndarray  # [2, images]: as they are, and in their views
    peaks: np.ndarray  # the hottest patch of each of those; empty without patches
    normal: Features  # their embeddings, identities and any marks
    planted_scores: np.ndarray
    intruders: np.ndarray  # a mask of the images that were left out


@torch.no_grad()
def fit_kind(examples: Examples, inspection: bool) -> FittedKind:
    """For `inspection`, judge the object and its patches, and otherwise the object and its texture.

    Where the examples have a layout, that is judged too.
    """
    first = _cross_fitted(examples, np.ones(len(examples.normal) // 2, bool), inspection)
    odd = far_out(first.normal_scores[0])
    return _cross_fitted(examples, ~odd, inspection) if odd.any() else first


def _cross_fitted(examples: Examples, kept: np.ndarray, inspection: bool) -> FittedKind:
    normal, planted, device = examples.normal, examples.planted, examples.normal.embedding.device
    used = np.tile(kept, 2)
    fold_of = _folds_of_items(normal.need("identity").cpu().numpy()[used])
    items, folds = len(fold_of), min(FOLDS, len(fold_of))
    normal_folds, other_folds, planted_folds = (
        np.array([fold_of.get(item, -1) for item in each.need("identity").tolist()], int)
        for each in (normal, examples.others, planted)
    )
    judged = ["object", "patches" if inspection else "texture"]
    judged = judged[1:] if inspection and items < FEWEST_FOR_NEIGHBOURS else judged
    judged += ["layout"] * (normal.layout is not None)

    def fitted_without(fold: int | None) -> Kind:
        rows = used & (normal_folds != fold)
        bank = Features.join([each.only(["texture", "identity"]) for each in (normal, examples.others)])
        bank = bank[np.concatenate([rows, other_folds != fold])]
        parts: dict[str, Detector] = {
            name: _neighbours(name, inspection).fit(bank) for name in ("object", "texture") if name in judged
        }
        if normal.patches is not None:
            parts["patches"] = PatchGaussian().fit(normal, torch.from_numpy(np.flatnonzero(rows)).to(device))
        if normal.layout is not None:
            parts["layout"] = Mahalanobis("layout").fit(normal.only(["layout"])[rows])
        return Kind(parts, judged, items)

    seen, order = [], []
    on_faults = torch.zeros(len(planted), len(judged), device=device)
    for fold in range(folds):
        judge = fitted_without(fold if folds > 1 else None)
        order += (pieces := _pieces(used & (normal_folds == fold), device))
        seen += [judge.measure(normal[rows]) for rows in pieces]
        for rows in _pieces(planted_folds == fold, device):
            on_faults[rows] = judge.measure(planted[rows]).evidence
    evidence = torch.cat([each.evidence for each in seen])[torch.cat(order).argsort()]
    peaks = torch.cat(
        [each.evidence[:0, 0] if each.patch_logs is None else each.patch_logs.amax((1, 2)) for each in seen]
    )

    kind, images = fitted_without(None), normal.only(["texture", "identity"])[used]
    originals, tried = images[: len(images) // 2], torch.from_numpy(planted_folds >= 0).to(device)
    kind.centroid = normalize(normalize(originals.embedding).mean(dim=0), dim=0)
    caught = _by_what_they_catch(evidence, on_faults[tried], examples.faults[tried])
    kind.weights = evidence.new_tensor(_weights(dict(zip(judged, caught.tolist(), strict=True)), originals))
    _standardise(kind, evidence, items)
    # Marks come from the final means, as a new image's will: those of one fold would share its means' error.
    marks = [gaussian.measure(normal[rows])[1] for gaussian in kind.gaussians for rows in _pieces(used, device)]
    kind.usual_patch = peaks.median() if len(peaks) else evidence.new_zeros(())
    scores, planted_scores = (kind.joined(each)[0].cpu().numpy() for each in (evidence, on_faults))
    return FittedKind(
        kind,
        scores.reshape(2, -1),
        (peaks - kind.usual_patch).cpu().numpy(),
        replace(images.only(["identity"]), marks=torch.cat(marks) if marks else None),
        np.where(planted_folds >= 0, planted_scores, np.nan),
        ~kept,
    )


def _folds_of_items(items: np.ndarray) -> dict[int, int]:
    """Neighbouring files often show one item or batch, so runs of them stay together.

    Each fold gets several runs, or it would hold a whole class of a sorted folder.
    """
    in_order = list(dict.fromkeys(items.tolist()))
    runs = min(RUNS, len(in_order))
    return {item: at * runs // len(in_order) % FOLDS for at, item in enumerate(in_order)}


def _weights(caught: dict[str, float], images: Features) -> list[float]:
    if "patches" in caught:
        # Planted faults include no other object, so the object's evidence also gets what the patches fail to earn.
        weights = {"patches": caught["patches"], "object": max(caught.get("object", 0), 1 - caught["patches"])}
    else:
        weights = {"object": (share := object_share(images)), "texture": 1 - share}
    most = max(weights[name] for name in caught if name in weights)
    # The user has asked for the layout, so it counts in full.
    return [max(weights.get(name, most) / most, LEAST_WEIGHT) if most > 0 else 1 for name in caught]


def _pieces(mask: np.ndarray, device: torch.device) -> list[Tensor]:
    return list(torch.from_numpy(np.flatnonzero(mask)).to(device).split(PIECE)) if mask.any() else []


def _neighbours(name: str, inspection: bool) -> Detector:
    if name == "object":
        return LocalDensity(power=1.0) if inspection else LocalDensity(emphasis=0.15)
    return LocalDensity("texture")


def _by_what_they_catch(normal: Tensor, planted: Tensor, faults: Tensor) -> Tensor:
    """Weigh each part by its AUROC on the kind of planted fault that it sees best."""
    wins = (planted[:, None] > normal).float().mean(dim=1)
    aurocs = [wins[faults == fault].mean(dim=0) for fault in faults.unique().tolist() if fault >= 0]
    return (2 * torch.stack(aurocs).amax(dim=0) - 1) if aurocs else torch.ones_like(normal[0])


def _standardise(kind: Kind, evidence: Tensor, items: int) -> None:
    kind.centres = evidence.median(dim=0).values
    spread = evidence.quantile(0.9, dim=0) - kind.centres
    kind.scales = (items * spread + PRIOR_ITEMS * PRIOR_SCALE) / (items + PRIOR_ITEMS)
    kind.usual, kind.unit = evidence.new_zeros(()), evidence.new_ones(())
    scores, images = kind.joined(evidence)[0], len(evidence) // 2
    # The conformal quantile. Too few images to have one leave it above their largest score.
    level = (1 - DEFAULT_RATE) * (images + 1) / images
    kind.usual = scores.median()
    kind.unit = ((scores.quantile(min(level, 1)) - kind.usual) * max(level, 1)).clamp(min=LEAST_UNIT)
