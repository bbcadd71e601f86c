import numpy as np
import pytest
from PIL import Image

TOY = {
    "backbone": "convnet",
    "size": 8,
    "epochs": 1,
    "warmup_epochs": 0.5,
    "projector_width": 16,
    "posterior_width": 16,
    "patch_bank_size": 64,
}


@pytest.fixture(scope="session")
def toy():
    return TOY


@pytest.fixture(scope="session")
def roles(tmp_path_factory):
    """Two classes that overlap, so that a probe is right on some images and wrong on others."""
    root, random = tmp_path_factory.mktemp("roles"), np.random.default_rng(0)
    for split, count in (("train", 20), ("test", 8), ("static", 3)):
        for shift, name in enumerate(("dark", "light")):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(0, 240, (8, 8, 3) if split == "static" else (2, 2, 3)) + 15 * shift
                Image.fromarray(pixels.astype(np.uint8)).resize((8, 8)).save(
                    root / split / name / f"{name}{number}.png"
                )
    return {"train": str(root / "train"), "test": str(root / "test"), "foreign": str(root / "static")}
