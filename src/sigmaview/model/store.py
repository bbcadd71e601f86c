"""The files of a model folder. Each tensor file holds a digest of `model.json`, which ties the three together."""

import copy
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from sigmaview.config import MODULE, Config, with_settings
from sigmaview.data.sources.source import digest
from sigmaview.detect import Calibration
from sigmaview.detect.catalogue import from_definition
from sigmaview.errors import SigmaviewError, cause_of, explained_shortages
from sigmaview.model import card, migrations
from sigmaview.model.extractor import FeatureExtractor
from sigmaview.model.record import ModelRecord
from sigmaview.model.scorer import Change, Scorer
from sigmaview.nn import Network
from sigmaview.nn.backbones import options_of
from sigmaview.nn.module_backbone import ModuleBackbone
from sigmaview.nn.sizes import size_that_sees_all
from sigmaview.runtime import tensor_files
from sigmaview.runtime.console import note
from sigmaview.runtime.device import autocast, detector_device
from sigmaview.runtime.files import replacing, replacing_together
from sigmaview.runtime.tensor_files import MALFORMED, check_plain_file, damaged, damaged_on_failure
from sigmaview.views.faults import FAULTS

RECORD, WEIGHTS, CALIBRATION = "model.json", "model.safetensors", "calibration.safetensors"
CARD, METRICS, TENSORBOARD, EARLIER = "README.md", "metrics.jsonl", "tensorboard", "earlier"
MAX_RECORD_BYTES = 64 * 2**20


def is_model(folder: Path) -> bool:
    return (folder / RECORD).is_file() and (folder / WEIGHTS).is_file()


def write_model(folder: Path, scorer: Scorer, log: str) -> None:
    text = tensor_files.record_text(scorer.record)
    tie = _tie(json.loads(text))
    (folder / RECORD).write_text(text, encoding="utf-8")
    (folder / METRICS).write_text(log, encoding="utf-8")
    (folder / WEIGHTS).write_bytes(tensor_files.packed(scorer.as_module().state_dict(), tie))
    _write_calibration(folder, scorer, tie)


def replace_calibration(folder: Path, old: Scorer, new: Scorer) -> None:
    """Keep the file that is replaced, for `undo`."""
    tie = _tie(_fields_if_current(folder, old))
    earlier = _earlier(folder, old.changes)
    try:
        with replacing(earlier) as scratch:
            shutil.copy(folder / CALIBRATION, scratch)
        _write_calibration(folder, new, tie)
    except OSError:
        _remove(earlier)
        raise


def undo(folder: Path, scorer: Scorer) -> Scorer:
    fields = _fields_if_current(folder, scorer)
    if not scorer.changes:
        raise SigmaviewError(f"The model in {folder} has had no update or calibration to take back.")
    path = _earlier(folder, scorer.changes[:-1])
    if not path.exists():
        raise SigmaviewError(f"The last change cannot be taken back without {path}. `save` does not copy it.")
    detectors = scorer.detectors | {"default": copy.deepcopy(scorer.detectors["default"])}
    restored = _with_calibration(replace(scorer, detectors=detectors), _read_tied(path, fields), path)
    restored.detectors["default"].to(detector_device(scorer.extractor.device))
    _write_calibration(folder, restored, _tie(fields))
    _remove(path)
    return restored


def _remove(earlier: Path) -> None:
    with suppress(OSError):  # the folder stays while it holds others
        earlier.unlink(missing_ok=True)
        earlier.parent.rmdir()


def _earlier(folder: Path, changes: tuple[Change, ...]) -> Path:
    return folder / EARLIER / f"{len(changes)}-{digest([json.dumps(changes)])[:8]}.safetensors"


def _fields_if_current(folder: Path, scorer: Scorer) -> dict[str, Any]:
    fields = _read_fields(folder)
    is_same = fields.get("model_id") == scorer.record.model_id
    if not (is_same and _changes(_read_tied(folder / CALIBRATION, fields)) == scorer.changes):
        raise SigmaviewError(f"{folder} holds another model now. Load it again.")
    return fields


def _feedback(scorer: Scorer) -> dict[str, Tensor]:
    """What `update` changes lies in the buffers that the weights' file leaves out."""
    default = scorer.detectors["default"]
    weights = default.state_dict()
    return {name: values for name, values in default.named_buffers(remove_duplicate=False) if name not in weights}


