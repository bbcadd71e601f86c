"""A user's own `nn.Module` as a backbone."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sigmaview.errors import SigmaviewError, cause_of
from sigmaview.runtime.device import autocast

ROUNDING = 0.01


class ModuleBackbone(nn.Module):
    """It holds a copy of the module, which turns images into [n, width] vectors or [n, width, rows, columns] maps.

    The images lie in [0, 1], unless the module is one of timm's, which say how to normalise them.
    """

    fixed_size = takes_any_size = False
    patch_size = None
    mean: Tensor
    std: Tensor
    outputs: Tensor  # of two calls on one fixed image; they differ only if the module is random

    def __init__(self, module: nn.Module, side: int) -> None:
        super().__init__()
        published = getattr(module, "pretrained_cfg", {})
        with torch.device("cpu"), torch.no_grad():  # real values, even where the rest is built on the meta device
            self.net = copy.deepcopy(module).to("cpu", torch.float32).eval()
            self.register_buffer("mean", torch.tensor(published.get("mean", [0.0]))[:, None, None])
            self.register_buffer("std", torch.tensor(published.get("std", [1.0]))[:, None, None])
            try:
                output = self.net(torch.zeros(2, 3, side, side))
            except Exception as error:  # a user's code can raise anything
                raise SigmaviewError(
                    f"The module cannot take [n, 3, {side}, {side}] images ({cause_of(error)}). "
                    "It must take RGB; if the size is wrong, give `size`."
                ) from error
        if not isinstance(output, Tensor) or output.ndim not in (2, 4) or len(output) != 2:
            found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise SigmaviewError(
                f"For 2 images the module returns {found}. It must return [n, width] or [n, width, rows, columns]."
            )
        if output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]:
            raise SigmaviewError(
                f"For 2 square images the module returns {list(output.shape)}, so its channels seem to come last. "
                "Return `output.permute(0, 3, 1, 2)`, which is [n, width, rows, columns]."
            )
        self.width: int = output.shape[1]
        self.side = side
        self.register_buffer("outputs", torch.zeros(2, self.width))

    def remember_outputs(self) -> None:
        self.outputs = torch.stack([self._on_fixed_image() for _ in range(2)])

    def gives_remembered_outputs(self) -> bool:
        """Weights of the right shapes do not prove that `forward` is the same."""
        first, second = self.outputs
        return bool((self._on_fixed_image() - first).norm() <= ROUNDING * first.norm() + 5 * (second - first).norm())

    @torch.no_grad()
    def _on_fixed_image(self) -> Tensor:
        waves = torch.arange(3.0 * self.side**2, device=self.mean.device).sin()
        with autocast(waves.device, False):
            return self((0.5 + waves / 2).view(1, 3, self.side, self.side))[0]

    def forward(self, images: Tensor) -> Tensor:
        return self.with_maps(images, ())[0]

    def with_maps(self, images: Tensor, depths: Sequence[float]) -> tuple[Tensor, list[Tensor]]:
        output = self.net(((images - self.mean) / self.std).contiguous())  # a module may call `view`
        maps = output if output.ndim == 4 else output[:, :, None, None]
        return maps.mean(dim=(2, 3)), [maps] * len(depths)
