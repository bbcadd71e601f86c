"""Scoring beside its peers: python benchmarks/scoring_speed.py DATA [score] [probe]

DATA holds flowers and cifar10. Run it on an idle machine.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from measuring import by_precision, median_seconds, save, seconds
from peer_scoring import NeighbourScorer
from PIL import Image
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
    inputs = {
        "small photos": (new[::3], 2),
        "12-megapixel JPEGs": (write_photos(map(Image.open, new), scratch, (4000, 3000), 48), 2),
    }
    for name, (paths, rounds) in (inputs | {"one image": (new[:1], 20)}).items():
        contenders = {
            "ours": partial(model.score, paths),
            "peer": lambda paths=paths: peer.distances(peer.embed(paths)),
        }
        taken = median_seconds(contenders, rounds)
        rates = {f"{who}_images_a_second": len(paths) / time for who, time in taken.items()}
        figures[name] = rates | {"ratio": taken["peer"] / taken["ours"]}
    return figures


def small_model(data):
    source = open_images(data / "cifar10" / "train").subset(np.arange(10_000))
    return sigmaview.fit(source, recipe="scratch", epochs=1)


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


if __name__ == "__main__":
    parts = {part.__name__: part for part in (score, probe)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            save(by_precision(f"speed-{part}"), parts[part](arguments.data, Path(folder)), "CIFAR-10 and flower photos")