def _changes(tensors: Mapping[str, Tensor]) -> tuple[Change, ...]:
    text = tensors["changes"].numpy().tobytes() if "changes" in tensors else b"[]"
    return TypeAdapter(tuple[Change, ...]).validate_json(text)


def _with_calibration(scorer: Scorer, tensors: Mapping[str, Tensor], path: Path) -> Scorer:
    with damaged_on_failure(path):
        for name in _feedback(scorer):
            _set_buffer(scorer.detectors["default"], name, tensors[f"feedback.{name}"])
        calibrations = {name: _calibration(tensors, name) for name in scorer.detectors}
        return replace(scorer, calibrations=calibrations, changes=_changes(tensors))


def _write_calibration(folder: Path, scorer: Scorer, tie: str) -> None:
    tensors = {f"feedback.{name}": values for name, values in _feedback(scorer).items()}
    tensors["changes"] = torch.tensor(list(json.dumps(scorer.changes).encode()), dtype=torch.uint8)
    for name, each in scorer.calibrations.items():
        values: dict[str, Any] = {"scores": each.scores, "items": each.items, "images": each.images}
        values |= {"peaks": each.peaks} | {f"caught.{fault}": share for fault, share in each.caught.items()}
        tensors |= {f"{name}.{key}": torch.tensor(value) for key, value in values.items()}
    with replacing_together(folder / CALIBRATION, folder / CARD) as (calibration, readme):
        calibration.write_bytes(tensor_files.packed(tensors, tie))
        readme.write_text(card.card_text(scorer), encoding="utf-8")


def read_record(folder: Path) -> ModelRecord:
    return _record_of(_read_fields(folder), folder)


def read_log(folder: Path) -> str:
    if not (folder / METRICS).exists():
        return ""
    check_plain_file(folder / METRICS)
    return (folder / METRICS).read_text("utf-8", "replace")


def read_model(folder: Path, device: torch.device, precision: str | None, module: nn.Module | None) -> Scorer:
    fields = _read_fields(folder)
    record = _record_of(fields, folder)
    weights, thresholds = (_read_tied(folder / name, fields) for name in (WEIGHTS, CALIBRATION))
    if fields["format_version"] == 1:
        weights = migrations.tensors_from_version_1(weights)
    config = with_settings(record.config, {"precision": precision or record.config.precision})
    _check_module(folder, config, module, weights)

    def restored(built_on: str) -> Scorer:
        with torch.device(built_on):
            extractor = FeatureExtractor(Network(config, brought=module), config, record.features).eval()
        with damaged_on_failure(folder):
            detectors = {name: from_definition(each) for name, each in record.detectors.items()}
            scorer = Scorer(record, extractor, detectors, {})
            _restore(scorer.as_module(), weights)
            if not {"default", "knn"} <= set(detectors) or len(record.reference_ids) != len(extractor.known):
                raise ValueError(f"{RECORD} does not list its detectors or its references")
        return _with_calibration(scorer, thresholds, folder / CALIBRATION)

    try:
        with explained_shortages():
            scorer = restored("meta")  # allocates nothing, so a record with huge sizes cannot exhaust the memory
            if any(values.is_meta for values in scorer.extractor.buffers()):  # some are computed, and not saved
                scorer = restored("cpu")
            if fields["format_version"] == 1 and size_that_sees_all(config) != config.size:
                note(f"At {config.size} px, {folder} cannot see the right and bottom edges of an image. Fit it again.")
            backbone = scorer.extractor.network.backbone
            if isinstance(backbone, ModuleBackbone) and not backbone.gives_remembered_outputs():
                raise SigmaviewError(
                    f"With the weights in {folder}, this module gives other features than the one that was fitted. "
                    "Give one with the same layers and the same `forward`."
                )
            return _tried_on(scorer, device, folder)
    except MALFORMED as error:
        raise SigmaviewError(f"The model in {folder} cannot run here, on {device}: {cause_of(error)}.") from None


