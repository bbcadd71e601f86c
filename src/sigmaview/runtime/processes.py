"""Running as one of several processes, as torchrun starts them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import distributed as dist

from sigmaview.errors import SigmaviewError

# A process that dies closes its sockets and is noticed at once. This bounds the wait for one that hangs.
DEFAULT_TIMEOUT_SECONDS = 3600
_joined = False


def rank() -> int:
    return dist.get_rank() if _joined else 0


def world_size() -> int:
    return dist.get_world_size() if _joined else 1


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Work together with the other processes of torchrun inside this block, and only there."""
    global _joined
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if _joined or "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1:
            yield
            return
        if not dist.is_initialized():
            timeout = timedelta(seconds=float(os.environ.get("SIGMAVIEW_TIMEOUT", DEFAULT_TIMEOUT_SECONDS)))
            dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timeout)
        _joined = True
        try:
            yield
        finally:
            _joined = False


def from_each[T](value: T) -> list[T]:
    """Return every process's value, in the order of their ranks."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_first[T](work: Callable[[], T], share: bool = True) -> T:
    """Do the work in the first process alone. The others wait, and get its refusal, its result if shared, or None."""
    global _joined
    outcome: Any = None
    if rank() == 0:
        joined, _joined = _joined, False
        try:
            outcome = work()
        except SigmaviewError as error:
            outcome = error
        finally:
            _joined = joined
    if world_size() > 1:
        sent = [outcome if share or isinstance(outcome, SigmaviewError) else None]
        dist.broadcast_object_list(sent)
        outcome = sent[0] if rank() else outcome
    if isinstance(outcome, SigmaviewError):
        raise outcome
    return outcome
