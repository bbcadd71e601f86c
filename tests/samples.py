"""Small real images and settings that the tests share."""

from functools import cache

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from sigmaview.jobs.demo import demo_images

TINY = {
    "recipe": "scratch",
    "size": 8,
    "epochs": 2,
    "batch_size": 32,
    "projector_width": 32,
    "views": {"count": 2, "shrink": 1, "min_crop": 0.6, "flip": False},
}
CRITIC_WIDTH = 16  # at their real width, MINE's critics make a checkpoint of 100 MB
# A frozen random transformer takes the same path as a pretrained one, and needs no download.
FROZEN = {
    "recipe": "adapt",
    "backbone": "test_vit",
    "pretrained": False,
    "size": 64,
    "epochs": 2,
    "projector_width": 32,
}


def images(kind):
    """`training`, `known_digits`, `withheld_digits` or `photo_crops`."""
    return _sets()[kind]


_sets = cache(demo_images)


def write_folder(folder, pixels):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number:04}.png")
    return folder


def as_arguments(settings):
    flat = {name: value for name, value in settings.items() if name not in ("recipe", "views")}
    flat |= {f"views.{name}": value for name, value in settings.get("views", {}).items()}
    return ["--recipe", settings["recipe"], *(f"--set={name}={str(value).lower()}" for name, value in flat.items())]


PARTS = FROZEN | {"size": 32, "epochs": 1}  # a random transformer sees enough of the made-up parts below
SCENE = np.asarray(Image.fromarray(load_sample_images().images[1]).resize((12, 8)).resize((96, 64)))


def parts(count, seed, spot=False):
    random = np.random.default_rng(seed)
    grain = random.normal(0, 2, (count, 16, 24, 1)).repeat(4, axis=1).repeat(4, axis=2)
    pixels = (SCENE * random.uniform(0.97, 1.03, (count, 1, 1, 1)) + grain).clip(0, 255).astype(np.uint8)
    if spot:
        pixels[:, 50:58, 82:90] = 255
    return pixels


def scenes(count, seed):
    """Different pictures of 64 px, with detail at every scale."""
    random = np.random.default_rng([seed, 99])

    def octave(side):
        return np.asarray(Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).resize((64, 64)))

    return np.uint8([np.mean([octave(side) for side in (4, 8, 16, 32)], axis=0) for _ in range(count)])
