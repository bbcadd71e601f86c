"""The descriptions that an audit keeps in its folder, so that the next one reads only what changed."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from sigmaview.errors import SigmaviewError
from sigmaview.runtime import tensor_files
from sigmaview.runtime.files import replacing

FORMAT = 1  # raise it when a description changes
MARK = "sigmaview audit"
Table = dict[str, Tensor]


def read_header(path: Path) -> dict[str, str]:
    """Return nothing for a file that is missing, damaged or not an audit's."""
    with suppress(SigmaviewError, ValueError, AttributeError):
        if (header := json.loads(tensor_files.read_text_only(path))).get("kind") == MARK:
            return header
    return {}


class Memo:
    """Rows of descriptions by key. `signature` names all that they depend on besides the image."""

    KEY_BYTES = 16

    def __init__(self, signature: str, path: Path | None = None) -> None:
        self.signature = f"{FORMAT} {signature}"
        self._parts: list[Table] = []
        self._rows: dict[bytes, int] = {}
        self._used: set[bytes] = set()
        self._count = 0
        if path is not None and read_header(path).get("signature") == self.signature:
            with suppress(SigmaviewError):  # a damaged file costs only time
                table = tensor_files.read_with_text(path)[0]
                self.add([key.tobytes() for key in table.pop("key").numpy()], table)

    def __contains__(self, key: bytes) -> bool:
        return key in self._rows

    def add(self, keys: Sequence[bytes], table: Table) -> None:
        self._parts.append(table)
        self._count += len(keys)
        self._rows |= zip(keys, range(self._count - len(keys), self._count), strict=True)

    def table(self, keys: Sequence[bytes]) -> Table:
        self._used.update(keys)
        rows = self._places(keys)
        return {name: values[rows] for name, values in self._joined().items()}

    def change(self, keys: Sequence[bytes], name: str, values: Tensor) -> None:
        self._joined()[name][self._places(keys)] = values

    def save(self, path: Path, prune: bool, **notes: str) -> None:
        """`prune` drops the rows that this audit did not ask for."""
        keys = [key for key in self._rows if key in self._used or not prune]
        if not keys:
            return
        table = self.table(keys) | {
            "key": torch.frombuffer(bytearray().join(keys), dtype=torch.uint8).view(len(keys), -1)
        }
        with replacing(path.resolve()) as scratch:
            header = {"kind": MARK, "signature": self.signature, **notes}
            tensor_files.write_large(scratch, table, json.dumps(header))

    def _places(self, keys: Sequence[bytes]) -> Tensor:
        return torch.tensor([self._rows[key] for key in keys], dtype=torch.long)

    def _joined(self) -> Table:
        if len(self._parts) > 1:
            self._parts = [{name: torch.cat([part[name] for part in self._parts]) for name in self._parts[0]}]
        return self._parts[0] if self._parts else {}
