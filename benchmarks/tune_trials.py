"""Try settings of `tune` on a validation split: python benchmarks/tune_trials.py TRAIN NAME 'KEY=VALUE ...' ...

TRAIN is a labelled set. A fifth of it validates, so no test image is seen. Each trial adds a line to
results/tune-trials.jsonl, with the kNN accuracy at its end and the processor seconds of its training.
"""

import argparse
import contextlib
import json
import time

import numpy as np
import torch
from measuring import RESULTS

import sigmaview
from sigmaview.cli.common import parse_settings
from sigmaview.config import flatten
from sigmaview.data import PixelRule, open_images, read_batches, row_batches
from sigmaview.evaluate.classification import accuracy, knn_votes
from sigmaview.evaluate.labels import classes_of, numbered
from sigmaview.evaluate.options import KnnOptions
from sigmaview.kernels.packed import for_inference
from sigmaview.kernels.precision import uses_bf16
from sigmaview.recipes import make_config
from sigmaview.runtime.allocator import keeping_freed_memory
from sigmaview.runtime.device import CPU
from sigmaview.views import to_unit_range


class Measured(Exception):
    """Ends a run before its detectors are fitted."""


@torch.no_grad()
def knn_accuracy(backbone, side, train, test, embedding=lambda features: features):
    dtype, classes = torch.bfloat16 if uses_bf16(CPU) else torch.float32, classes_of(train, test)
    fast = for_inference(backbone, dtype)

    def embedded(source):
        batches = read_batches(source, PixelRule(side), row_batches(len(source), 64))
        features = torch.cat([fast(to_unit_range(torch.from_numpy(batch.pixels)).to(dtype)) for batch in batches])
        return embedding(features.float()), torch.from_numpy(numbered(source, classes))

    (bank, labels), (queries, truth) = embedded(train), embedded(test)
    return accuracy(knn_votes(queries, bank, labels, len(classes), KnnOptions()), truth)["top1"]


def trial(train, test, settings):
    config, start, found = make_config("tune", settings), time.process_time(), {}

    def on_epoch(network, epoch):
        if epoch == config.epochs:
            found["processor_seconds"] = round(time.process_time() - start)
            found["knn"] = round(knn_accuracy(network.backbone, config.side, train, test, network.embedding), 4)
            raise Measured

    with contextlib.suppress(Measured), keeping_freed_memory():
        sigmaview.fit(train, recipe="tune", on_epoch=on_epoch, **settings)
    paper = flatten(make_config("paper-cifar10"))
    return found | {name: value for name, value in flatten(config).items() if value != paper[name]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("name")
    parser.add_argument("trials", nargs="+", help="each must give size")
    arguments = parser.parse_args()
    source = open_images(arguments.train)
    order = np.random.default_rng(0).permutation(len(source))
    validation, training = (source.subset(np.sort(rows)) for rows in np.split(order, [len(source) // 5]))
    for text in arguments.trials:
        line = {"data": arguments.name} | trial(training, validation, parse_settings(text.split()))
        print(text, line["knn"], line["processor_seconds"], flush=True)
        with (RESULTS / "tune-trials.jsonl").open("a") as lines:
            print(json.dumps(line), file=lines)
