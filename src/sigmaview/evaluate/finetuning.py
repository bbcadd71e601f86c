"""The semi-supervised protocol of the paper's Appendix A.2: the whole network learns from a few labels."""

import copy
import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from sigmaview.config import checked
from sigmaview.data import ImagePool, Images, ImageSource, build_pool
from sigmaview.errors import SigmaviewError
from sigmaview.evaluate.bench import Bench, pixel_batches
from sigmaview.evaluate.classification import accuracy
from sigmaview.evaluate.labels import labels_of, listed_rows, stratified_rows
from sigmaview.evaluate.options import FinetuneOptions
from sigmaview.kernels.attention import training_attention
from sigmaview.kernels.packed import for_inference
from sigmaview.model import Model
from sigmaview.runtime.console import note, progress
from sigmaview.runtime.device import autocast, memory_format, true_float32
from sigmaview.train.step import warmup_then_cosine
from sigmaview.views import Views

FINAL_LR_SHARE = 0.1


def finetune(
    model: Model,
    train: Images,
    test: Images,
    labels: float | str | os.PathLike[str] = 0.01,
    *,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """Accuracy of a fine-tuned copy of the network. `labels` is a share of each class, or a list of file names."""
    listing = Path(labels) if isinstance(labels, str | os.PathLike) else None
    chosen = checked(FinetuneOptions, options if listing else options | {"labels": labels})
    return evaluate_finetune(Bench(model, train, test, seed), chosen, listing)


@true_float32()
def evaluate_finetune(bench: Bench, options: FinetuneOptions, listing: Path | None = None) -> dict[str, Any]:
    """The labelled images are those that `listing` names, or else a share of every class."""
    bench.check_labels()
    model, train, test = bench.model, bench.train_source, bench.test_source
    labels, share = labels_of(train, "training"), options.labels
    chosen = train.subset(listed_rows(train, listing) if listing else stratified_rows(labels, share, bench.seed))
    rule = dataclasses.replace(model.scorer.record.rule, size=model.config.canvas or model.config.side, frame=None)
    pool = build_pool(chosen, rule)
    if (used := len(_readable_rows(chosen, pool.status, "labelled"))) < 2:
        raise SigmaviewError("Fine-tuning needs at least two labelled images. Give more with --labels.")
    classifier = _finetuned(bench, pool, options).eval()
    network, dtype = classifier[0], torch.bfloat16 if model.scorer.extractor.bf16 else torch.float32
    network.backbone = for_inference(network.backbone, dtype)  # type: ignore[arg-type]

    status: list[str] = []
    logits = []
    with torch.no_grad(), progress("Testing", len(test)) as bar:
        for causes, images in pixel_batches(model, test):
            status += causes.tolist()
            logits.append(classifier(images.to(dtype))[causes == "ok"])
            bar.update(len(images))
    tested = test.subset(_readable_rows(test, status, "test"))
    return accuracy(logits, bench.labels(tested)) | {
        "images": {"train": used, "test": len(tested)},
        "unreadable": {"train": len(chosen) - used, "test": len(test) - len(tested)},
    }


def _readable_rows(source: ImageSource, status: Sequence[str], role: str) -> np.ndarray:
    readable = np.array([cause == "ok" for cause in status])
    if not readable.all():
        first = int(readable.argmin())
        example = f"such as {source.ids[first]} ({status[first]})"
        if not readable.any():
            raise SigmaviewError(f"None of the {role} images can be read, {example}.")
        note(f"Left out {(~readable).sum():,} of {len(source):,} {role} images that cannot be read, {example}.")
    return np.flatnonzero(readable)


def _finetuned(bench: Bench, pool: ImagePool, options: FinetuneOptions) -> nn.Sequential:
    config, device, labels = bench.model.config, bench.model.device, bench.labels(pool.source)
    network = copy.deepcopy(bench.model.network).requires_grad_()
    head = nn.Linear(network.width, len(bench.classes), device=device)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    classifier = nn.Sequential(network, head).train()
    rates = [
        {"params": network.parameters(), "lr": options.backbone_lr},
        {"params": head.parameters(), "lr": options.lr},
    ]
    optimiser = torch.optim.AdamW(rates, weight_decay=options.weight_decay, fused=True)
    # Batches of nearly equal size, since a last one of a single image would break the batch norms.
    steps = min(math.ceil(len(pool.readable) / options.batch_size), len(pool.readable) // 2)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: warmup_then_cosine(step, steps * options.epochs, 0, FINAL_LR_SHARE)
    )
    cropping = Views(config.side, dataclasses.replace(config.views, jitter=0, grey=0, blur=(0, 0), solarise=(0, 0)))
    generator, bf16 = torch.Generator().manual_seed(bench.seed), bench.model.scorer.extractor.bf16

    with torch.enable_grad(), progress("Fine-tuning", options.epochs * len(pool.readable)) as bar:
        for epoch in range(options.epochs):
            batches = np.array_split(pool.order(pool.readable, bench.seed, epoch), steps)
            for rows, pixels in zip(batches, pool.batches(batches), strict=True):
                images = cropping.one(torch.from_numpy(pixels).to(device), pool.aspect[rows], generator)
                with autocast(device, bf16), training_attention(images, bf16):
                    embedding = network(images.contiguous(memory_format=memory_format(device)))
                optimiser.zero_grad()
                loss = functional.cross_entropy(head(embedding), labels[rows])
                loss.backward()
                optimiser.step()
                schedule.step()
                bar.update(len(rows))
            if not loss.isfinite():
                raise SigmaviewError(f"Fine-tuning diverged in epoch {epoch + 1}. Lower --lr and --backbone-lr.")
    return classifier
