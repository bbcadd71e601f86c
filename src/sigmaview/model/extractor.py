"""The feature extractor: from pixels to the features that are asked for, in one pass of the backbone."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn import functional

from sigmaview.config import STRICT, Config, Weight
from sigmaview.detect import Features
from sigmaview.detect.neighbours import DISTANCE_FLOOR
from sigmaview.detect.uncertainty import BLANK_UNCERTAINTY, UncertaintyHead
from sigmaview.kernels.packed import for_inference, weights_state
from sigmaview.kernels.precision import uses_bf16
from sigmaview.nn import Network
from sigmaview.nn.backbones import TimmBackbone
from sigmaview.runtime.device import autocast, is_eager_cpu, memory_format, true_float32
from sigmaview.runtime.tensor_files import checksum
from sigmaview.views import to_unit_range
from sigmaview.views.geometry import resize

CPU_BATCH_PIXELS, GPU_BATCH_PIXELS = 384 * 32**2, 2**23
IGNORED_GREY = 0.5
LARGEST_BATCH = 512  # each image of a batch is compared with the whole bank, however small it is
NEW_IDENTITY = -2
UNOWNED_IDENTITY = 2**30
PATCHES = {"early_patches", "late_patches"}
UNCERTAINTY_INPUTS = {"statistics", "contrast"}
HEAD_INPUTS = {"pooled", *UNCERTAINTY_INPUTS}
BLANK_CONTRAST = 8 / 255
LAYOUT_SIDE = 12

Depth = Annotated[float, Field(gt=0, le=1)]
Pixels = Annotated[int, Field(ge=1, le=4096)]
Count = Annotated[int, Field(ge=1, le=1024)]


@dataclass(frozen=True, config=STRICT)
class DetailDefinition:
    """A second look at a higher resolution, through the first `depth` of the backbone."""

    tile: tuple[Pixels, Pixels]  # height and width
    tiles: tuple[Count, Count]  # down and across
    depth: Depth

    @property
    def frame(self) -> tuple[int, int]:
        return self.tile[0] * self.tiles[0], self.tile[1] * self.tiles[1]


@dataclass(frozen=True, config=STRICT)
class FeatureDefinition:
    """Every constant between the backbone and the detectors. A model stores it."""

    depths: tuple[Depth, Depth, Depth]  # of the early, middle and late map, as shares of the backbone
    grid: Count  # a finer map is pooled to this many patches a side
    layer_norm: bool
    statistics_gain: Weight  # above 0, the statistics are asinh(gain * value)
    uncertainty_neighbours: Count
    uncertainty_floor: Weight
    blank_below: Weight  # an image with less contrast says nothing of its embedding
    detail: DetailDefinition | None


def default_features(network: Network, config: Config, detail: DetailDefinition | None = None) -> FeatureDefinition:
    """A transformer's tokens are normalised, as its own blocks do. A convolution's responses keep their strength,
    and since they are skewed, their statistics are put on a near-log scale."""
    tokens = network.backbone.fixed_size
    grid = max(16, config.side // 14)
    return FeatureDefinition(
        (1 / 3, 1 / 2, 1), grid, tokens, 0 if tokens else 25, 10, DISTANCE_FLOOR, BLANK_CONTRAST, detail
    )


def tints(pixels: Tensor) -> Tensor:
    """Each image's mean red less its mean blue, which changes sign in BGR order."""
    red, _, blue = pixels[:, ::4, ::4].float().mean(dim=(1, 2)).cpu().unbind(dim=1)
    return red - blue


