"""What `tune` gains: python benchmarks/tuning.py DATA [race] [choice] [verdict]

DATA holds eurosat, cifar10, flowers, steel and inspection. Run `race` on an idle machine.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from inspection import SETS, files, rates
from measuring import save
from PIL import Image
from practical import manifest, read_index
from sklearn.metrics import roc_auc_score

import sigmaview
from sigmaview import evaluate
from sigmaview.data import PixelRule, build_pool, open_images
from sigmaview.evaluate.classification import accuracy, knn_votes
from sigmaview.evaluate.labels import classes_of, numbered
from sigmaview.evaluate.options import KnnOptions
from sigmaview.recipes import make_config
from sigmaview.runtime.allocator import keeping_freed_memory

PEER_SECONDS, EUROSAT_SIDE = 900, 64


def train_and_test(run, name):
    if name == "eurosat":
        return [open_images(next((run.data / name).glob(f"{part}*"))) for part in ("train", "test")]
    if name == "cifar10":
        return [open_images(run.data / name / part).subset(np.arange(3000)) for part in ("train", "test")]
    index = read_index(run.data / name)
    new = index["fold"] < "2"
    parts = {"train": ~new, "test": new}
    return [manifest(run.work / f"{part}.csv", index, rows, ["path", "label", "group"]) for part, rows in parts.items()]


def fitted(train, test, **settings):
    start = time.perf_counter()
    model = sigmaview.fit(train, **settings)
    figures = {"seconds": time.perf_counter() - start, "size": model.config.side}
    figures["knn"] = evaluate.knn(model, train, test)["top1"]
    print(settings, figures, flush=True)
    return figures


def race(run):
    """Our seconds are those of the whole `fit`, and the peer's those of its training alone."""
    import peer_tuning

    sources = train_and_test(run, "eurosat")
    figures = {"tune": fitted(*sources, recipe="tune"), "tune, 2 epochs": fitted(*sources, recipe="tune", epochs=2)}
    train, test = (list(map(Image.fromarray, build_pool(each, PixelRule(EUROSAT_SIDE)).pixels)) for each in sources)
    backbone, seen = peer_tuning.train(make_config("tune").backbone, train, PEER_SECONDS)
    classes = classes_of(*sources)
    labels, truth = (torch.from_numpy(numbered(each, classes)) for each in sources)
    bank, queries = (peer_tuning.embed(backbone, each) for each in (train, test))
    top1 = accuracy(knn_votes(queries, bank, labels, len(classes), KnnOptions()), truth)["top1"]
    return figures | {"lightly": {"seconds": PEER_SECONDS, "epochs": seen / len(train), "knn": top1}}


def choice(run):
    return {
        name: {recipe: fitted(*train_and_test(run, name), recipe=recipe) for recipe in ("adapt", "tune", "scratch")}
        for name in ("steel", "flowers", "cifar10", "eurosat")
    }


def verdict(run):
    """`tune`'s own verdict, and the default verdict behind the tuned backbone."""
    figures = {}
    for name in SETS:
        references, queries, defective = files(run, name)
        tuned = sigmaview.fit(references, recipe="tune")
        models = {"tune": tuned, "tune, then adapt": sigmaview.fit(references, backbone=tuned)}
        scores = {key: model.score(queries) for key, model in models.items()}
        figures[name] = {
            key: {"auroc": roc_auc_score(defective, each["score"])} | rates(each["foreign"], defective)
            for key, each in scores.items()
        }
        print(name, figures[name], flush=True)
    return figures


if __name__ == "__main__":
    parts = {part.__name__: part for part in (race, choice, verdict)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    run = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, keeping_freed_memory():
        run.work = Path(scratch)
        for part in run.parts:
            save(f"tuning-{part}", parts[part](run), "EuroSAT, CIFAR-10, flowers, steel and the inspection sets")
