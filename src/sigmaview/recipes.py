"""Named starting points for a config."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sigmaview.config import Config, flatten, with_settings
from sigmaview.errors import SigmaviewError
from sigmaview.runtime.files import read_text

MAX_FILE_BYTES = 1_000_000

_PRETRAINED = {
    "backbone": "vit_small_patch14_dinov2.lvd142m",
    "pretrained": True,
    "draws": 1,
    "projector_width": 256,
    "projector_layers": 2,
    "views.solarise": (0, 0),
    "max_holdout": 2000,
}

RECIPES: dict[str, dict[str, Any]] = {
    "adapt": _PRETRAINED | {"frozen": True, "epochs": 30, "batch_size": 128, "lr": 3e-3},
    "tune": {
        **_PRETRAINED,
        "projector_width": 1024,
        "views": {"shrink": 0.67, "min_crop": 0.25, "brightness": 0.2, "contrast": 0.2, "hue": 0.02, "grey": 0},
        "epochs": 20,
        "batch_size": 64,
        "learned_share": 0.25,
        "backbone_lr_share": 0.15,
        "warmup_epochs": 0.5,
        "backbone_warmup_images": 4480,
    },
    "scratch": {
        "backbone": "convnet",
        "loss": "vicreg",
        "draws": 1,
        "projector_width": 512,
        "projector_layers": 2,
        "views": {"count": 4, "shrink": 0.75, "min_crop": 0.25, "solarise": (0, 0)},
        "epochs": 30,
        "batch_size": 128,
        "lr": 3e-3,
        "muon_lr": 0.05,
        "turn_weight": 5,
        "warmup_epochs": 0.5,
        "max_holdout": 5000,
    },
    "paper-cifar10": {"size": 32},
    "paper-imagenet": {"size": 224, "epochs": 100, "final_lr_share": 0.5, "views.blur": (1.0, 0.1)},
}


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise SigmaviewError(
            f"{path} is missing, or larger than {MAX_FILE_BYTES:,} bytes. Give a TOML file of settings."
        )
    try:
        text = read_text(path)
        if text is None:
            raise ValueError("it is not text")
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise SigmaviewError(f"{path} is not valid TOML: {error}. Write one `name = value` a line.") from None


def read_recipe(recipe: str | Path) -> dict[str, Any]:
    return read_toml(Path(recipe)) if str(recipe).lower().endswith(".toml") else {"recipe": recipe}


def recipe_settings(name: str) -> set[str]:
    """The settings whose values a release may change. Which network and loss to use is the user's word alone."""
    return {*flatten(RECIPES[name]), "size", "canvas"} - {"backbone", "pretrained", "frozen", "loss"}


def make_config(recipe: str | Path = "adapt", settings: Mapping[str, Any] | None = None) -> Config:
    """Start from a named recipe, or from a TOML file whose `recipe` names one, and then apply the settings."""
    from_file = read_recipe(recipe)
    name = str(from_file.pop("recipe", "adapt"))
    if name not in RECIPES:
        raise SigmaviewError(f"Unknown recipe {name!r:.80}. Choose one of {', '.join(RECIPES)}, or give a .toml file.")
    start = with_settings(Config(recipe=name), RECIPES[name])
    config = with_settings(start, flatten(from_file) | flatten(settings or {}))
    if config.frozen:
        _refuse_training_settings(config, start)
    elif config.detail:
        raise SigmaviewError("detail needs a frozen backbone. Leave it out, or use --recipe adapt.")
    if config.detail and not config.patch_bank_size:
        raise SigmaviewError("detail needs the local evidence that patch_bank_size=0 turns off. Leave one of them out.")
    if config.turn_weight and (config.views.rotate or config.views.vertical_flip):
        # These views imply that the images have no upright orientation, so a rotation cannot be predicted.
        config = with_settings(config, {"turn_weight": 0})
    return config


def _refuse_training_settings(config: Config, recipe: Config) -> None:
    given = {
        "turn_weight": config.turn_weight,
        "mine": config.mine,
        "views.count": config.views.count > 2,
        "views.shrink": config.views.shrink not in (1, recipe.views.shrink),
        "canvas": config.canvas not in (None, config.size),
        "muon_lr": config.muon_lr not in (0, recipe.muon_lr),
        "learned_share": config.learned_share not in (1, recipe.learned_share),
        "backbone_lr_share": config.backbone_lr_share not in (0, 1, recipe.backbone_lr_share),
        "backbone_warmup_images": config.backbone_warmup_images not in (0, recipe.backbone_warmup_images),
    }
    if name := next(filter(given.get, given), None):
        raise SigmaviewError(f"{name} needs a backbone that learns. Leave it out, or use --recipe tune or scratch.")
