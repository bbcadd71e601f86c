"""Spare a CPU the images that an operation would leave as they are.

A GPU or a compiled graph must not branch on data, so there every operation runs on every image.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def may_branch(images: Tensor) -> bool:
    return images.device.type == "cpu" and not torch.compiler.is_compiling()


def only_where(needed: Tensor, change: Callable[[Tensor, Tensor], Tensor], images: Tensor, amounts: Tensor) -> Tensor:
    """Return `change(images, amounts)`, which must be the identity where not `needed`. It may overwrite `images`."""
    if may_branch(images) and len(rows := needed.nonzero()[:, 0]) < len(images):
        return images.index_copy_(0, rows, change(images.index_select(0, rows), amounts[rows])) if len(rows) else images
    return change(images, amounts)
