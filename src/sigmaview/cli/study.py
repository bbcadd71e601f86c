"""`sigmaview study`: grids of settings and seeds, and their report."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from sigmaview.cli.common import Device, Json, parse_settings, show
from sigmaview.errors import SigmaviewError
from sigmaview.runtime.allocator import keeping_freed_memory

app = typer.Typer(help="Repeat the paper's experiments, or run a grid of your own.", no_args_is_help=True)

STUDIES = "A TOML file, or paper, small, imagenet, ood, prior, beta, draws or information."
ROLES = "Images for a role: train, test, foreign (repeat it), foreign.NAME, NAME.train, NAME.test."


def _parts(text: str, pattern: str, option: str, example: str) -> tuple[str, str]:
    if not (found := re.fullmatch(pattern, text, re.DOTALL)):
        raise SigmaviewError(f"Cannot understand {option} {text}. Write it as in {option} {example}.")
    return found[1], found[2]


@app.command()
@keeping_freed_memory()
def run(
    study: Annotated[str, typer.Argument(metavar="STUDY", help=STUDIES)],
    out: Annotated[Path, typer.Option("--out", "-o", help="The study's folder. Studies may share one.")],
    data: Annotated[list[str] | None, typer.Option(metavar="ROLE=PATH", help=ROLES)] = None,
    limit: Annotated[list[str] | None, typer.Option(metavar="ROLE=N", help="Cap a role's images, or all.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting, seeds, recipe or EVALUATION.OPTION."),
    ] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run every Nth cell, from the Ith.")] = "1/1",
    minutes: Annotated[float | None, typer.Option(min=0, help="Save and stop after this long.")] = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Train and evaluate the cells that are not done yet."""
    roles = [_parts(text, r"([\w.-]+)=(.+)", "--data", "train=photos/") for text in data or []]
    limits = [_parts(text, r"([\w.-]+)=([1-9]\d*)", "--limit", "train=2000") for text in limit or []]
    place, shards = _parts(shard, r"(\d+)/(\d+)", "--shard", "1/4")

    from sigmaview.study.running import run_study

    result = run_study(
        study,
        out,
        roles,
        overrides=parse_settings(settings or []),
        limits={role: int(count) for role, count in limits},
        shard=(int(place), int(shards)),
        minutes=math.inf if minutes is None else minutes,
        device=device,
    )
    done = f"{result['cells'] - result['left']} of {result['cells']} cells are done, {result['done_now']} of them now."
    onward = "The same command continues the study." if result["left"] else f"Next: sigmaview study report {out}"
    show(result, as_json, [done, onward])


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Study folders, whose results are merged.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="Where to write; by default the first DIR.")] = None,
    as_json: Json = False,
) -> None:
    """Draw the tables and figures from the result files. The weights are not needed."""
    from sigmaview.study.reporting import write_report

    result = write_report(folders, out)
    lines = [f"Wrote {result['report']} from {result['results']} results, with report.md, tables/ and figures/."]
    if result["setups"] > 1:
        lines.append(f"They come from {result['setups']} setups with different settings or data, shown apart.")
    show(result, as_json, lines)
