"""A copy of a backbone that only infers, with its weights laid out for the CPU that it runs on."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sigmaview.hardware import onednn_has_bf16

# With more, the table of every token against every other outgrows the cache.
MOST_TOKENS_IN_ONE_TABLE = 600
PLAIN_BLOCK = {"norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"}


class _PackedLinear:
    """`scale` multiplies the outputs. The activation or a residual sum happens before they are rounded."""

    def __init__(self, linear: nn.Linear, scale: Tensor | float, dtype: torch.dtype) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight((linear.weight.T * scale).T.contiguous().to(dtype))
        self.bias = None if linear.bias is None else (linear.bias * scale).to(dtype)

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, activation, [], "none")

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(x, residual, self.weight, self.bias, "add")


class _PackedBlock(nn.Module):
    """timm's transformer block, with the layer scales and the attention's own scale folded into the weights."""

    def __init__(self, block: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm1, self.norm2 = copy.deepcopy(block.norm1), copy.deepcopy(block.norm2)
        self.heads = block.attn.num_heads
        for_queries = torch.tensor([block.attn.scale, 1, 1]).repeat_interleave(block.attn.proj.in_features)
        self.qkv = _PackedLinear(block.attn.qkv, for_queries, dtype)
        self.mix = _PackedLinear(block.attn.proj, getattr(block.ls1, "gamma", 1.0), dtype)
        self.widen = _PackedLinear(block.mlp.fc1, 1.0, dtype)
        self.narrow = _PackedLinear(block.mlp.fc2, getattr(block.ls2, "gamma", 1.0), dtype)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = self.mix.added_to(x.contiguous(), attend(qkv).transpose(1, 2).flatten(2))
        return self.narrow.added_to(x, self.widen(self.norm2(x), "gelu"))


def attend(qkv: Tensor) -> Tensor:
    """Attention over [3, n, heads, tokens, width], whose queries are scaled already.

    Without AMX, torch's fused kernel takes twice as long in bf16 as these products.
    """
    if qkv.dtype != torch.bfloat16 or qkv.shape[3] > MOST_TOKENS_IN_ONE_TABLE or torch.cpu._is_amx_tile_supported():
        return functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], scale=1.0)
    queries, keys, values = qkv.contiguous().flatten(1, 2)
    # The second product takes the largest logit off before it rounds, so those that count keep their precision.
    largest = (keys @ queries.mT).amax(dim=1).unsqueeze(2)
    weights = torch.baddbmm(largest, queries, keys.mT, beta=-1).exp_()
    return (weights @ values).div_(weights.sum(dim=2, keepdim=True)).view(qkv.shape[1:])


def _is_plain_block(module: Any) -> bool:
    if (type(module).__module__, type(module).__name__) != ("timm.models.vision_transformer", "Block"):
        return False
    weighted = {name.rpartition(".")[0] for name, _ in module.named_parameters()} - {"ls1", "ls2"}
    kinds = type(module.attn).__name__, type(module.mlp).__name__, type(module.mlp.act).__name__
    return weighted == PLAIN_BLOCK and kinds == ("Attention", "Mlp", "GELU") and _is_exact(module.mlp.act)


def _is_exact(gelu: nn.Module) -> bool:
    return getattr(gelu, "approximate", "none") == "none"


def _can_pack(weight: Tensor, dtype: torch.dtype) -> bool:
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return weight.is_cpu and is_x86 and (dtype == torch.float32 or onednn_has_bf16())


@torch.no_grad()
def packed_copy(backbone: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Having its weights in `dtype`, it is spared autocast's conversion of each in every call."""
    blocks = filter(_is_plain_block, backbone.modules()) if _can_pack(next(backbone.parameters()), dtype) else []
    # deepcopy takes what its memo holds in place of a copy.
    memo: dict[int, Any] = {id(block): _PackedBlock(block, dtype) for block in blocks}
    return copy.deepcopy(backbone, memo).eval().to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