def _check_module(folder: Path, config: Config, module: nn.Module | None, weights: Mapping[str, Tensor]) -> None:
    if config.backbone != MODULE:
        if module is not None:
            raise SigmaviewError(f"{folder} builds its own backbone, {config.backbone}. Leave the module out.")
        return
    if module is not None and not isinstance(module, nn.Module):
        raise SigmaviewError("backbone takes an instance of your module, such as MyNet().")
    prefix = "extractor.network.backbone.net."
    stored = {name.removeprefix(prefix): values.shape for name, values in weights.items() if name.startswith(prefix)}
    given = {} if module is None else {name: values.shape for name, values in module.state_dict().items()}
    if module is not None and (name := min((name for name, _ in stored.items() ^ given.items()), default=None)):
        shapes = (list(each[name]) if name in each else "absent" for each in (stored, given))
        raise SigmaviewError("The module does not fit {}: {} is {} there, and {} here.".format(folder, name, *shapes))
    if module is None:
        raise SigmaviewError(
            f"{folder} holds the weights of its author's own module, a {options_of(config).get('class')!s:.80}, "
            "and no code. Build that module with the same layers, and call sigmaview.load(folder, backbone=module)."
        )


def _read_fields(folder: Path) -> dict[str, Any]:
    path = folder / RECORD
    if not path.exists() and (not (folder / WEIGHTS).exists() or (folder / "config.json").exists()):  # as in timm's
        found = "is not a sigmaview model" if folder.exists() else "does not exist"
        raise SigmaviewError(f"{folder} {found}. Give a folder that `sigmaview fit` wrote.")
    check_plain_file(path)
    if path.stat().st_size > MAX_RECORD_BYTES:
        raise damaged(path, f"it is larger than {MAX_RECORD_BYTES:,} bytes")
    return tensor_files.versioned_fields(path.read_bytes(), ModelRecord.format_version, path)


def _record_of(fields: dict[str, Any], folder: Path) -> ModelRecord:
    with damaged_on_failure(folder / RECORD):
        current = migrations.record_from_version_1(fields) if fields["format_version"] == 1 else fields
        return ModelRecord(**current)


def _tie(fields: dict[str, Any]) -> str:
    """Line ends and spacing, which version control may change, do not count."""
    return digest([json.dumps(fields, sort_keys=True)])


def _read_tied(path: Path, fields: dict[str, Any]) -> dict[str, Tensor]:
    tensors, tie = tensor_files.read_with_text(path)
    if tie != _tie(fields) and (tie or fields["format_version"] > 1):  # version 1 wrote no ties
        raise SigmaviewError(
            f"{path} does not belong with {RECORD}: one of them is from another model, or was edited. "
            "Restore the whole folder from a copy, or fit again."
        )
    return tensors


def _calibration(tensors: Mapping[str, Tensor], name: str) -> Calibration:
    scores, items = tensors[f"{name}.scores"].float().numpy(), int(tensors[f"{name}.items"])
    images = int(tensors.get(f"{name}.images", len(scores)))  # version 1 had no views
    caught = {fault: float(tensors[key]) for fault in FAULTS if (key := f"{name}.caught.{fault}") in tensors}
    peaks = tensors.get(f"{name}.peaks", torch.empty(0)).float().numpy()
    is_finite = scores.ndim == 1 and np.isfinite(np.append(scores, peaks)).all()
    if not (is_finite and peaks.shape in (scores.shape, (0,)) and 0 < items <= images <= len(scores)):
        raise ValueError("its scores are malformed")
    return Calibration(np.sort(scores), items, images, caught if len(caught) == len(FAULTS) else {}, np.sort(peaks))


def _restore(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Put the tensors in place. Outside the network they are buffers, which take their size from the data."""
    for name, values in tensors.items():
        if not name.startswith("extractor.network."):
            _set_buffer(module, name, values)
    module.load_state_dict(tensors, assign=True)


def _set_buffer(module: nn.Module, name: str, values: Tensor) -> None:
    owner, _, buffer = name.rpartition(".")
    module.get_buffer(name)  # refuses any other kind of attribute
    setattr(module.get_submodule(owner), buffer, values)


@torch.no_grad()
def _tried_on(scorer: Scorer, device: torch.device, folder: Path) -> Scorer:
    scorer.extractor.to(device)
    detectors = [detector.to(detector_device(device)) for detector in scorer.detectors.values()]
    features = scorer.features(scorer.blank(), {"uncertainty"}.union(*(each.needs() for each in detectors)))
    with autocast(features.embedding.device, False):
        found = [detector.explain(features) for detector in detectors]
    values = [features.need("uncertainty"), *(each.scores for each in found)]
    maps = [each.heat for each in found if each.heat is not None]
    if not all(each.shape == (1,) for each in values) or not all(each.isfinite().all() for each in values + maps):
        raise damaged(folder, "it gives no finite score")
    return scorer
