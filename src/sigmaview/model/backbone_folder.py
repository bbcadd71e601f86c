"""A model's backbone as a folder that timm opens: `timm.create_model("local-dir:FOLDER", pretrained=True)`."""

import json
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save

from sigmaview.config import MODULE
from sigmaview.errors import SigmaviewError
from sigmaview.model.scorer import Scorer
from sigmaview.nn.backbones import TimmBackbone, has_small_stem, options_of
from sigmaview.runtime.console import note
from sigmaview.runtime.files import replacing_together

CONFIG, WEIGHTS, MARK = "config.json", "model.safetensors", "sigmaview"


def write_backbone(scorer: Scorer, folder: Path, overwrite: bool) -> None:
    config, backbone = scorer.record.config, scorer.extractor.network.backbone
    if not isinstance(backbone, TimmBackbone) or has_small_stem(backbone.net):
        kinds = {"convnet": "convnet", MODULE: "a module of your own"}
        kind = kinds.get(config.backbone, "a ResNet with the stem for small images")
        raise SigmaviewError(
            f"timm cannot build {kind}. In Python, the backbone is `model.network.backbone`, "
            "and `fit` takes the model itself as its `backbone`."
        )
    _check_folder(folder, overwrite)
    if scorer.extractor.network.embeds_mean:
        note("This H-prob model's embedding is a linear map of these features. The map stays behind.")
    architecture = config.backbone.partition(".")[0]
    # The whole frame is squashed to the input, as sigmaview does.
    reading = {
        "input_size": [3, config.side, config.side],
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "crop_mode": "squash",
    }
    kept = {name: backbone.net.pretrained_cfg.get(name) for name in ("first_conv", "classifier", "license")}
    described = {
        "architecture": architecture,
        "num_classes": 0,
        "num_features": backbone.width,
        "model_args": options_of(config) | ({"img_size": config.side} if backbone.fixed_size else {}),
        "pretrained_cfg": reading
        | kept
        | backbone.normalisation()
        | {"fixed_input_size": backbone.fixed_size, "num_classes": 0},
        MARK: {"model_id": scorer.record.model_id},
    }
    with replacing_together(folder / CONFIG, folder / WEIGHTS) as (text, weights):
        text.write_text(json.dumps(described, indent=1) + "\n", encoding="utf-8")
        weights.write_bytes(
            save({name: values.cpu().contiguous() for name, values in backbone.net.state_dict().items()})
        )


def _check_folder(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise SigmaviewError(f"{folder} is a file. Give a folder.")
    if (folder / "model.json").exists():
        raise SigmaviewError(f"{folder} holds a model, whose weights would be lost. Give another folder.")
    with suppress(OSError, ValueError, TypeError):
        overwrite = overwrite or MARK in json.loads((folder / CONFIG).read_bytes())
    if not overwrite and any((folder / name).exists() for name in (CONFIG, WEIGHTS)):
        raise SigmaviewError(
            f"{folder} holds a backbone that sigmaview did not write. Choose another name, or add --overwrite."
        )
