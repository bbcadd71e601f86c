"""Attention for training on a CPU."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sigmaview.kernels.packed import HAS_AMX
from sigmaview.runtime.device import is_eager_cpu

LARGEST_SIDE = 224  # plain attention keeps a table of tokens times tokens for the backward pass


def training_attention(images: Tensor, bf16: bool) -> AbstractContextManager[object]:
    """Without AMX, the fused kernel's backward pass in bf16 takes a third of a transformer's step."""
    is_slow = bf16 and is_eager_cpu(images) and not HAS_AMX and images.shape[-1] <= LARGEST_SIDE
    return sdpa_kernel(SDPBackend.MATH) if is_slow else nullcontext()
