"""The commands that learn from images."""

from pathlib import Path
from typing import Annotated, Any

import typer

import sigmaview
from sigmaview.cli.common import Device, ImagesArgument, Json, Overwrite, parse_settings, show
from sigmaview.runtime.allocator import keeping_freed_memory

Recipe = Annotated[str, typer.Option(help="adapt, tune, scratch, paper-cifar10, paper-imagenet, or a TOML file.")]
Backbone = Annotated[
    str | None, typer.Option(help="A timm name, convnet, hf-hub:NAME, local-dir:FOLDER or a model's folder.")
]
Size = Annotated[int | None, typer.Option(help="The side of the network's input, in pixels.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="See `sigmaview settings`.")]


def _given(assignments: list[str] | None, **options: Any) -> dict[str, Any]:
    """Check the settings' names here, where one such as `device` could not be mistaken for an argument."""
    from sigmaview.config import Config, with_settings

    settings = {name: value for name, value in options.items() if value is not None} | parse_settings(assignments)
    with_settings(Config(), settings | {"recipe": "", "backbone": "convnet"})
    return settings


@keeping_freed_memory()
def demo(
    out: Annotated[Path, typer.Option("-o", "--out", help="The folder to write.")] = Path("sigmaview-demo"),
    device: Device = "cpu",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Train, score and report on small real images, offline."""
    from sigmaview.jobs.demo import run_demo

    shares, lines = run_demo(out, device, overwrite)
    show({"flagged": shares}, as_json, [*lines, f"Open {out / 'report.html'} to see them."])


@keeping_freed_memory()
def fit(
    images: ImagesArgument,
    out: Annotated[Path, typer.Option("-o", "--out", help="The model folder to write.")],
    recipe: Recipe = "adapt",
    loss: Annotated[str | None, typer.Option(help="barlow or vicreg.")] = None,
    space: Annotated[str | None, typer.Option(help="Where the Gaussian is: z, h or none.")] = None,
    backbone: Backbone = None,
    size: Size = None,
    detail: Annotated[int | None, typer.Option(help="The side of the closer look, in pixels; 0 for none.")] = None,
    region: Annotated[str | None, typer.Option(help="A mask image: white is inspected, black is ignored.")] = None,
    epochs: int | None = None,
    seed: int | None = None,
    device: Device = "cpu",
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint, if there is one.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model or an unfinished run.")] = False,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Learn what is normal from unlabelled images."""
    chosen = _given(
        assignments,
        recipe=recipe,
        loss=loss,
        space=space,
        backbone=backbone,
        size=size,
        detail=detail,
        epochs=epochs,
        seed=seed,
    )
    model = sigmaview.fit(images, out, device=device, region=region, resume=resume, overwrite=overwrite, **chosen)
    show(model.info(), as_json, [*model.summary(), f"Saved in {out}."])


def audit(
    images: ImagesArgument,
    out: Annotated[Path, typer.Option("-o", "--out", help="The folder to write.")],
    against: Annotated[str | None, typer.Option(help="A second set, in which a copy of an image is a leak.")] = None,
    model: Annotated[Path | None, typer.Option(help="A model of your own, to describe the images with.")] = None,
    false_alarms: Annotated[
        float | None, typer.Option(help="Call this share foreign, not those that stand apart.")
    ] = None,
    recipe: Recipe = "adapt",
    backbone: Backbone = None,
    size: Size = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Find the foreign, spoilt, repeated and wrongly labelled images of a set, and write a manifest of the rest."""
    chosen = _given(assignments, recipe=recipe, backbone=backbone, size=size)
    found = sigmaview.audit(
        images,
        out,
        against=against,
        model=model,
        false_alarms=false_alarms,
        device=device,
        overwrite=overwrite,
        **chosen,
    )
    ids = found.scores["id"]
    result = {
        "strangest": ids[found.strangest[:100]].tolist(),
        "uncertain": ids[found.uncertain[:100]].tolist(),
        "duplicates": [ids[rows].tolist() for rows in found.duplicates],
        "findings": {name: ids[rows].tolist() for name, rows in found.findings.items()},
    }
    show(
        result,
        as_json,
        [*found.summary, f"Open {out / 'report.html'} to review them. {out / 'clean.csv'} lists the rest."],
    )


def settings(recipe: Recipe = "adapt", as_json: Json = False) -> None:
    """List every setting, with its value in a recipe."""
    from sigmaview.config import flatten
    from sigmaview.recipes import make_config

    values = flatten(make_config(recipe))
    show(values, as_json, [f"{name:22}{'automatic' if value is None else value}" for name, value in values.items()])
