"""What `tune` gains: python benchmarks/tuning.py DATA [race] [default] [verdict]

DATA holds eurosat and inspection. Run `race` and `default` on an idle machine.
"""

import argparse
import time
from pathlib import Path

import torch
from inspection import SETS, files, rates
from measuring import save
from PIL import Image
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


def eurosat(run):
    return [open_images(next((run.data / "eurosat").glob(f"{part}*"))) for part in ("train", "test")]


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

    sources = eurosat(run)
    figures = {f"tune, {epochs} epochs": fitted(*sources, recipe="tune", epochs=epochs) for epochs in (10, 2)}
    train, test = (list(map(Image.fromarray, build_pool(each, PixelRule(EUROSAT_SIDE)).pixels)) for each in sources)
    backbone, seen = peer_tuning.train(make_config("tune").backbone, train, PEER_SECONDS)
    classes = classes_of(*sources)
    labels, truth = (torch.from_numpy(numbered(each, classes)) for each in sources)
    bank, queries = (peer_tuning.embed(backbone, each) for each in (train, test))
    top1 = accuracy(knn_votes(queries, bank, labels, len(classes), KnnOptions()), truth)["top1"]
    return figures | {"lightly": {"seconds": PEER_SECONDS, "epochs": seen / len(train), "knn": top1}}


def default(run):
    return fitted(*eurosat(run), recipe="tune")


def verdict(run):
    """`tune`'s own verdict, and the default verdict behind the tuned backbone."""
    figures = {}
    for name in SETS:
        references, queries, defective = files(run, name)
        tuned = sigmaview.fit(references, recipe="tune", epochs=10)
        models = {"tune": tuned, "tune, then adapt": sigmaview.fit(references, backbone=tuned)}
        scores = {key: model.score(queries) for key, model in models.items()}
        figures[name] = {
            key: {"auroc": roc_auc_score(defective, each["score"])} | rates(each["foreign"], defective)
            for key, each in scores.items()
        }
        print(name, figures[name], flush=True)
    return figures


if __name__ == "__main__":
    parts = {part.__name__: part for part in (race, default, verdict)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    run = parser.parse_args()
    with keeping_freed_memory():
        for part in run.parts:
            save(f"tuning-{part}", parts[part](run), "the inspection sets" if part == "verdict" else "EuroSAT")
