"""Options and output that the commands share."""

import json
import os
import tomllib
from typing import Annotated, Any

import typer

from sigmaview.errors import SigmaviewError
from sigmaview.runtime.console import printable

Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1 or mps.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that is not one of sigmaview's results.")]
ImagesArgument = Annotated[str, typer.Argument(metavar="IMAGES", help="A folder, CSV manifest, Parquet, tar or array.")]
FalseAlarms = Annotated[float, typer.Option(help="The share of normal images that may be flagged.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result alone, as JSON.")]


def show(result: dict[str, Any], as_json: bool, lines: list[str]) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(result, indent=1) if as_json else "\n".join(map(printable, lines)))


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Read KEY=VALUE pairs. A value is TOML where it can be, and text otherwise."""
    settings = {}
    for assignment in assignments or []:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise SigmaviewError(f"--set takes KEY=VALUE, such as beta=0.01, not {assignment!r:.80}.")
        try:
            settings[name] = tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            settings[name] = text
    return settings
