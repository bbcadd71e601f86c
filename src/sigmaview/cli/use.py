"""The commands that use a fitted model."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

import sigmaview
from sigmaview.cli.common import Device, FalseAlarms, ImagesArgument, Json, Overwrite, show
from sigmaview.errors import SigmaviewError

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that `fit` wrote.")]
Detector = Annotated[str, typer.Option(help="default, mahalanobis, knn, sigma_mean or sigma_std.")]
Precision = Annotated[str | None, typer.Option(help="auto, bf16 or fp32, in place of the model's own.")]


def score(
    folder: ModelArgument,
    images: Annotated[list[str], typer.Argument(metavar="IMAGES...", help="Images, folders, manifests or shards.")],
    out: Annotated[str, typer.Option("-o", "--out", help="A .csv, .parquet or .jsonl file; - prints JSON Lines.")],
    false_alarms: FalseAlarms = 0.05,
    detector: Detector = "default",
    report: Annotated[Path | None, typer.Option(help="An .html report to write too.")] = None,
    maps: Annotated[Path | None, typer.Option(help="A folder for each image's map, mask and boxes.")] = None,
    fail: Annotated[bool, typer.Option("--fail-on-flagged", help="Exit with 1 if any image is foreign.")] = False,
    references: Annotated[str | None, typer.Option(help="The images of `fit`, for the report, if they moved.")] = None,
    device: Device = "cpu",
    precision: Precision = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Give each image a score, a p-value, a verdict and an uncertainty."""
    from sigmaview.data import open_images
    from sigmaview.data.sources.joined import open_several
    from sigmaview.jobs.score import score_to_files
    from sigmaview.runtime.processes import process_group

    source, known = open_several(images), open_images(references) if references else None
    model, file = sigmaview.load(folder, device, precision), None if out == "-" else Path(out)
    with process_group(model.device):
        summary, lines = score_to_files(
            model.scorer, source, file, false_alarms, detector, report, known, overwrite, maps
        )
    with contextlib.redirect_stdout(sys.stdout if file else sys.stderr):
        show(dataclasses.asdict(summary), as_json, lines)
    if fail and (summary.flagged or summary.unreadable):
        raise typer.Exit(1)


def embed(
    folder: ModelArgument,
    images: ImagesArgument,
    out: Annotated[Path, typer.Option("-o", "--out", help="The .parquet or .npz file to write.")],
    device: Device = "cpu",
    precision: Precision = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write each image's embedding, uncertainty and, where the model has one, posterior."""
    from sigmaview.data import open_images
    from sigmaview.jobs.score import embed_to_file
    from sigmaview.runtime.processes import process_group

    source, model = open_images(images), sigmaview.load(folder, device, precision)
    with process_group(model.device):
        embed_to_file(model.scorer, source, out, overwrite)
    count = len(source)
    show({"images": count, "embedding_width": model.network.width}, as_json, [f"Wrote {count:,} rows to {out}."])


def similar(
    folder: ModelArgument,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...", help="The images to find the likes of.")],
    among: Annotated[str, typer.Option("--in", help="Images, or a file that `embed` wrote with this model.")],
    count: Annotated[int, typer.Option("-k", "--count", help="How many to list for each.")] = 10,
    out: Annotated[Path | None, typer.Option("-o", "--out", help="A .csv file to write too.")] = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """List the images that are most like the given ones."""
    from sigmaview.data.sources.joined import open_several
    from sigmaview.jobs.outputs import check_outputs, writing
    from sigmaview.jobs.result_files import write_columns
    from sigmaview.model.results import as_rows

    source = open_several(images)
    if out and out.exists() and Path(among).exists() and out.samefile(among):
        raise sigmaview.SigmaviewError(
            f"{out} is part of the input, and writing would destroy it. Choose another name."
        )
    check_outputs({out: (".csv",)} if out else {}, [source], overwrite)
    found = sigmaview.load(folder, device).similar(source, among, count)
    if out:
        with writing(out) as (scratch,):
            write_columns([found], scratch, ".csv")
    rows, lines = as_rows(found), []
    for row in rows:
        lines += [f"Like {row['query']}:"] * (row["rank"] == 1) + [f"  {row['similarity']:.3f}  {row['id']}"]
    show({"similar": rows}, as_json, lines)


def calibrate(
    folder: ModelArgument,
    images: ImagesArgument,
    force: Annotated[
        bool, typer.Option("--force", help="Keep odd images, and accept a set that blinds the model.")
    ] = False,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Set a new threshold from images known to be normal."""
    from sigmaview.model.card import verdict_lines

    model = sigmaview.load(folder, device)
    model.calibrate(images, force)
    show(model.info(), as_json, verdict_lines(model.scorer))


def update(
    folder: ModelArgument,
    good: Annotated[list[str] | None, typer.Option(help="Good images that were flagged. Repeat it for more.")] = None,
    bad: Annotated[list[str] | None, typer.Option(help="Images of real defects. Repeat it for more.")] = None,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Feed mistakes back, without the original images."""
    from sigmaview.data.sources.joined import open_several

    model = sigmaview.load(folder, device)
    earlier = len(model.scorer.changes)
    model.update(*(open_several(each) if each else None for each in (good, bad)))
    lines = [f"Saved the {change}. `sigmaview undo` takes it back." for change in model.scorer.changes[earlier:]]
    show(model.info(), as_json, lines)


def undo(folder: ModelArgument, as_json: Json = False) -> None:
    """Take back the last update or calibrate."""
    model = sigmaview.load(folder)
    changes = model.scorer.changes
    model.undo()
    show(model.info(), as_json, [f"Took back the {changes[-1]}."])


def export(
    folder: ModelArgument,
    out: Annotated[Path, typer.Option("-o", "--out", help="The .onnx file to write, or the backbone's folder.")],
    backbone: Annotated[bool, typer.Option("--backbone", help="Write only the backbone, for timm.")] = False,
    false_alarms: FalseAlarms = 0.05,
    detector: Detector = "default",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write one ONNX file that gives embedding, uncertainty, score, verdict and map; or the backbone alone."""
    from sigmaview.jobs.outputs import check_outputs, writing
    from sigmaview.model.export import onnx_bytes

    model = sigmaview.load(folder)
    if backbone:
        model.export_backbone(out, overwrite)
        opening = f"timm.create_model({f'local-dir:{out}'!r}, pretrained=True)"
        show({"size": model.config.side}, as_json, [f"Wrote {out}. Open it with {opening}."])
        return
    if not out.suffix:
        raise SigmaviewError(f"Cannot write {out}: its name must end in .onnx. For a folder for timm, add --backbone.")
    check_outputs({out: (".onnx",)}, [], overwrite)
    with writing(out) as (scratch,):
        scratch.write_bytes(onnx_bytes(model.scorer, detector, false_alarms))
    height, width = model.info()["frame"]
    result = {"size": max(height, width), "height": height, "width": width}
    show(result, as_json, [f"Wrote {out}. It takes uint8 RGB images of any size, as [batch, height, width, 3]."])


def info(folder: ModelArgument, as_json: Json = False) -> None:
    """Describe a model."""
    model = sigmaview.load(folder)
    show(model.info(), as_json, model.summary())
