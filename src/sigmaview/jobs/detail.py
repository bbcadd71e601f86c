"""Decide from a sample of the references whether the images need a closer look, and how close."""

import math

import numpy as np
import torch

from sigmaview.config import Config
from sigmaview.data import OK, ImageSource, PixelRule, WhiteLevel, read_batches, typical_side
from sigmaview.detect import Features
from sigmaview.detect.kinds import INTRUDER, find_kinds
from sigmaview.detect.subject import is_inspection
from sigmaview.errors import SigmaviewError
from sigmaview.model.extractor import DetailDefinition, FeatureExtractor, default_features
from sigmaview.nn import Network
from sigmaview.nn.backbones import Brought, position_embedding
from sigmaview.runtime.device import CPU

SAMPLE = 64
DEPTH = 1 / 2
MOST_ENLARGED, MOST_REDUCED = 1.5, 4
USUAL_SIDE, LARGEST_SIDE = 448, 896  # of a square with the frame's area
TILE_PATCHES, TILE_SIDE_PATCHES = 1200, 64  # the cost of attention grows with the square of a tile's area
CONVOLUTIONAL_PATCH = 32


def build_extractor(
    network: Network,
    config: Config,
    detail: DetailDefinition | None = None,
    region: np.ndarray | None = None,
    brought: Brought | None = None,
) -> FeatureExtractor:
    extractor = FeatureExtractor(network, config, default_features(network, config, detail))
    if detail and network.backbone.fixed_size:
        extractor.positions = position_embedding(config, detail.tile, brought)
    extractor.to(next(network.parameters()).device).eval().ignore_outside(region)
    return extractor


@torch.no_grad()
def choose_detail(
    network: Network, source: ImageSource, config: Config, level: WhiteLevel | None, region: np.ndarray | None
) -> tuple[DetailDefinition | None, float]:
    """Also return the side of a square with the area of a typical image."""
    if not config.frozen:
        return None, 0
    (batch,) = read_batches(source, PixelRule(config.side, level), [source.sample_rows(SAMPLE)])
    readable = np.array(batch.status) == OK
    aspect = float(np.median(batch.aspect[readable])) if readable.any() else 1.0
    side = typical_side(source) / math.sqrt(max(aspect, 1 / aspect))
    wanted = min(MOST_ENLARGED * side, max(USUAL_SIDE, side / MOST_REDUCED), LARGEST_SIDE)
    if config.detail and not network.backbone.takes_any_size:
        raise SigmaviewError(f"{config.backbone} takes only one size, so it cannot give detail. Leave --detail out.")
    if config.detail is not None:
        wanted = config.detail
    elif wanted > config.side and readable.any() and config.patch_bank_size and network.backbone.takes_any_size:
        extractor = build_extractor(network, config, None, region)
        pieces = torch.from_numpy(batch.pixels[readable]).split(extractor.batch_size)
        features = Features.join([extractor.from_pixels(piece, ["texture"]).to(CPU) for piece in pieces])
        kinds = find_kinds(features.embedding)
        wanted *= any(is_inspection(features[kinds == kind], side) for kind in set(kinds) - {INTRUDER})
    else:
        wanted = 0
    patch = (network.backbone.patch_size or [CONVOLUTIONAL_PATCH])[0]
    return tiling(wanted, aspect, patch) if wanted else None, side


def tiling(side: float, aspect: float, patch: int) -> DetailDefinition:
    """Cut a frame of `side` squared pixels, in the image's proportions, into as few equal tiles as will do."""
    grid = np.maximum(np.rint(side / patch * np.array([1 / math.sqrt(aspect), math.sqrt(aspect)])), 1)
    grid = np.minimum(grid, math.ceil((side / patch) ** 2))  # a strip that is under one patch thick gets no more in all
    tiles = np.ones(2)
    while (tile := np.ceil(grid / tiles)).prod() > TILE_PATCHES or tile.max() > TILE_SIDE_PATCHES:
        tiles[tile.argmax()] += 1
    height, width = (int(each) * patch for each in tile)
    return DetailDefinition((height, width), (int(tiles[0]), int(tiles[1])), DEPTH)