class FeatureExtractor(nn.Module):
    """`known` holds the references' checksums and `items` their identities, so that none is its own neighbour.

    `region` masks the frame, and `positions` is a transformer's position embedding for a tile. Both may be empty.
    """

    known: Tensor
    items: Tensor
    region: Tensor
    positions: Tensor

    def __init__(self, network: Network, config: Config, definition: FeatureDefinition) -> None:
        super().__init__()
        self.network, self.config, self.definition = network, config, definition
        self.uncertainty = UncertaintyHead(definition.uncertainty_neighbours, definition.uncertainty_floor)
        self.known = nn.Buffer(torch.tensor([-1]))
        self.items = nn.Buffer(torch.tensor([NEW_IDENTITY]))
        self.region = nn.Buffer(torch.empty(0, dtype=torch.bool))
        self.positions = nn.Buffer(torch.empty(0))
        self.frame = definition.detail.frame if definition.detail else (config.side, config.side)
        self._copies: dict[tuple[torch.dtype, bool], tuple[list, nn.Module]] = {}

    @property
    def device(self) -> torch.device:
        return self.known.device

    @property
    def batch_size(self) -> int:
        pixels = CPU_BATCH_PIXELS if self.device.type == "cpu" else GPU_BATCH_PIXELS
        return max(1, min(pixels // self.config.side**2, 5 * pixels // math.prod(self.frame), LARGEST_BATCH))

    @cached_property
    def bf16(self) -> bool:
        return uses_bf16(self.device, self.config.precision)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_copies": {}}  # packed weights can be neither copied nor pickled

    def signature(self) -> str:
        """Extractors with the same signature give the same embeddings."""
        parts = [self.network.backbone, *([self.network.gaussian] if self.network.embeds_mean else [])]
        tensors = nn.ModuleList(parts).state_dict() | {"region": self.region}
        return checksum({name: each.cpu() for name, each in tensors.items()}, f"{self.config.side} {self.frame}")

    def checksums(self, pixels: Tensor) -> Tensor:
        """Return one int64 for each frame, using only operators that ONNX has. A large frame is sampled."""
        flat = (pixels[:, ::4, ::4] if self.definition.detail else pixels).flatten(1)
        places = torch.arange(1, flat.shape[1] + 1, device=pixels.device)
        return (flat.long() * ((places * places * 40_503 + places * 2_654_435_761) % 8_388_593)).sum(dim=1)

    def remember(self, known: Tensor, items: Tensor) -> None:
        """Store the references' checksums. Copies of a picture that makes up a third of them are not left out."""
        _, picture, copies = known.unique(return_inverse=True, return_counts=True)
        items = torch.where(3 * copies[picture] > len(known), UNOWNED_IDENTITY, items)
        self.known, self.items = known.to(self.device), items.to(self.device)

    def ignore_outside(self, region: np.ndarray | None) -> None:
        """Take a mask of any size, which is stretched over the frame."""
        if region is not None:
            mask = resize(torch.from_numpy(region).float()[None, None], *self.frame)[0, 0] > 0.5
            self.region = mask.to(self.device)

    def masked(self, pixels: Tensor) -> Tensor:
        """Turn uint8 frames, [n, height, width, 3], into float images that are grey outside the region."""
        images = to_unit_range(pixels.to(self.device))
        return torch.where(self.region, images, IGNORED_GREY) if self.region.numel() else images

    def overview(self, images: Tensor) -> Tensor:
        """Return what the whole network sees of a frame."""
        return resize(images, self.config.side, self.config.side) if self.definition.detail else images

    def from_pixels(self, pixels: Tensor, wanted: Collection[str], exact: bool = False) -> Features:
        pixels = pixels.to(self.device)
        features = self(self.masked(pixels), wanted, exact)
        if "identity" not in wanted and "checksum" not in wanted:
            return features
        sums = self.checksums(pixels)
        return replace(features, checksum=sums, identity=self._identities(sums)).only(wanted)

    def forward(self, images: Tensor, wanted: Collection[str], exact: bool = False) -> Features:
        """Return the embedding and the `wanted` fields. `exact` asks for float32 on any hardware."""
        dtype, detail = torch.bfloat16 if self.bf16 and not exact else torch.float32, self.definition.detail
        needed = {*wanted, *(UNCERTAINTY_INPUTS if "uncertainty" in wanted else [])} - {"patches" if detail else ""}
        with autocast(self.device, False), true_float32():
            overview = self.overview(images)
            inputs = overview.to(dtype, memory_format=memory_format(self.device))
            features = self._from_backbone(self._backbone_in(dtype), inputs, needed)
            if "contrast" in needed:
                features = replace(features, contrast=self._contrast(overview))
            if "layout" in needed:
                features = replace(features, layout=resize(overview, LAYOUT_SIDE, LAYOUT_SIDE).flatten(1))
            if detail and "patches" in wanted:
                features = replace(features, patches=self._in_detail(images.to(dtype), detail))
            return self.with_heads(features, wanted).only(wanted)

    def with_heads(self, features: Features, wanted: Collection[str]) -> Features:
        """Add the wanted fields that follow from `HEAD_INPUTS`."""
        if self.network.space != "none" and ("mean" in wanted or "sigma" in wanted):
            mean, sigma = self.network.posterior(features.need("pooled"))
            features = replace(features, mean=mean, sigma=sigma)
        if "uncertainty" in wanted:
            predicted = self.uncertainty(features.embedding, features.need("statistics"))
            blank = features.need("contrast") < self.definition.blank_below
            predicted = torch.where(blank, predicted.clamp(min=BLANK_UNCERTAINTY), predicted)
            features = replace(features, uncertainty=predicted)
        return features

    def _from_backbone(self, backbone: Any, images: Tensor, needed: set[str]) -> Features:
        found = {}
        if needed & {*PATCHES, "patches", "texture", "statistics"}:
            pooled, (early, middle, late) = backbone.with_maps(images, self.definition.depths)
            if needed & {"early_patches", "statistics"}:
                found["early_patches"] = self._patches(early)
            if "statistics" in needed:
                found["statistics"] = self._statistics(found["early_patches"])
            if needed & {"texture", "patches"}:
                found["patches"] = self._grid(middle, self.definition.grid)
                found["texture"] = found["patches"].flatten(1, 2).float().mean(dim=1)
            if "late_patches" in needed:
                found["late_patches"] = self._patches(late)
        else:
            pooled = backbone(images)
        if "rotation_loss" in needed and self.network.turn_head is not None:
            turned = (images.rot90(count, (2, 3)) for count in (1, 2, 3))
            rotated = [
                pooled,
                *(backbone(each.contiguous(memory_format=memory_format(each.device))) for each in turned),
            ]
            logs = self.network.turn_head(torch.stack(rotated, dim=1).float()).log_softmax(dim=2)
            found["rotation_loss"] = -(logs * torch.eye(4, device=logs.device)).sum(dim=(1, 2)) / 4
        return Features(self.network.embedding(pooled.float()), pooled=pooled.float(), **found)

    def _in_detail(self, images: Tensor, detail: DetailDefinition) -> Tensor:
        backbone: Any = self._backbone_in(images.dtype, for_tiles=True)

        def patches(tiles: Tensor) -> Tensor:
            # A CPU does best on one tile at a time, which stays in its cache.
            pieces = tiles.split(1) if is_eager_cpu(tiles) else [tiles]
            return self._grid(
                torch.cat([backbone.map_at(piece, detail.depth) for piece in pieces]), tiles.shape[3] // 14
            )

        strips = images.split(detail.tile[0], dim=2)
        return torch.cat([torch.cat([*map(patches, strip.split(detail.tile[1], dim=3))], 2) for strip in strips], 1)

    def tile_backbone(self) -> nn.Module:
        backbone, detail = self.network.backbone, self.definition.detail
        assert detail is not None and isinstance(backbone, TimmBackbone)
        return backbone.for_tiles(detail.tile, detail.depth, self.positions)

    def _backbone_in(self, dtype: torch.dtype, for_tiles: bool = False) -> nn.Module:
        """Return a fast copy, made again once the caller has changed the weights."""
        backbone, key = self.network.backbone, (dtype, for_tiles)
        if torch.compiler.is_exporting():
            return self.get_submodule("exported_tiles") if for_tiles else backbone
        if torch.is_grad_enabled() and key == (torch.float32, False):
            return backbone
        state = weights_state(backbone)
        if key not in self._copies or self._copies[key][0] != state:
            self._copies[key] = state, for_inference(self.tile_backbone() if for_tiles else backbone, dtype)
        return self._copies[key][1]

    def _grid(self, values: Tensor, most_across: int) -> Tensor:
        """Turn a map into [n, rows, columns, channels]."""
        window = math.ceil(values.shape[-1] / max(1, most_across))
        if window > 1:
            values = functional.avg_pool2d(values, window, ceil_mode=True)
        patches = values.permute(0, 2, 3, 1)
        return functional.layer_norm(patches, patches.shape[3:]) if self.definition.layer_norm else patches

    def _patches(self, values: Tensor) -> Tensor:
        return self._grid(values, self.definition.grid).flatten(1, 2)

    def _contrast(self, images: Tensor) -> Tensor:
        grey = (images[:, 0] + images[:, 1] + images[:, 2]) / 3
        if not self.region.numel():
            return grey.amax(dim=(1, 2)) - grey.amin(dim=(1, 2))
        inside = resize(self.region[None, None].float(), self.config.side, self.config.side)[0] > 0.99
        # A region too thin to hold a whole pixel gives 1.
        return (torch.where(inside, grey, 0).amax(dim=(1, 2)) - torch.where(inside, grey, 1).amin(dim=(1, 2))).abs()

    def _statistics(self, patches: Tensor) -> Tensor:
        values, gain = patches.float(), self.definition.statistics_gain
        mean = values.mean(dim=1, keepdim=True)
        statistics = torch.cat([mean[:, 0], ((values - mean).square().mean(dim=1) + 1e-8).sqrt()], dim=1)
        return (gain * statistics).asinh() if gain else statistics

    def _identities(self, sums: Tensor) -> Tensor:
        known, items = self.known, self.items
        if is_eager_cpu(sums):
            matched = torch.isin(known, sums)
            matched[0] = True  # amax fails on an empty dimension
            known, items = known[matched], items[matched]
        return torch.where(sums[:, None] == known, items, NEW_IDENTITY).amax(dim=1)
