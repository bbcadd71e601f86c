import threading
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn, mps

from sigmaview.errors import SigmaviewError
from sigmaview.runtime.device import CPU, find_device, gpu_hint, true_float32

HOSTS = {
    "untouched": lambda: None,
    "old, on": partial(setattr, cuda.matmul, "allow_tf32", True),
    "old, off": partial(setattr, cudnn, "allow_tf32", False),
    "old, medium": partial(torch.set_float32_matmul_precision, "medium"),
    "new, everywhere": partial(setattr, torch.backends, "fp32_precision", "tf32"),
    "new, matmul": partial(setattr, cuda.matmul, "fp32_precision", "tf32"),
    "new, convolution": partial(setattr, cudnn.conv, "fp32_precision", "ieee"),
}


def settings():
    """Every flag that can be read. An old one raises once it disagrees with the new ones."""
    found = {"matmul": cuda.matmul, "conv": cudnn.conv, "rnn": cudnn.rnn, "cpu": mkldnn.matmul}
    found = {name: operator.fp32_precision for name, operator in found.items()}
    for name, backend in {"old matmul": cuda.matmul, "old cudnn": cudnn}.items():
        with suppress(RuntimeError):
            found[name] = backend.allow_tf32
    with suppress(RuntimeError):
        found["old precision"] = torch.get_float32_matmul_precision()
    return found


@pytest.fixture
def default_flags_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = True
    torch.backends.fp32_precision = cuda.matmul.fp32_precision = mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("host", HOSTS)
def test_true_float32_holds_whatever_the_host_has_set_and_restores_it(host, default_flags_afterwards):
    HOSTS[host]()
    before = settings()
    inside = true_float32()(settings)()
    assert inside["matmul"] == inside["conv"] == "ieee" and not inside.get("old matmul") and not inside.get("old cudnn")
    assert inside.keys() >= before.keys()
    with pytest.raises(ZeroDivisionError), true_float32():
        raise ZeroDivisionError
    assert settings() == before


def test_an_inherited_precision_is_still_inherited_afterwards(default_flags_afterwards):
    torch.backends.fp32_precision = "tf32"
    true_float32()(settings)()
    torch.backends.fp32_precision = "ieee"
    assert cuda.matmul.fp32_precision == "ieee"


def test_true_float32_holds_until_the_last_thread_leaves():
    before, entered, leave = settings(), threading.Event(), threading.Event()
    other = threading.Thread(target=true_float32()(lambda: (entered.set(), leave.wait(10))))
    with true_float32():
        other.start()
        entered.wait(10)
    meanwhile = settings()
    leave.set()
    other.join()
    assert meanwhile["conv"] == "ieee" and before["conv"] == "tf32" and settings() == before


def no_driver():
    raise RuntimeError("Found no NVIDIA driver on your system. Please check that you have\nan NVIDIA GPU.")


@pytest.mark.parametrize(
    ("name", "built", "current", "cause"),
    [
        ("gpu", True, int, "'gpu' is not the name of a device"),
        ("cuda", False, int, "built without CUDA"),
        ("mps", False, int, "built without MPS"),
        ("cuda", True, no_driver, ": Found no NVIDIA driver on your system. Use"),
        ("cuda:2", True, int, "the last visible GPU is cuda:1"),
        ("cuda", True, int, "'cuda:3' is not available: the last"),
    ],
)
def test_a_missing_device_is_refused_with_its_cause(monkeypatch, name, built, current, cause):
    monkeypatch.setenv("LOCAL_RANK", "3")
    for backend in (cuda, mps):
        monkeypatch.setattr(backend, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "current_device", current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(SigmaviewError, match=cause) as refusal:
        find_device(name)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("gpus", "apple", "advice"), [(1, False, "cuda"), (0, True, "mps"), (0, False, None)])
def test_the_hint_names_an_idle_gpu(monkeypatch, gpus, apple, advice):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "is_available", no_driver)
    monkeypatch.setattr(mps, "is_available", lambda: apple)
    assert f"--device {advice}" in gpu_hint(CPU) if advice else gpu_hint(CPU) is None
    assert gpu_hint(torch.device("cuda")) is None
