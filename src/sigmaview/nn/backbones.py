"""Backbones turn [n, 3, s, s] images in [0, 1] into one vector each. `with_maps` adds the maps at some depths."""

import copy
import json
import math
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from sigmaview.config import Config
from sigmaview.errors import SigmaviewError, cause_of, explained_shortages
from sigmaview.nn.convnet import ConvNet
from sigmaview.nn.module_backbone import ModuleBackbone

SMALL_IMAGE = 64
LOADING_OPTIONS = ("pretrained", "checkpoint", "cache", "device")  # a model folder must not make timm read anything


class Weights(NamedTuple):
    tensors: dict[str, Tensor]
    normalisation: dict[str, Any]  # mean and std, as timm names them


type Brought = Weights | nn.Module


class TimmBackbone(nn.Module):
    """`fixed_size` marks a transformer, which is built for one size. A convolutional network has no `patch_size`."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: Config, download: bool, weights: Weights | None) -> None:
        super().__init__()
        self.net: Any = _create(config, download, weights, config.side)
        published = self.net.pretrained_cfg
        self.width: int = getattr(self.net, "head_hidden_size", None) or self.net.num_features
        self.fixed_size = bool(published.get("fixed_input_size"))
        self.patch_size = getattr(getattr(self.net, "patch_embed", None), "patch_size", None)
        is_plain = type(self.net).__name__ == "VisionTransformer" and self.net.pos_embed is not None
        self.takes_any_size = hasattr(self.net, "forward_intermediates") and (is_plain or not self.fixed_size)
        self.register_buffer("mean", torch.tensor(published["mean"])[:, None, None])
        self.register_buffer("std", torch.tensor(published["std"])[:, None, None])
        self.side, self._has_one_grid = config.side, is_plain and not self.net.dynamic_img_size
        if self._has_one_grid:
            self.net.patch_embed.strict_img_size = False

    def forward(self, images: Tensor) -> Tensor:
        if self._has_one_grid and images.shape[-1] != self.side:
            return functional_call(self.net, {"pos_embed": self._positions_for(images)}, self._normalise(images))
        return self.net(self._normalise(images))

    def with_maps(self, images: Tensor, depths: Sequence[float]) -> tuple[Tensor, list[Tensor]]:
        if not hasattr(self.net, "forward_intermediates"):
            pooled = self(images)
            return pooled, [pooled[:, :, None, None]] * len(depths)
        wanted = [self._stage(depth) for depth in depths]
        stages = sorted(set(wanted))
        last, maps = self.net.forward_intermediates(self._normalise(images), indices=stages)
        return self.net.forward_head(last), [maps[stages.index(stage)] for stage in wanted]

    def map_at(self, images: Tensor, depth: float) -> Tensor:
        """Run only the layers up to `depth`."""
        options = {"indices": [self._stage(depth)], "stop_early": True, "intermediates_only": True}
        return self.net.forward_intermediates(self._normalise(images), **options)[0]

    def for_tiles(self, shape: tuple[int, int], depth: float, positions: Tensor) -> "TimmBackbone":
        """Return a backbone with the same weights, whose `map_at` takes images of another shape."""
        if not self.fixed_size:
            return self
        twin = copy.deepcopy(self, {id(weight): weight for weight in self.parameters()})
        twin.net.patch_embed.set_input_size(shape)
        twin.net.pos_embed = nn.Parameter(positions, requires_grad=False)
        twin.net.blocks = twin.net.blocks[: self._stage(depth) + 1]
        return twin

    def normalisation(self) -> dict[str, Any]:
        return {"mean": self.mean.flatten().tolist(), "std": self.std.flatten().tolist()}

    def _positions_for(self, images: Tensor) -> Tensor:
        """A transformer's position embedding, resampled to the grid of a smaller view."""
        from timm.layers import resample_abs_pos_embed

        grid, prefix = self.net.patch_embed.dynamic_feat_size(images.shape[2:]), self.net.num_prefix_tokens
        return resample_abs_pos_embed(
            self.net.pos_embed, grid, num_prefix_tokens=prefix * (not self.net.no_embed_class)
        )

    def _stage(self, depth: float) -> int:
        return math.ceil(depth * len(self.net.feature_info)) - 1

    def _normalise(self, images: Tensor) -> Tensor:
        # Broadcasting from [3, 1, 1] is slow on channels-last images, so the constants are spread out first.
        one = torch.ones_like(images[:1])
        return (images - one * self.mean) / (one * self.std)


Backbone = ConvNet | TimmBackbone | ModuleBackbone


