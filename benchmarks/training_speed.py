"""Training beside lightly: python benchmarks/training_speed.py DATA [losses] [views] [loader] [step]

DATA holds cifar10/train and flowers. Run it on an idle machine.
"""

import argparse
import itertools
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import peer_training
import torch
from measuring import CORES, by_precision, median_seconds, save, seconds
from peer_scoring import Files
from PIL import Image
from sharing import alone

from sigmaview.config import with_settings
from sigmaview.data import PixelRule, build_pool, open_images
from sigmaview.kernels.precision import uses_bf16
from sigmaview.losses import BarlowTwinsLoss, VICRegLoss
from sigmaview.nn import Network
from sigmaview.recipes import make_config
from sigmaview.runtime.allocator import keeping_freed_memory
from sigmaview.runtime.device import CPU, autocast, memory_format
from sigmaview.train.acceleration import accelerate
from sigmaview.train.feed import Feed
from sigmaview.train.learner import Learner
from sigmaview.train.step import Step
from sigmaview.views import Views


class Arrays(Files):
    def __getitem__(self, row):
        return self.transform(Image.fromarray(self.paths[row]))


def cifar_pool(folder, count=10_000, side=32):
    source = open_images(folder)
    return build_pool(source.subset(np.arange(min(count, len(source)))), PixelRule(side))


def write_photos(pictures, folder, size, count, grain=4):
    """Enlarge photos into JPEG files, with sensor-like grain so that they cost a real file's time to decode."""
    random = np.random.default_rng(0)
    noise = random.normal(0, grain, (size[1], size[0], 1)).astype(np.int16)
    paths = [folder / f"{number:06}.jpg" for number in range(count)]
    for path, picture in zip(paths, itertools.cycle(pictures)):
        pixels = np.asarray(picture.convert("RGB").resize(size, Image.Resampling.BICUBIC))
        Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return paths


def training_steps(pool, config, device):
    learner = Learner(Network(config), config, uses_bf16(device, config.precision))
    step = Step(learner.to(device, memory_format=memory_format(device)), config, device)
    feed = Feed(pool, pool.readable, with_settings(config, {"epochs": 10_000}), device)
    return map(accelerate(step, config), feed.steps(0, learner.network.noise_width))


def our_steps(pool, config, device):
    with keeping_freed_memory():  # as the command line does; it ends with these steps, so the peers run without it
        yield from training_steps(pool, config, device)


def rate(steps, batch_size, device, warm_up, timed):
    """Return the images a second, and the seconds of the first step, which include any compiling."""
    first = seconds(partial(advance, steps, 1), device)
    with alone():
        advance(steps, warm_up - 1)
        rest = seconds(partial(advance, steps, timed), device)
    return {"images_a_second": timed * batch_size / rest, "first_step_seconds": first}


def advance(steps, count):
    for _ in range(count):
        next(steps)


def compare_steps(pool, dataset, config, device, ours, warm_up, timed, peers=("stock", "tuned")):
    """`ours` maps a name to the settings of one of our contenders."""
    contenders = {
        name: partial(our_steps, pool, with_settings(config, changes), device) for name, changes in ours.items()
    }
    for name in peers:
        contenders[name] = partial(peer_training.training_steps, dataset, config, device, tuned=name == "tuned")
    return {name: rate(steps(), config.batch_size, device, warm_up, timed) for name, steps in contenders.items()}


def backbone_seconds(config):
    backbone = Network(config).backbone.to(memory_format=torch.channels_last)
    images = torch.rand(config.batch_size, 3, 32, 32).contiguous(memory_format=torch.channels_last)

    def both_views():
        with autocast(CPU, uses_bf16(CPU)):
            total = backbone(images).float().square().sum() + backbone(images).float().square().sum()
        total.backward()

    with keeping_freed_memory():
        return median_seconds({"backbone": both_views}, rounds=2)["backbone"]


def step(data):
    pool, figures = cifar_pool(data / "cifar10" / "train"), {}
    for backbone, timed in (("convnet", 16), ("resnet18", 4)):
        config = make_config("paper-cifar10", {"backbone": backbone})
        ours = {"ours": {}, "ours_compiled": {"compile": True}}
        found = compare_steps(pool, Arrays(pool.pixels, peer_training.two_views(config)), config, CPU, ours, 2, timed)
        share = 1 - backbone_seconds(config) * found["ours"]["images_a_second"] / config.batch_size
        figures[backbone] = found | {"share_outside_backbone": share}
    return figures


def losses(data):
    import lightly.loss

    def run(loss, a, b):
        a.grad = b.grad = None
        loss(a, b).backward()

    def looped(loss):
        return lambda a, b: sum(loss(*pair) for pair in zip(a, b, strict=True)) / len(a)

    figures = {}
    for ours, (draws, width) in itertools.product((BarlowTwinsLoss(), VICRegLoss()), ((12, 1024), (1, 8192))):
        name, views = type(ours).__name__, [torch.randn(draws, 256, width, requires_grad=True) for _ in range(2)]
        theirs = looped(getattr(lightly.loss, name)())
        torch.testing.assert_close(ours(*views), theirs(*views), rtol=1e-3, atol=0)
        taken = median_seconds({"ours": partial(run, ours, *views), "lightly": partial(run, theirs, *views)})
        figures[f"{name} K={draws} D={width}"] = taken | {"ratio": taken["lightly"] / taken["ours"]}
    return figures


def drain(make, inputs):
    for each in inputs:
        make(each)


def views(data):
    """On one core, from decoded images."""
    torch.set_num_threads(1)
    photos = open_images(data / "flowers").subset(np.arange(64))
    pools = {
        "paper-cifar10": cifar_pool(data / "cifar10" / "train", 1024),
        "paper-imagenet": build_pool(photos, PixelRule(320)),
    }
    figures = {}
    for recipe, pool in pools.items():
        config, pictures = make_config(recipe), [Image.fromarray(pixels) for pixels in pool.pixels]
        ours, theirs = Views(config.side, config.views), peer_training.two_views(config)
        batches = torch.from_numpy(pool.pixels).split(256)
        with keeping_freed_memory():  # as in training; both sides get it
            taken = median_seconds(
                {"ours": partial(drain, ours, batches), "lightly": partial(drain, theirs, pictures)}, rounds=9
            )
        rates = {f"{name}_views_a_second": 2 * len(pool) / time for name, time in taken.items()}
        figures[f"{config.side} px"] = rates | {"ratio": taken["lightly"] / taken["ours"]}
    torch.set_num_threads(CORES)
    return figures


def loader(data):
    """From 500 x 375 JPEG files to a batch. Ours makes its views on the training device, so both are timed."""
    config = make_config("paper-imagenet", {"batch_size": 64, "epochs": 100, "space": "none"})
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(map(Image.open, sorted(data.glob("flowers/*/*.jpg"))), Path(folder), (500, 375), 512)
        pool, make_views = build_pool(open_images(folder), PixelRule(448), "stream"), Views(config.side, config.views)
        batches = {
            "ours": lambda: Feed(pool, pool.readable, config, CPU).steps(0, 0),
            "ours_with_views": lambda: (make_views(*inputs[:3]) for inputs in batches["ours"]()),
            "stock": lambda: peer_training.loader(Files(paths, peer_training.two_views(config)), 64, CPU),
        }
        with keeping_freed_memory():  # as in training; both sides get it
            return {name: rate(start(), 64, CPU, 4, 24)["images_a_second"] for name, start in batches.items()}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (losses, views, loader, step)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    for part in arguments.parts:
        save(by_precision(f"speed-{part}"), parts[part](arguments.data), "CIFAR-10 and flower photos")
