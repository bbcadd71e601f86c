"""Use sigmaview on a simulated device: python scenarios.py cuda|mps FOLDER

It writes each scenario's faults to FOLDER/faults.json. FOLDER holds `train`, `test` and `new`.
"""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import simulator
import torch
from samples import CRITIC_WIDTH, FROZEN, TINY, images
from steps import make_inputs, make_step
from torch.nn import functional

import sigmaview
from sigmaview.config import with_settings
from sigmaview.errors import Interrupted
from sigmaview.train import mine
from sigmaview.train.acceleration import accelerate

DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])
TRAIN, TEST, NEW = (FOLDER / name for name in ("train", "test", "new"))
BRIEF = {"epochs": 1, "batch_size": 16, "posterior_width": 16, "draws": 2, "precision": "fp32", "device": DEVICE}
# MINE pools views to 32 pixels, which 12 does not divide.
TRAINED = TINY | BRIEF | {"size": 12, "mine": True}


def load(name, device=DEVICE):
    return sigmaview.load(FOLDER / name, device=device, precision="fp32")


def fit_and_resume():
    with pytest.raises(Interrupted):
        sigmaview.fit(TRAIN, FOLDER / "trained", deadline=0, **TRAINED)
    model = sigmaview.fit(TRAIN, FOLDER / "trained", resume=True, **TRAINED)
    assert np.isfinite(model.metrics[-1]["mi_v_h"]) and np.isfinite(model.score(TEST)["score"]).all()


def fit_frozen():
    model = sigmaview.fit(TRAIN, FOLDER / "frozen", **FROZEN | BRIEF | {"size": 32})
    assert np.isfinite(model.score(TEST)["score"]).all()
    region, settings = np.tri(8, dtype=bool), {"size": 32, "detail": 64, "views": {"shift": 0}}
    closer = sigmaview.fit(sorted(TRAIN.rglob("*.png"))[:12], region=region, **FROZEN | BRIEF | settings)
    closer.update(*np.split(images("known_digits")[:4], 2))
    assert np.isfinite(closer.score(TEST)["score"]).all()


def load_and_score():
    for name in ("trained", "frozen"):
        there, here = (
            [model.embed(TEST), model.distribution(TEST).sigma, model.score(TEST)["score"]]
            for model in (load(name), load(name, "cpu"))
        )
        torch.testing.assert_close(there, here, rtol=0.02, atol=0.02)


def score_in_bf16():
    assert np.isfinite(sigmaview.load(FOLDER / "frozen", device=DEVICE, precision="bf16").score(TEST)["score"]).all()


def calibrate():
    model = load("frozen")
    model.calibrate(NEW)
    some = sorted(TEST.rglob("*.png"))[:4]
    model.update(good=some[:2], bad=some[2:])
    assert np.isfinite(model.score(TEST)["score"]).all() and next(model.locate(some[:1])).map.size
    for _ in range(2):
        model.undo()


def audit():
    sigmaview.audit(NEW, FOLDER / "audit", **FROZEN | BRIEF | {"size": 32})


def knn():
    sigmaview.evaluate.knn(load("trained"), TRAIN, TEST)


def linear():
    sigmaview.evaluate.linear(load("trained"), TRAIN, TEST, epochs=1)


def finetune():
    sigmaview.evaluate.finetune(load("trained"), TRAIN, TEST, labels=0.2, epochs=1)


def ood():
    sigmaview.evaluate.ood(load("trained"), TEST, {"new": NEW}, train=TEST)


def uncertainty():
    sigmaview.evaluate.uncertainty(load("trained"), TEST, TEST, degraded=4)


def captured_step():
    """Replays must follow new inputs and learning rates, as eager steps do."""
    settings = {"space": "h", "prior": "mixture", "muon_lr": 0.01, "turn_weight": 1, "batch_size": 4}
    settings |= {"views.blur": (1, 0.1), "views.solarise": (0, 0.2), "views.rotate": True}
    losses = {False: [], True: []}
    for capture, values in losses.items():
        step, config = make_step(torch.device(DEVICE), **settings)
        advance = accelerate(step, with_settings(config, {"capture": capture}))
        for number in range(6):
            step.set_rate(1 / (1 + number))
            values.append(advance(make_inputs(step, config, number, DEVICE)).terms["loss"].item())
    assert losses[True] == pytest.approx(losses[False], rel=1e-5)


def in_capture(work):
    with simulator.Graph().capture():
        work()


def channels_last_batch_norm(x):
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    functional.batch_norm(x, None, None, training=True).sum().backward()


PLANTED = {
    "sum with a CPU tensor": lambda x: x + torch.ones(3),
    "CPU tensor with device indices": lambda x: torch.ones(3)[x.long()],
    "CPU generator": lambda x: torch.rand(3, device=DEVICE, generator=torch.Generator()),
    "device generator": lambda x: torch.rand(3, generator=torch.Generator(DEVICE)),
    "asarray": np.asarray,
    "item": lambda x: in_capture(x.sum().item),
    "mask": lambda x: in_capture(lambda: x[x > 0]),
    "upload": lambda x: in_capture(lambda: torch.tensor([1.0], device=DEVICE)),
    "convolution": lambda x: functional.conv2d(x, x),
    "double": lambda x: x.double(),
    "channels-last batch norm": channels_last_batch_norm,
    "uneven pooling": lambda x: functional.adaptive_avg_pool2d(x, 2),
}

if __name__ == "__main__":
    simulator.install(DEVICE)
    mine.HIDDEN = CRITIC_WIDTH
    uses = [fit_and_resume, fit_frozen, load_and_score, score_in_bf16, calibrate, audit]
    uses += [knn, linear, finetune, ood, uncertainty] + ([captured_step] if DEVICE == "cuda" else [])
    scenarios = {use.__name__: use for use in uses}
    scenarios |= {name: partial(plant, torch.ones(2, 3, 3, 3, device=DEVICE)) for name, plant in PLANTED.items()}
    found = {}
    for name, scenario in scenarios.items():
        found[name] = simulator.faults = []
        try:
            scenario()
        except Exception:
            found[name].append(["exception", traceback.format_exc()])
    (FOLDER / "faults.json").write_text(json.dumps(found))