def build_backbone(config: Config, download: bool, brought: Brought | None = None) -> Backbone:
    """With `download`, it gets its pretrained weights: those that were `brought`, or else timm's."""
    if isinstance(brought, nn.Module):
        return ModuleBackbone(brought, config.side)
    if config.backbone != "convnet":
        return TimmBackbone(config, download, brought)
    if config.pretrained and not config.backbone_digest:
        raise SigmaviewError("convnet has no pretrained weights. Use --recipe scratch, or a timm backbone.")
    backbone = ConvNet(config.side)
    if download and brought:
        if brought.tensors["early.0.0.weight"].shape != backbone.get_parameter("early.0.0.weight").shape:
            raise SigmaviewError(f"This convnet was trained at a size far from {config.side} px. Leave --size out.")
        backbone.load_state_dict(brought.tensors)
    return backbone


def options_of(config: Config) -> dict[str, Any]:
    try:
        options = dict(json.loads(config.backbone_options or "{}"))
    except (ValueError, TypeError, RecursionError):
        raise SigmaviewError("backbone_options must be a JSON object of timm's arguments.") from None
    if name := next((name for name in options if str(name).startswith(LOADING_OPTIONS)), None):
        raise SigmaviewError(f"backbone_options may describe only the architecture, so leave {name} out.")
    return options


def has_small_stem(net: Any) -> bool:
    return type(net).__name__ == "ResNet" and isinstance(net.maxpool, nn.Identity)


def published_config(name: str) -> Any:
    import timm  # slow to import, and convnet does without it

    try:
        published = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # the architecture is known, and the tag is not
        known = timm.list_models(name.partition(".")[0] + ".*", include_tags=True) or [name.partition(".")[0]]
        close = get_close_matches(name, known, cutoff=0)
        raise SigmaviewError(f"timm has no weights called {name}. Did you mean {' or '.join(close)}?") from None
    if published is None:
        raise SigmaviewError(
            f"Unknown backbone {name!r}. Use convnet, a timm name such as resnet18, or a model's folder."
        )
    return published


def _create(config: Config, download: bool, weights: Weights | None, size: int | tuple[int, int]) -> Any:
    import timm

    name, published, options = config.backbone, published_config(config.backbone), options_of(config)
    if download and not (published.has_weights or weights):
        raise SigmaviewError(f"timm has no pretrained weights for {name}. Use another backbone, or --recipe scratch.")
    small_stem = options.pop("small_stem", config.side <= SMALL_IMAGE and not config.pretrained)
    options["num_classes"] = 0
    options |= {"img_size": size} if published.fixed_input_size else {}
    if download and weights:  # timm resamples the position embedding as it loads them
        overlay = {
            "state_dict": dict(weights.tensors),
            "custom_load": False,
            "num_classes": 0,
            "input_size": (3, config.side, config.side),
        }
        options["pretrained_cfg_overlay"] = overlay | weights.normalisation
    try:
        with explained_shortages():
            net: Any = timm.create_model(name, pretrained=download and not small_stem, **options)
    except Exception as error:  # the hub's and timm's errors share no base class
        if isinstance(error, SigmaviewError) or not (download or config.backbone_options):
            raise
        if weights or not download:
            raise SigmaviewError(f"timm cannot build this {name} at {config.side} px: {cause_of(error)}.") from None
        raise SigmaviewError(f"The weights of {name} could not be loaded: {_remedy(error, published)}") from None
    if small_stem and type(net).__name__ == "ResNet":
        net.conv1 = nn.Conv2d(3, net.bn1.num_features, 3, padding=1, bias=False)
        net.maxpool = nn.Identity()
        if download and weights:
            net.load_state_dict(weights.tensors)
    return net


def position_embedding(config: Config, shape: tuple[int, int], brought: Brought | None) -> Tensor:
    """Resample a transformer's from the published one, which is finer than that of the network at its own size."""
    return _create(
        config, config.pretrained, brought if isinstance(brought, Weights) else None, shape
    ).pos_embed.detach()


def _remedy(error: Exception, published: Any) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}. Set HF_HOME to a folder that you can write to."
    return (
        f"{cause_of(error)}. If this machine is offline, run `hf download {published.hf_hub_id}` on another and copy "
        "its ~/.cache/huggingface here, or train without them: --recipe scratch."
    )


def view_side(backbone: Backbone, config: Config) -> int:
    """A transformer's views hold whole patches. One that is built for a single size keeps it."""
    if config.views.shrink == 1 or (backbone.fixed_size and not backbone.takes_any_size):
        return config.side
    patch = backbone.patch_size[0] if backbone.patch_size else 1
    return patch * max(1, round(config.side * config.views.shrink / patch))
