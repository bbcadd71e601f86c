"""Every setting of a run, with its default and its limits. The defaults are the paper's, on CIFAR-10."""

import dataclasses
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from sigmaview.errors import SigmaviewError

STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Width = Annotated[int, Field(ge=2, le=16_384)]
SMALLEST_SIDE, LARGEST_SIDE = 8, 1024
Side = Annotated[int, Field(ge=SMALLEST_SIDE, le=LARGEST_SIDE)]

MODULE, OWN_LOSS = "module", "own"  # in place of a backbone's name and a loss's, for those that Python code brings
LOSS_NAMES = {"barlow": "Barlow Twins", "vicreg": "VICReg"}
SPACE_NAMES = {"none": "Deterministic", "z": "Z-prob", "h": "H-prob"}
DEFAULT_BETA = {("barlow", "z"): 1e-2, ("barlow", "h"): 1e-3, ("vicreg", "z"): 1e-4, ("vicreg", "h"): 1e-4}
DEFAULT_BETA |= {(OWN_LOSS, "z"): 1e-4, (OWN_LOSS, "h"): 1e-4}


@dataclass(frozen=True, config=STRICT)
class ViewSettings:
    """How the random views are made. Pairs hold the chance for even and for odd views."""

    count: Annotated[int, Field(ge=2, le=8)] = 2
    shrink: Annotated[float, Field(ge=0.25, le=1)] = 1.0
    min_crop: Annotated[float, Field(gt=0, le=1)] = 0.08
    flip: bool = True
    vertical_flip: bool = False
    rotate: bool = False
    keep_colour: bool = False
    jitter: Share = 0.8
    brightness: Share = 0.4
    contrast: Share = 0.4
    saturation: Share = 0.2
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    grey: Share = 0.2
    blur: tuple[Share, Share] = (0.0, 0.0)
    solarise: tuple[Share, Share] = (0.0, 0.2)
    # The everyday changes that the default verdict learns to ignore, behind a frozen backbone.
    exposure: Share = 0.12
    shift: Annotated[float, Field(ge=0, le=0.25)] = 0.015
    recode: bool = True

    @property
    def judges_layout(self) -> bool:
        """Whether colour or position is to count as a defect."""
        return self.keep_colour or not (self.exposure and self.shift)


@dataclass(frozen=True, config=STRICT)
class Config:
    recipe: Annotated[str, Field(max_length=200)] = "paper-cifar10"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    # Only an architecture is stored. timm's "hf-hub:" and "local-dir:" forms would reach outside a model folder.
    backbone: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,150}$")] = "resnet18"
    backbone_options: Annotated[str, Field(max_length=10_000)] = ""  # timm's arguments, as JSON
    backbone_digest: Annotated[str, Field(max_length=64)] = ""  # of the weights that were brought, if any
    pretrained: bool = False
    frozen: bool = False
    size: Side | None = None
    canvas: Side | None = None
    detail: Annotated[int, Field(ge=0, le=2048)] | None = None
    space: Literal["z", "h", "none"] = "z"
    z_head: Literal["sigmoid", "clamped"] = "sigmoid"
    posterior_width: Width = 512
    projector_width: Width = 1024
    projector_layers: Annotated[int, Field(ge=1, le=8)] = 3

    loss: Literal["barlow", "vicreg", "own"] = "barlow"
    barlow_lambda: Weight = 0.005
    vicreg_weights: tuple[Weight, Weight, Weight] = (25.0, 25.0, 1.0)
    beta: Weight | None = None
    draws: Annotated[int, Field(ge=1, le=256)] = 12
    prior: Literal["normal", "mixture"] = "normal"
    components: Annotated[int, Field(ge=1, le=256)] = 10
    turn_weight: Weight = 0.0
    views: ViewSettings = dataclasses.field(default_factory=ViewSettings)

    epochs: Annotated[int, Field(ge=1, le=100_000)] = 200
    batch_size: Annotated[int, Field(ge=2, le=65_536)] = 256
    lr: Annotated[float, Field(gt=0, le=1e6)] = 1e-3
    backbone_lr_share: Share = 1.0
    learned_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    muon_lr: Weight = 0.0
    final_lr_share: Share = 0.01
    warmup_epochs: Weight = 2.0
    backbone_warmup_images: Annotated[int, Field(ge=0, le=10**9)] = 0
    weight_decay: Share = 1e-4
    clip: Annotated[float, Field(gt=0)] = 0.5
    mine: bool = False

    holdout: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    max_holdout: Annotated[int, Field(ge=19, le=1_000_000)] = 10_000
    bank_size: Annotated[int, Field(ge=20, le=200_000)] = 15_000
    patch_bank_size: Annotated[int, Field(ge=0, le=500_000)] = 16_384

    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: bool = False
    capture: bool = False
    storage: Literal["auto", "memory", "disk", "stream"] = "auto"
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 300.0
    tensorboard: bool = False

    @property
    def kl_weight(self) -> float:
        return self.beta if self.beta is not None else DEFAULT_BETA.get((self.loss, self.space), 0.0)

    @property
    def is_clamped(self) -> bool:
        """Whether the posterior comes from the Z-prob head of the authors' later code."""
        return self.space == "z" and self.z_head == "clamped"

    @property
    def side(self) -> int:
        """The size of the network's input, once the data has settled it."""
        if self.size is None:
            raise SigmaviewError("The setting size is missing. Give the images' side in pixels.")
        return self.size


# These change how a run is carried out, not what it is, so a resumed run may change them.
EXECUTION_SETTINGS = frozenset({"precision", "compile", "capture", "storage", "checkpoint_seconds", "tensorboard"})


def flatten(settings: Config | Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings under dotted names, such as `views.grey`."""
    nested = dataclasses.asdict(settings) if isinstance(settings, Config) else settings
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, ViewSettings):
            value = dataclasses.asdict(value)
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, Mapping) else {name: value}
    return flat


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return `config` with the settings changed, or refuse the first that is unknown or out of range."""
    flat = flatten(config)
    for name, value in flatten(settings).items():
        if name not in flat:
            close = get_close_matches(str(name), flat, n=1)
            remedy = f"Did you mean {close[0]}?" if close else "`sigmaview settings` lists them."
            raise SigmaviewError(f"Unknown setting {name!r:.80}. {remedy}")
        flat[name] = value
    views = {name.removeprefix("views."): flat.pop(name) for name in list(flat) if name.startswith("views.")}
    return checked(Config, {**flat, "views": views})


def checked[Settings](kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        raise SigmaviewError(f"Setting {first_problem(error)}.") from None


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    name = ".".join(str(part) for part in problem["loc"])
    rule = (
        "give convnet, a timm name such as resnet18, hf-hub:NAME, local-dir:FOLDER or a model's folder"
        if name.endswith("backbone")
        else problem["msg"]
    )
    return f"{name:.80} = {problem['input']!r:.60}: {rule[0].lower()}{rule[1:]}"


def differences(old: Config, new: Config) -> list[str]:
    before, after = flatten(old), flatten(new)
    changed = [name for name in before if before[name] != after[name] and name not in EXECUTION_SETTINGS]
    return [f"{name} was {before[name]} and is now {after[name]}" for name in changed]
