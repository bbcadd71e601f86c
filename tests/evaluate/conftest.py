import numpy as np
import pytest
from PIL import Image

import sigmaview

TINY = {
    "recipe": "scratch",
    "backbone": "convnet",
    "size": 16,
    "epochs": 1,
    "projector_width": 32,
    "precision": "fp32",
    "turn_weight": 0,
}
TINTS = {"blue": (0, 0, 120), "green": (0, 120, 0), "red": (120, 0, 0)}


def write_classes(folder, count, seed, tints=TINTS):
    random = np.random.default_rng(seed)
    for name, tint in tints.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = random.integers(0, 130, (4, 4, 3)) + tint
            image = Image.fromarray(pixels.astype(np.uint8)).resize((16, 16), Image.Resampling.BILINEAR)
            image.save(folder / name / f"{name}{number}.png")
    return folder


@pytest.fixture(scope="session")
def make_classes():
    return write_classes


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("train"), 30, seed=0)


@pytest.fixture(scope="session")
def held(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("held"), 10, seed=1)


@pytest.fixture(scope="session")
def static():
    return (np.random.default_rng(2).integers(0, 2, (20, 16, 16, 3)) * 255).astype(np.uint8)


@pytest.fixture(scope="session")
def tinted_model(train, tmp_path_factory):
    return sigmaview.fit(train, tmp_path_factory.mktemp("tinted") / "model", **TINY)


@pytest.fixture(scope="session")
def deterministic_model(train):
    return sigmaview.fit(train, space="none", **TINY)
