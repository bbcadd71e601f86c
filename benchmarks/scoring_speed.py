"""Scoring beside its peers, and each command's time: python benchmarks/scoring_speed.py DATA [score] [probe] [commands]

DATA holds flowers and cifar10. Run it on an idle machine.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from measuring import median_seconds, save, seconds
from peer_scoring import NeighbourScorer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from training_speed import write_photos

import sigmaview
from sigmaview.data import open_images
from sigmaview.evaluate.bench import Bench
from sigmaview.evaluate.options import ProbeOptions
from sigmaview.evaluate.probe import train_probe


def score(data, scratch):
    photos = sorted((data / "flowers").glob("*/*.jpg"))
    references, new = photos[0::2], photos[1::2]
    fitted = []
    fit_seconds = seconds(lambda: fitted.append(sigmaview.fit(references)))
    model, peer = fitted[0], NeighbourScorer()
    figures = {"fit_in_embedding_passes": fit_seconds / seconds(lambda: model.embed(references))}
    peer.fit(peer.embed(references[::2]))
    inputs = {"small photos": (new[::3], 2), "12-megapixel JPEGs": (write_photos(new, scratch, (4000, 3000), 48), 2)}
    for name, (paths, rounds) in (inputs | {"one image": (new[:1], 20)}).items():
        contenders = {
            "ours": partial(model.score, paths),
            "peer": lambda paths=paths: peer.distances(peer.embed(paths)),
        }
        taken = median_seconds(contenders, rounds)
        rates = {f"{who}_images_a_second": len(paths) / time for who, time in taken.items()}
        figures[name] = rates | {"ratio": taken["peer"] / taken["ours"]}
    return figures


def small_model(data, out=None):
    source = open_images(data / "cifar10" / "train").subset(np.arange(10_000))
    return sigmaview.fit(source, out, recipe="scratch", epochs=1)


def probe(data, scratch):
    bench = Bench(small_model(data), data / "cifar10" / "train", data / "cifar10" / "test")
    (x, y), (test_x, test_y) = ((part.embedding, bench.labels(part.source)) for part in (bench.train, bench.test))
    trainers = {
        "paper_protocol": lambda: train_probe(x, y, 10, ProbeOptions()),
        "quick": lambda: train_probe(x, y, 10, ProbeOptions(epochs=20, lr=0.1, validation=0)),
        "scikit_learn": lambda: LogisticRegression(max_iter=1000).fit(normalize(x.numpy()), y.numpy()),
    }
    figures = {name: {"seconds": time} for name, time in median_seconds(trainers, 1).items()}
    for name, train in trainers.items():
        guesses = train().predict(normalize(test_x)) if name == "scikit_learn" else train()(test_x).argmax(1).numpy()
        figures[name]["top1"] = (guesses == test_y.numpy()).mean()
    return figures


def commands(data, scratch):
    """Seconds for each feature through the command line, which includes start-up, and through Python."""
    photos = sorted((data / "flowers").glob("*/*.jpg"))[::10]
    (scratch / "photos.csv").write_text(
        "path,label\n" + "".join(f"{path.resolve()},{path.parent.name}\n" for path in photos)
    )
    small_model(data, scratch / "small")
    cases = {
        "100 photos": (scratch / "photos.csv", scratch / "photos"),
        "50,000 images of 32 px": (data / "cifar10" / "train", scratch / "small"),
    }

    def shell(*words):
        command = [sys.executable, "-m", "sigmaview", *map(str, words)]
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True))

    images, folder = cases["100 photos"]
    figures = {
        "help": shell("--help"),
        "fit, 100 photos": [shell("fit", images, "-o", folder), seconds(partial(sigmaview.fit, images))],
        "audit, 100 photos": [
            shell("audit", images, "-o", scratch / "a"),
            seconds(partial(sigmaview.audit, images, scratch / "b")),
        ],
        "export": shell("export", folder, "-o", scratch / "model.onnx"),
    }
    for name, (images, folder) in cases.items():
        model, scoring = sigmaview.load(folder), ["score", folder, images, "-o", scratch / "scores.csv"]
        figures[f"embed, {name}"] = [
            shell("embed", folder, images, "-o", scratch / "e.npz"),
            seconds(partial(model.embed, images)),
        ]
        figures[f"score, {name}"] = [shell(*scoring), seconds(partial(model.score, images))]
        figures[f"score with a report, {name}"] = shell(*scoring, "--report", scratch / "report.html")
    return figures


if __name__ == "__main__":
    parts = {part.__name__: part for part in (score, probe, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            save(f"speed-{part}", parts[part](arguments.data, Path(folder)), "CIFAR-10 and flower photos")
