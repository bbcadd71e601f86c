"""Every command, from the command line and from Python: python benchmarks/interfaces.py DATA SIZE COUNT RECIPE

DATA holds cifar10, whose images are enlarged into files of SIZE. COUNT of them are fitted on, embedded, scored and
audited; the evaluations add a fifth as many test images and as many foreign ones. Run it on an idle machine.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime
from measuring import by_precision, save, seconds
from PIL import Image
from training_speed import write_photos

import sigmaview
from sigmaview import evaluate
from sigmaview.data import PixelRule, build_pool, open_images, read_batches, row_batches
from sigmaview.jobs.score import score_to_files
from sigmaview.model.export import onnx_bytes

SIZES = {"32px": (32, 32), "224px": (224, 224), "12mp": (4000, 3000)}
DISTINCT_LARGE_PHOTOS = 100  # further files are links to these, since 50,000 would fill 100 GB


def write_set(source, count, size, folder):
    """One folder a class, with as many images in each."""
    labels = np.array(source.labels or ["all"] * len(source))
    classes = np.unique(labels)
    for label in classes:
        (folder / label).mkdir(parents=True)
        wanted = count // len(classes)
        distinct = min(wanted, DISTINCT_LARGE_PHOTOS // len(classes)) if size == "12mp" else wanted
        pixels = build_pool(source.subset(np.flatnonzero(labels == label)[:distinct]), PixelRule(32)).pixels
        paths = write_photos(map(Image.fromarray, pixels), folder / label, SIZES[size], distinct)
        for number in range(distinct, wanted):
            os.link(paths[number % distinct], folder / label / f"{number:06}.jpg")


def tasks(recipe, epochs):
    """Map each task to its arguments on the command line, and to the same work in Python with the model loaded."""
    model = cache(partial(sigmaview.load, "model"))
    settings = {"recipe": recipe} | ({"epochs": epochs} if epochs else {})
    learning = " ".join(f"--set {name}={value}" for name, value in settings.items())
    labelled = "model --train train --test test"
    good, bad = (str(min(Path(folder).glob("*/*"))) for folder in ("test", "foreign"))

    def report():
        score_to_files(
            model().scorer, open_images("train"), Path("out.csv"), 0.05, "default", Path("r.html"), None, False
        )

    def run_exported():
        session, source = onnxruntime.InferenceSession("model.onnx"), open_images("train")
        for batch in read_batches(
            source, model().scorer.record.rule, row_batches(len(source), model().scorer.extractor.batch_size)
        ):
            session.run(None, {"images": batch.pixels})

    return model, {
        "fit": (f"fit train -o model {learning}", lambda: sigmaview.fit("train", "model", overwrite=True, **settings)),
        "embed": ("embed model train -o out.npz", lambda: model().embed("train")),
        "score": ("score model train -o out.csv", lambda: model().score("train")),
        "report": ("score model train -o out.csv --report report.html", report),
        "similar": (f"similar model {good} --in out.npz", lambda: model().similar(good, "out.npz")),
        # A second audit into the same folder would reuse the first one's features.
        "audit": (f"audit train -o audit {learning}", lambda: sigmaview.audit("train", "audit-2", **settings)),
        "knn": (f"eval knn {labelled}", lambda: evaluate.knn(model(), "train", "test")),
        "linear": (f"eval linear {labelled}", lambda: evaluate.linear(model(), "train", "test")),
        "finetune": (f"eval finetune {labelled}", lambda: evaluate.finetune(model(), "train", "test")),
        "ood": ("eval ood model --test test --foreign foreign", lambda: evaluate.ood(model(), "test", "foreign")),
        "uncertainty": (f"eval uncertainty {labelled}", lambda: evaluate.uncertainty(model(), "train", "test")),
        "export": ("export model -o model.onnx", lambda: Path("model.onnx").write_bytes(onnx_bytes(model().scorer))),
        "exported": (None, run_exported),
        "backbone": ("export model --backbone -o backbone", lambda: model().export_backbone("backbone", True)),
        # These change the model, so the command line has a copy of its own.
        "update": (f"update copy --good {good} --bad {bad}", lambda: model().update(good, bad)),
        "undo": ("undo copy", lambda: model().undo()),
        "calibrate": ("calibrate copy test --force", lambda: model().calibrate("test", force=True)),
    }


def measure(run):
    model, known = tasks(run.recipe, run.epochs)
    figures = {}
    for name in run.only or known:
        arguments, in_python = known[name]
        if name in ("backbone", "update", "undo") and run.recipe != "adapt":
            continue
        figures[name] = {}
        if arguments and "command" in run.through:
            command = [sys.executable, "-m", "sigmaview", *arguments.split()]
            figures[name]["command"] = seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))
        if "python" in run.through:
            # Each call decodes for itself, as the command had to.
            os.environ["SIGMAVIEW_CACHE"] = tempfile.mkdtemp(dir=Path.cwd())
            if name != "fit":
                model()
            figures[name]["python"] = seconds(in_python)
        if name == "fit":
            shutil.copytree("model", "copy")
        print(name, figures[name], flush=True)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("count", type=int, help="a multiple of 50")
    parser.add_argument("recipe")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--only", nargs="+", help="these tasks, from fit on")
    parser.add_argument("--through", nargs="+", choices=["command", "python"], default=["command", "python"])
    run = parser.parse_args()
    cifar = run.data.resolve() / "cifar10"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ |= {"SIGMAVIEW_QUIET": "1", "SIGMAVIEW_CACHE": scratch}
        write_set(open_images(cifar / "train"), run.count, run.size, Path("train"))
        write_set(open_images(cifar / "test"), run.count // 5, run.size, Path("test"))
        write_set(
            open_images(cifar / "foreign" / "cifar100.parquet"), min(run.count // 5, 2000), run.size, Path("foreign")
        )
        figures = {"epochs": run.epochs, "seconds": measure(run)}
    name = by_precision(f"interfaces-{run.size}-{run.count}-{run.recipe}")
    save(name, figures, "CIFAR-10 and CIFAR-100, enlarged into JPEG files")
