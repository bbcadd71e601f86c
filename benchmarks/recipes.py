"""`scratch` beside the paper's settings, on `convnet` at 32 px: python benchmarks/recipes.py DATA

DATA holds cifar10 and steel. Run it on an idle machine.
"""

import argparse
import tempfile
from pathlib import Path

from measuring import save
from practical import manifest, read_index

import sigmaview
from sigmaview import evaluate


def race(train, test, runs):
    figures = {}
    for recipe, epochs in runs:
        model = sigmaview.fit(train, recipe=recipe, backbone="convnet", size=32, epochs=epochs)
        top1 = evaluate.knn(model, train, test)["top1"]
        figures[f"{recipe}, {epochs} epochs"] = {"training_seconds": model.metrics[-1]["seconds"], "knn_top1": top1}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    index = read_index(data / "steel")
    with tempfile.TemporaryDirectory() as scratch:
        new = index["fold"] < "2"
        parts = [
            manifest(Path(scratch) / f"{n}.csv", index, rows, ["path", "label", "group"])
            for n, rows in enumerate([~new, new])
        ]
        save("recipes-steel", race(*parts, [("paper-cifar10", 40), ("scratch", 10), ("scratch", 40)]), "steel")
    cifar = data / "cifar10"
    save("recipes-cifar10", race(cifar / "train", cifar / "test", [("paper-cifar10", 12), ("scratch", 2)]), "CIFAR-10")
