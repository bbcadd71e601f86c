"""`sigmaview eval`: the paper's evaluation protocols, and the measures of an inspection."""

from pathlib import Path
from typing import Annotated, Any

import typer

import sigmaview
from sigmaview.cli.common import Device, FalseAlarms, Json, Overwrite, show
from sigmaview.runtime.allocator import keeping_freed_memory

app = typer.Typer(help="Measure a model with the paper's protocols, or on labelled defects.", no_args_is_help=True)

ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A model's folder.")]
Train = Annotated[str, typer.Option(help="Labelled training images.")]
Test = Annotated[str, typer.Option(help="Labelled test images.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Fixes the splits and the order of the batches.")]
Epochs = Annotated[int, typer.Option(help="The length of the schedule.")]
Rate = Annotated[float, typer.Option(help="The linear layer's first learning rate.")]


def _show_accuracy(result: dict[str, Any], as_json: bool) -> None:
    images = result["images"]
    lines = [
        f"Top-1 {result['top1']:.2%}, top-5 {result['top5']:.2%} "
        f"on {images['test']:,} test images, with {images['train']:,} labelled ones."
    ]
    if "epochs" in result:
        lines.append(f"The probe is that of epoch {result['epochs']}.")
    show(result, as_json, lines)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


@app.command()
def knn(
    model: ModelFolder,
    train: Train,
    test: Test,
    neighbours: Annotated[int, typer.Option(help="How many training images vote.")] = 20,
    temperature: Annotated[float, typer.Option(help="A vote weighs exp(cosine / temperature).")] = 0.07,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Accuracy of a weighted vote among the nearest training images."""
    loaded = sigmaview.load(model, device=device)
    _show_accuracy(sigmaview.evaluate.knn(loaded, train, test, neighbours=neighbours, temperature=temperature), as_json)


@app.command()
def linear(
    model: ModelFolder,
    train: Train,
    test: Test,
    epochs: Epochs = 100,
    batch_size: Annotated[int | None, typer.Option(help="By default 512, or a sixteenth of a small set.")] = None,
    lr: Rate = 1e-2,
    validation: Annotated[float, typer.Option(help="The share that chooses the epoch; 0 takes the last.")] = 0.2,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Accuracy of a linear layer on frozen embeddings. On other data, this is the transfer protocol."""
    options = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "validation": validation}
    loaded = sigmaview.load(model, device=device)
    _show_accuracy(sigmaview.evaluate.linear(loaded, train, test, seed=seed, **options), as_json)


@app.command()
@keeping_freed_memory()
def finetune(
    model: ModelFolder,
    train: Train,
    test: Test,
    labels: Annotated[str, typer.Option(help="The labelled share of each class, or a list of file names.")] = "0.01",
    epochs: Epochs = 50,
    batch_size: Annotated[int, typer.Option(help="The most images in a step.")] = 256,
    lr: Rate = 1e-3,
    backbone_lr: Annotated[float, typer.Option(help="The network's first learning rate.")] = 1e-4,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """Accuracy after fine-tuning a copy of the whole network on a few labels."""
    try:
        chosen: float | Path = float(labels)
    except ValueError:
        chosen = Path(labels)
    options = {"epochs": epochs, "batch_size": batch_size, "lr": lr, "backbone_lr": backbone_lr}
    loaded = sigmaview.load(model, device=device)
    _show_accuracy(sigmaview.evaluate.finetune(loaded, train, test, chosen, seed=seed, **options), as_json)


@app.command()
def inspection(
    model: ModelFolder,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="With test/good, test/DEFECT, ground_truth/.")],
    false_alarms: FalseAlarms = 0.05,
    report: Annotated[Path | None, typer.Option(help="An .html page with the curves and the worst mistakes.")] = None,
    device: Device = "cpu",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Defects caught and missed, false alarms, AUROC and, with masks, how well defects are located."""
    from sigmaview.jobs.inspection import measure_to_page, sentences, tables
    from sigmaview.runtime.console import listed

    result = measure_to_page(sigmaview.load(model, device=device), folder, false_alarms, report, overwrite)
    lines = [*sentences(result), *(line for rows in tables(result) for line in ["", *_aligned(rows)])]
    mistakes = {"Missed": result["misses"], "Flagged, though good": result["flagged_good"]}
    show(result, as_json, [*lines, "", *(f"{title}: {listed(ids)}." for title, ids in mistakes.items() if ids)])


@app.command()
def ood(
    model: ModelFolder,
    test: Annotated[str, typer.Option(help="Normal images that the model has not seen.")],
    foreign: Annotated[list[str], typer.Option(help="A set of foreign images. Repeat it for more.")],
    train: Annotated[str | None, typer.Option(help="Labelled images, for the detectors that need labels.")] = None,
    detector: Annotated[list[str] | None, typer.Option(help="Only this detector. Repeat it for more.")] = None,
    odin_epsilon: Annotated[float, typer.Option(help="ODIN's step, for pixels from 0 to 1.")] = 0.0014,
    odin_temperature: Annotated[float, typer.Option(help="ODIN's temperature.")] = 1000.0,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """AUROC and FPR95 of each detector on each foreign set."""
    options = {"detectors": detector or (), "odin_epsilon": odin_epsilon, "odin_temperature": odin_temperature}
    result = sigmaview.evaluate.ood(sigmaview.load(model, device=device), test, foreign, train, seed=seed, **options)
    rows = [["AUROC / FPR95", *result["images"]["foreign"], "mean"]]
    for name, found in result["detectors"].items():
        aurocs, rates = ([*found[metric].values(), found[f"mean_{metric}"]] for metric in ("auroc", "fpr95"))
        rows.append([name, *map("{:.3f} / {:.3f}".format, aurocs, rates)])
    meaning = "FPR95 is the share of foreign images accepted when 95% of normal ones are."
    show(result, as_json, [*_aligned(rows), meaning])


@app.command()
def uncertainty(
    model: ModelFolder,
    train: Train,
    test: Test,
    column: Annotated[str | None, typer.Option(help="A test column to rank against; human_entropy if present.")] = None,
    degraded: Annotated[int, typer.Option(help="How many test images to degrade.")] = 1000,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: Json = False,
) -> None:
    """How uncertainty and sigma relate to mistakes, to degraded images and to a column of the test set."""
    loaded = sigmaview.load(model, device=device)
    result = sigmaview.evaluate.uncertainty(loaded, train, test, seed=seed, column=column, degraded=degraded)
    columns = [
        {
            "Mean where the probe is right": found["right"],
            "Mean where it is wrong": found["wrong"],
            "AUROC for its errors": found["error_auroc"],
            "R-AUROC": found["r_auroc"],
            **{f"Share that rises under {kind}": share for kind, share in found["rises_under"].items()},
            **({f"Rank correlation with {result['column']}": found["rank_correlation"]} if result["column"] else {}),
        }
        for found in result["measures"].values()
    ]
    rows = [[name, *("-" if each[name] is None else f"{each[name]:.4f}" for each in columns)] for name in columns[0]]
    show(result, as_json, _aligned([["", *result["measures"]], *rows]))
