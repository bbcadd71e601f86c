"""Which device to use, and what it can do."""

import os
import platform
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from sigmaview.errors import SigmaviewError
from sigmaview.runtime.console import note

CPU = torch.device("cpu")
_float32_lock, _float32_users, _float32_undo = threading.Lock(), 0, ExitStack()


def find_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise SigmaviewError(f"{name!r} is not the name of a device. Use cpu, cuda, cuda:N or mps.") from None
    try:
        if device.type in ("cuda", "mps") and not getattr(torch.backends, device.type).is_built():
            raise RuntimeError(f"torch {torch.__version__} was built without {device.type.upper()}")
        if device.type == "cuda":
            current, count = torch.cuda.current_device(), torch.cuda.device_count()
            if device.index is None:
                device = torch.device("cuda", int(os.environ.get("LOCAL_RANK") or current))
            if device.index >= count:
                raise RuntimeError(f"the last visible GPU is cuda:{count - 1}")
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise SigmaviewError(f"The device {str(device)!r} is not available: {cause}. Use --device cpu.") from None
    return device


def gpu_hint(device: torch.device) -> str | None:
    """Say how to use a GPU that stands idle. `device_count` asks NVML, where `is_available` would initialise CUDA."""
    if device.type != "cpu":
        return None
    name = "cuda" if torch.cuda.device_count() else "mps" if torch.backends.mps.is_available() else None
    return name and f"Running on the CPU. To use this machine's GPU, add --device {name} (GPU paths are untried)."


@cache
def note_idle_gpu(device: torch.device) -> None:
    if hint := gpu_hint(device):
        note(hint)


def memory_format(device: torch.device) -> torch.memory_format:
    """Channels-last is faster, but on MPS its BatchNorm gives wrong gradients (pytorch/pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


@contextmanager
def true_float32() -> Iterator[None]:
    """Keep TF32 out of convolutions and matmuls. The settings are global, so the last thread out restores them."""
    global _float32_users
    with _float32_lock:
        if not _float32_users:
            _switch_off_tf32(_float32_undo)
        _float32_users += 1
    try:
        yield
    finally:
        with _float32_lock:
            _float32_users -= 1
            if not _float32_users:
                _float32_undo.close()


def _switch_off_tf32(undo: ExitStack) -> None:
    backends: Any = torch.backends
    operators = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn
    for operator in operators:
        undo.callback(_restore_precision, operator, operator.fp32_precision)
    # torch's old flags raise when they disagree with the new ones, and torch.compile and torch.export read them.
    # So they are switched too, unless they raise already because the host uses the new ones.
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = False
    for operator in operators:
        operator.fp32_precision = "ieee"


def _restore_precision(operator: Any, precision: str) -> None:
    operator.fp32_precision = "none"  # a value that was inherited stays inherited
    if operator.fp32_precision != precision:
        operator.fp32_precision = precision


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def is_eager_cpu(tensor: torch.Tensor) -> bool:
    """Whether code may branch on values. On a GPU that would wait for the device, and it would split a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def detector_device(device: torch.device) -> torch.device:
    """Detectors use float64, which Apple's MPS lacks."""
    return CPU if device.type == "mps" else device


def describe_hardware(device: torch.device, bf16: bool) -> dict[str, Any]:
    name = platform.machine()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        with suppress(OSError, IndexError):
            name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return {"device": device.type, "name": name, "threads": torch.get_num_threads(), "bf16": bf16}
