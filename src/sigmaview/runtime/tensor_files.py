"""Safetensors files that carry a text and a checksum, and versioned JSON records. Reading one runs no code."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from sigmaview.config import first_problem
from sigmaview.errors import SigmaviewError, cause_of, explained_shortages

MALFORMED = RuntimeError, ValueError, AttributeError, LookupError, TypeError, AssertionError, ArithmeticError


def damaged(path: Path, cause: object) -> SigmaviewError:
    return SigmaviewError(f"{path} is damaged ({cause_of(cause)}). Restore it from a copy, or fit again.")


@contextmanager
def damaged_on_failure(path: Path) -> Iterator[None]:
    """Report an error in the block as damage to the file, unless memory ran out or torch lacks an operator."""
    try:
        with explained_shortages():
            yield
    except NotImplementedError as error:
        raise SigmaviewError(f"{path} cannot be opened here: {cause_of(error)}.") from None
    except ValidationError as error:
        raise damaged(path, first_problem(error)) from None
    except (SafetensorError, *MALFORMED) as error:
        raise damaged(path, error) from None


def versioned_fields(text: str | bytes, newest: int, path: Path) -> dict[str, Any]:
    with damaged_on_failure(path):
        fields = json.loads(text)
        if (version := fields["format_version"]) > newest:
            raise SigmaviewError(
                f"{path} has format version {version}, and this sigmaview reads up to {newest}. Upgrade it."
            )
        if version not in range(1, newest + 1):
            raise ValueError("it has no known format version")
    return fields


def record_text(record: Any) -> str:
    return TypeAdapter(type(record)).dump_json(record, indent=1).decode()


def packed(tensors: Mapping[str, Tensor], text: str = "") -> bytes:
    """Return the file's content. Python writes it, so that a full disk is an OSError like any other."""
    plain = {name: values.detach().to("cpu", copy=True).contiguous() for name, values in tensors.items()}
    return save(plain, {"record": text, "crc32": checksum(plain, text)})


def write_large(path: Path, tensors: dict[str, Tensor], text: str) -> None:
    """Write separate, contiguous tensors on the CPU without the three copies that `packed` makes."""
    try:
        save_file(tensors, path, {"record": text, "crc32": checksum(tensors, text)})
    except SafetensorError as error:
        raise OSError(cause_of(error)) from None


def read_text_only(path: Path) -> str:
    with _opened(path) as opened:
        return opened.metadata()["record"]


def read_with_text(path: Path) -> tuple[dict[str, Tensor], str]:
    with _opened(path) as opened:
        # Copied, so that a later change to the file cannot reach a loaded model.
        tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
        text = opened.metadata()["record"]
        if opened.metadata()["crc32"] != checksum(tensors, text):
            raise ValueError("its checksum is wrong")
    return tensors, text


def check_plain_file(path: Path) -> None:
    """A link could lead outside the folder, and a pipe could hang the reader."""
    if path.is_symlink():
        raise damaged(path, "it is a link; copy the file itself into the folder")
    if not path.is_file():
        raise damaged(path, "it is missing")
    path.open("rb").close()  # raises PermissionError, which safetensors would report as a missing file


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    check_plain_file(path)
    with damaged_on_failure(path), safe_open(path, "pt") as opened:
        yield opened


def checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    crc = zlib.crc32(text.encode())
    for name, values in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {values.dtype} {list(values.shape)}".encode(), crc)
        if values.numel():
            crc = zlib.crc32(values.reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"
