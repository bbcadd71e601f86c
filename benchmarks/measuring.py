"""Timing, and result files that say where their figures came from."""

import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import torch

from sigmaview.kernels.precision import uses_bf16
from sigmaview.runtime.device import CPU, describe_hardware
from sigmaview.runtime.files import replacing

RESULTS = Path(__file__).parent / "results"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()  # macOS has no affinity
FIVE_SETS = ("textures", "tinyimagenet_crop", "tinyimagenet_resize", "places_crop", "places_resize")


def seconds(work, device=CPU):
    def now():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif device.type == "mps":
            torch.mps.synchronize()
        return time.perf_counter()

    start = now()
    work()
    return now() - start


def median_seconds(contenders, rounds=5):
    """Time each function after a warm-up, in turns, so that a drift of the machine's speed touches all alike."""
    taken = [[seconds(work) for work in contenders.values()] for _ in range(rounds + 1)][1:]
    return dict(zip(contenders, map(statistics.median, zip(*taken, strict=True)), strict=True))


def _versions():
    versions = {"python": platform.python_version()}
    for name in ("torch", "timm", "pillow", "lightly", "scikit-learn"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _commit():
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return None


def by_precision(name):
    """Keep the results of a CPU without bf16 apart."""
    return name if uses_bf16(CPU) else f"{name}-without-bf16"


def save(name, figures, data, device=CPU, folder=RESULTS):
    hardware = describe_hardware(device, uses_bf16(device))
    record = {"hardware": hardware, "versions": _versions(), "commit": _commit(), "data": data}
    figures = json.loads(json.dumps(figures, default=float), parse_float=lambda text: float(f"{float(text):.4g}"))
    with replacing(folder / f"{name}.json") as scratch:
        scratch.write_text(json.dumps(record | figures, indent=1) + "\n")
    print(name, json.dumps(figures), flush=True)
