"""Backbones and losses that a user brings: the settings that a model can store, and the things themselves."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from sigmaview.config import MODULE, OWN_LOSS, Config, flatten
from sigmaview.errors import SigmaviewError, cause_of, explained_shortages
from sigmaview.losses.own import OwnFunction
from sigmaview.model import Model, load
from sigmaview.model.backbone_folder import MARK
from sigmaview.model.store import is_model
from sigmaview.nn.backbones import Brought, TimmBackbone, Weights, has_small_stem, options_of
from sigmaview.recipes import make_config, read_recipe, recipe_settings
from sigmaview.runtime.tensor_files import checksum


class Prepared(NamedTuple):
    config: Config
    backbone: Brought | None
    loss: OwnFunction | None
    left_to_recipe: set[str]


def prepare(recipe: str | Path, settings: dict[str, Any]) -> Prepared:
    for name in ("backbone", "loss"):
        if isinstance(settings.get(name), type | Mapping):
            raise SigmaviewError(f"{name} takes an instance, such as Mine(), and neither a class nor its weights.")
    loss, given = settings.get("loss"), flatten(read_recipe(recipe)) | flatten(settings)
    if callable(loss):
        settings = settings | {"loss": OWN_LOSS}
    elif given.get("loss") == OWN_LOSS:
        raise SigmaviewError("A loss of your own needs Python: sigmaview.fit(images, loss=function).")
    defaults, fixed, brought = _bring(given.get("backbone"))
    if brought is not None:
        tensors = brought.state_dict() if isinstance(brought, nn.Module) else brought.tensors
        fixed["backbone_digest"] = checksum({name: values.cpu().contiguous() for name, values in tensors.items()}, "")
        # A module may take only one size.
        defaults |= {"pretrained": True, "views.shrink": 1 if isinstance(brought, nn.Module) else None}
        defaults = {name: value for name, value in defaults.items() if name not in given and value}
    config, chosen = make_config(recipe, defaults | settings | fixed), {*given, *defaults, *fixed}
    return Prepared(config, brought, loss if callable(loss) else None, recipe_settings(config.recipe) - chosen)


def _bring(backbone: Any) -> tuple[dict[str, Any], dict[str, Any], Brought | None]:
    """Return the settings that it suggests, those that it fixes, and its weights or its module."""
    if isinstance(backbone, nn.Module):
        size = getattr(backbone, "pretrained_cfg", {}).get("input_size", [None])[-1]
        return {"precision": "fp32", "size": size}, _named(MODULE, {"class": type(backbone).__name__}), backbone
    if isinstance(backbone, str) and backbone.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        return _from_timm(backbone)
    if isinstance(backbone, Model):
        return _from_model(backbone)
    if isinstance(backbone, str | Path) and is_model(Path(backbone)) and not _is_name(backbone):
        return _from_model(load(backbone))
    if isinstance(backbone, str | Path) and (Path(backbone) / "config.json").is_file() and not _is_name(backbone):
        return _from_timm(f"local-dir:{backbone}")
    if backbone == MODULE:
        raise SigmaviewError("A module of your own needs Python: sigmaview.fit(images, backbone=module).")
    return {}, {}, None


def _is_name(backbone: str | Path) -> bool:
    """A folder called resnet18 does not hide timm's."""
    import timm

    return isinstance(backbone, str) and (backbone == "convnet" or timm.is_model(backbone))


def _named(name: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"backbone": name, "backbone_options": json.dumps(options, sort_keys=True) if options else ""}


def _from_model(model: Model) -> tuple[dict[str, Any], dict[str, Any], Brought]:
    config, backbone = model.config, model.network.backbone
    size, options = {"size": config.side}, options_of(config)
    if config.backbone == MODULE:
        return size | {"precision": config.precision}, _named(MODULE, options), backbone.get_submodule("net")
    if not isinstance(backbone, TimmBackbone):
        return size, _named(config.backbone, {}), Weights(backbone.state_dict(), {})
    options |= {"small_stem": True} if has_small_stem(backbone.net) else {}
    return size, _named(config.backbone, options), Weights(backbone.net.state_dict(), backbone.normalisation())


def _from_timm(source: str) -> tuple[dict[str, Any], dict[str, Any], Brought]:
    import timm
    from huggingface_hub import hf_hub_download

    kind, _, place = source.partition(":")
    if kind == "local-dir" and is_model(Path(place)):
        raise SigmaviewError(f"{place} is a sigmaview model. Give it without local-dir:.")
    try:
        with explained_shortages():
            net: Any = timm.create_model(source, pretrained=True, num_classes=0)
            repository, _, revision = place.partition("@")
            file = (
                Path(place, "config.json")
                if kind == "local-dir"
                else hf_hub_download(repository, "config.json", revision=revision or None)
            )
            described = json.loads(Path(file).read_bytes())
    except SigmaviewError:
        raise
    except Exception as error:  # the hub's and timm's errors share no base class
        raise SigmaviewError(
            f"timm cannot open {source}: {cause_of(error)}. "
            "It takes a config.json in timm's own form, with weights beside it."
        ) from None
    published = net.pretrained_cfg
    if published["input_size"][0] != 3:
        raise SigmaviewError(f"{source} takes {published['input_size'][0]} channel(s). Give a backbone that takes RGB.")
    options = {
        name: value
        for name, value in (described.get("model_args") or {}).items()
        if name not in ("img_size", "num_classes")
    }
    size = {"size": published["input_size"][-1]} if MARK in described else {}
    weights = Weights(net.state_dict(), {name: published[name] for name in ("mean", "std")})
    return size, _named(published["architecture"], options), weights
