"""Try settings of `tune` on a validation split: python benchmarks/tune_trials.py TRAIN NAME 'KEY=VALUE ...' ...

TRAIN is a labelled set, and no test image is seen. Each trial adds a line to results/tune-trials.jsonl, with the
cross-validated kNN accuracy at its end, the processor seconds of its training, and its settings.
"""

import argparse
import contextlib
import json
import time
from itertools import chain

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
def knn_accuracy(backbone, side, source, embedding=lambda features: features):
    """Each fifth of the images is classified by its neighbours among the others."""
    dtype, classes = torch.bfloat16 if uses_bf16(CPU) else torch.float32, classes_of(source, source)
    fast, batches = for_inference(backbone, dtype), read_batches(source, PixelRule(side), row_batches(len(source), 64))
    features = torch.cat([fast(to_unit_range(torch.from_numpy(batch.pixels)).to(dtype)) for batch in batches])
    vectors, labels = embedding(features.float()), torch.from_numpy(numbered(source, classes))
    folds = torch.randperm(len(source), generator=torch.Generator().manual_seed(0)).chunk(5)
    banks = [torch.cat([other for other in folds if other is not fold]) for fold in folds]
    votes = (
        knn_votes(vectors[fold], vectors[bank], labels[bank], len(classes), KnnOptions())
        for fold, bank in zip(folds, banks, strict=True)
    )
    return accuracy(chain.from_iterable(votes), labels[torch.cat(folds)])["top1"]


def trial(source, settings):
    config, start, found = make_config("tune", settings), time.process_time(), {}

    def on_epoch(network, epoch):
        if epoch == config.epochs:
            found["processor_seconds"] = round(time.process_time() - start)
            found["knn"] = round(knn_accuracy(network.backbone, network.backbone.side, source, network.embedding), 4)
            raise Measured

    with contextlib.suppress(Measured), keeping_freed_memory():
        sigmaview.fit(source, recipe="tune", on_epoch=on_epoch, **settings)
    paper = flatten(make_config("paper-cifar10"))
    return found | {name: value for name, value in flatten(config).items() if value != paper[name]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("name")
    parser.add_argument("trials", nargs="+")
    arguments = parser.parse_args()
    source = open_images(arguments.train)
    for text in arguments.trials:
        line = {"data": arguments.name, "bf16": uses_bf16(CPU)} | trial(source, parse_settings(text.split()))
        print(arguments.name, text, line["knn"], line["processor_seconds"], flush=True)
        with (RESULTS / "tune-trials.jsonl").open("a") as lines:
            print(json.dumps(line), file=lines)
