"""The side of a backbone's input. Backbones are tried on the meta device, which needs no weights and no memory."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sigmaview.config import LARGEST_SIDE, MODULE, SMALLEST_SIDE, Config
from sigmaview.errors import SigmaviewError, cause_of
from sigmaview.nn.backbones import SMALL_IMAGE, build_backbone, published_config, view_side

FARTHEST_CHANGE = 32


class _DropsPixels(Exception):
    pass


def natural_size(config: Config, typical_side: int) -> int:
    """Choose the size where the user has not."""
    if config.backbone == "convnet":
        return min(max(typical_side, 16), SMALL_IMAGE)
    if config.pretrained and config.backbone != MODULE:
        with torch.device("meta"):
            backbone = build_backbone(replace(config, size=published_config(config.backbone).input_size[1]), False)
        full = 168 if backbone.patch_size == (14, 14) else 224
        # A backbone that learns gets used to small images, and a frozen one needs them enlarged.
        return full if config.frozen else min(max(typical_side, full // 2), full)
    return max(typical_side, 32) if typical_side <= SMALL_IMAGE else 224


def size_that_sees_all(config: Config) -> int:
    """Return the nearest size at which no patch grid or stride cuts off the right and bottom edges."""
    wanted, refusals = config.side, []
    if config.backbone == MODULE:
        return wanted
    nearby = range(min(wanted + FARTHEST_CHANGE, LARGEST_SIDE), max(wanted - FARTHEST_CHANGE, SMALLEST_SIDE) - 1, -1)
    for size in sorted(nearby, key=lambda size: abs(size - wanted)):
        try:
            _try_size(replace(config, size=size))
            return size
        except NotImplementedError:  # its forward pass needs real values, so its strides stay unchecked
            return wanted
        except (_DropsPixels, RuntimeError, AssertionError, ValueError) as error:
            refusals.append(error)
            if isinstance(
                refusals[0], RuntimeError
            ):  # the size is too small for the network, so no nearby one is tried
                break
    raise SigmaviewError(f"{config.backbone} cannot take {wanted} px ({cause_of(refusals[0])}). Try another --size.")


@torch.no_grad()
def _try_size(config: Config) -> None:
    with torch.device("meta"):
        backbone = build_backbone(config, download=False).eval()
        layers = [each for each in backbone.modules() if isinstance(each, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d)]
        hooks = [layer.register_forward_hook(_check_coverage) for layer in layers]
        backbone(torch.zeros(1, 3, config.side, config.side))
        for hook in hooks:
            hook.remove()
        if (side := view_side(backbone, config)) != config.side:
            backbone(torch.zeros(1, 3, side, side))


def _check_coverage(layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    kernel, stride, padding = (np.ravel(each)[0] for each in (layer.kernel_size, layer.stride, layer.padding))
    # A kernel that is smaller than its stride is a shortcut, beside a branch that sees everything.
    if 1 < stride <= kernel and (output.shape[2] - 1) * stride + kernel - padding < inputs[0].shape[2]:
        raise _DropsPixels("its strides do not divide that")
