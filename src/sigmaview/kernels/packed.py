"""An inference-only copy of a backbone, with its weights prepacked for oneDNN."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sigmaview.kernels.precision import onednn_has_bf16
from sigmaview.runtime.device import memory_format

HAS_AMX = torch.cpu._is_amx_tile_supported()
# The logits of all heads outgrow the cache beyond the first, and those of one head beyond the second.
MOST_TOKENS_IN_ONE_TABLE, MOST_TOKENS = 600, 2000
# Softmax subtracts the largest logit. Above this, its bf16 rounding error is too large for that.
LARGEST_LOGIT = 1024
SAMPLE_STEP, LARGEST_SHIFT_ERROR = 16, 8
PLAIN_MODULE = "timm.models.vision_transformer"
PLAIN_BLOCK = {"norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"}


class _PackedLinear:
    """A linear layer whose outputs are multiplied by `scale`, fused with an activation or a residual sum."""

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

    Without AMX, torch's fused kernel takes twice as long in bf16 as these matmuls.
    """
    if qkv.dtype != torch.bfloat16 or HAS_AMX or qkv.shape[3] > MOST_TOKENS:
        return functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], scale=1.0)
    attention = _attend_by_matmuls if qkv.shape[3] <= MOST_TOKENS_IN_ONE_TABLE else _attend_head_by_head
    return attention(*qkv.contiguous().flatten(1, 2)).view(qkv.shape[1:])


def _attend_head_by_head(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Softmax allows any shift of a row, so a sample's largest logit will do, unless the sums show it was far off."""
    shift = torch.maximum((keys[:, ::SAMPLE_STEP] @ queries.mT).amax(dim=1), (queries * keys).sum(dim=2))
    # Further columns put the shift into the first matmul, and the sums into the second. oneDNN wants an even width.
    shifted = torch.cat([queries, -shift[..., None].expand(-1, -1, 2) / 2], dim=2)
    wide_keys, wide_values = (functional.pad(each, (0, 2), value=1.0) for each in (keys, values))
    table, mixed = queries.new_empty(keys.shape[1], keys.shape[1]), torch.empty_like(wide_values)
    for query, key, value, out in zip(shifted, wide_keys.mT.contiguous(), wide_values, mixed, strict=True):
        torch.mm(torch.mm(query, key, out=table).exp_(), value, out=out)
    result, far_off = mixed[..., :-2] / mixed[..., -1:], ~(mixed[..., -1].log().abs() < LARGEST_SHIFT_ERROR)
    for head in far_off.any(dim=1).nonzero()[:, 0].tolist():
        rows = far_off[head]
        result[head, rows] = ((queries[head, rows].float() @ keys[head].float().T).softmax(dim=1)).to(values) @ values[
            head
        ]
    return result


def _attend_by_matmuls(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    largest = (keys @ queries.mT).amax(dim=1).unsqueeze(2)
    if not (largest.abs() < LARGEST_LOGIT).all():
        return functional.scaled_dot_product_attention(queries, keys, values, scale=1.0)
    # baddbmm subtracts the largest logit before it rounds to bf16, so the large logits stay precise.
    weights = torch.baddbmm(largest, queries, keys.mT, beta=-1).exp_()
    return (weights @ values).div_(weights.sum(dim=2, keepdim=True))


def _is_plain_block(block: Any) -> bool:
    if (type(block).__module__, type(block).__name__) != (PLAIN_MODULE, "Block"):
        return False
    weighted = {name.rpartition(".")[0] for name, _ in block.named_parameters()} - {"ls1", "ls2"}
    kinds = type(block.attn).__name__, type(block.mlp).__name__, type(block.mlp.act).__name__
    is_exact = getattr(block.mlp.act, "approximate", "none") == "none"
    return weighted == PLAIN_BLOCK and kinds == ("Attention", "Mlp", "GELU") and is_exact


def _tensors(backbone: nn.Module) -> list[Tensor]:
    return [*backbone.parameters(), *backbone.buffers()]


def _packable_blocks(backbone: nn.Module, dtype: torch.dtype) -> list[nn.Module]:
    net: Any = getattr(backbone, "net", None)
    is_x86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    has_kernels = is_x86 and _tensors(backbone)[0].is_cpu and (dtype == torch.float32 or onednn_has_bf16())
    # Other transformers use the same block, but may hand it a mask.
    return list(filter(_is_plain_block, net.blocks)) if has_kernels and type(net).__module__ == PLAIN_MODULE else []


@torch.no_grad()
def for_inference(backbone: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a packed copy with its weights in `dtype`, or the backbone itself where a copy would gain nothing."""
    # deepcopy substitutes the objects in its memo, so the packed blocks replace the plain ones.
    memo: dict[int, Any] = {id(block): _PackedBlock(block, dtype) for block in _packable_blocks(backbone, dtype)}
    if not memo and dtype == torch.float32:
        return backbone
    layout = memory_format(_tensors(backbone)[0].device)
    return copy.deepcopy(backbone, memo).eval().to(dtype, memory_format=layout)  # type: ignore[call-overload]


def weights_state(backbone: nn.Module) -> list:
    """A cheap fingerprint. It samples values, since fused optimisers and `.data` bump no version counter."""
    weights = _tensors(backbone)
    corners = torch.stack([each.detach()[(0,) * each.ndim] for each in weights if each.numel()])
    return [*corners.tolist(), *((id(each), each.is_inference() or each._version) for each in weights)]
