import numpy as np
import pytest
import torch
from samples import FROZEN, PARTS, TINY, images, parts
from steps import make_inputs, make_step

import sigmaview
from sigmaview.config import with_settings
from sigmaview.errors import Interrupted
from sigmaview.train.acceleration import accelerate

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")
FAST = {"device": "cuda", "capture": True}


def losses(rates, seeds, compiled=False, captured=False, **settings):
    step, config = make_step(CUDA, **settings)
    advance = accelerate(step, with_settings(config, {"compile": compiled, "capture": captured}))
    values = []
    for rate, seed in zip(rates, seeds, strict=True):
        step.set_rate(rate)
        values.append(advance(make_inputs(step, config, seed, CUDA)).terms["loss"].item())
    return values


@pytest.mark.parametrize(
    "settings", [{"space": "z"}, {"space": "h", "loss": "vicreg", "muon_lr": 0.01, "turn_weight": 1}]
)
def test_the_compiled_and_captured_step_follows_the_eager_one(settings):
    run = [0.1] * 8, range(8)
    assert losses(*run, compiled=True, captured=True, **settings) == pytest.approx(losses(*run, **settings), rel=0.02)


def test_replays_see_new_views_and_noise():
    values = losses([0] * 8, [0, 0, 0, 0, 0, 1, 2, 0], captured=True)
    assert len(set(values[4:7])) == 3 and values[7] == pytest.approx(values[4], rel=1e-4)


def test_the_learning_rate_moves_after_capture():
    values = losses([0] * 6 + [1] * 4, [0] * 10, captured=True)
    assert values[6] == pytest.approx(values[0], rel=1e-4) and values[9] < 0.95 * values[6]


def test_a_captured_run_resumes(digit_folder, tmp_path):
    settings = TINY | FAST | {"epochs": 4, "precision": "fp32"}
    with pytest.raises(Interrupted):
        sigmaview.fit(digit_folder, tmp_path / "m", deadline=0, **settings)
    resumed, whole = (
        sigmaview.fit(digit_folder, tmp_path / "m", resume=True, **settings),
        sigmaview.fit(digit_folder, **settings),
    )
    assert resumed.metrics[-1]["loss"] == pytest.approx(whole.metrics[-1]["loss"], rel=0.05)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_a_model_from_the_gpu_keeps_its_false_alarm_rate_on_the_cpu(precision, tmp_path):
    model = sigmaview.fit(images("training"), tmp_path / "m", precision=precision, **TINY | FAST)
    there, here = (
        each.score(images("known_digits"))["foreign"] for each in (model, sigmaview.load(tmp_path / "m", "cpu"))
    )
    assert np.mean(there != here) < 0.01 and 0.01 < here.mean() < 0.1


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "resnet18", "size": 32, "views": {"blur": (1, 0.1), "rotate": True}, "mine": True},
        {"backbone": "resnet18", "size": 32, "space": "h", "prior": "mixture"},
        {"backbone": "convnet", "size": 32, "z_head": "clamped"},
        {"recipe": "scratch", "size": 32},
        {"recipe": "tune", "backbone": "test_vit", "pretrained": False, "size": 64},
        {"recipe": "tune", "backbone": "test_vit", "pretrained": False, "size": 64, "learned_share": 1},
        FROZEN,
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_captured_run_follows_the_eager_one(settings):
    settings = {"recipe": "paper-cifar10", "epochs": 2, "batch_size": 32, "device": "cuda"} | settings
    fast, eager = (sigmaview.fit(images("training")[:300], capture=capture, **settings) for capture in (True, False))
    assert fast.metrics[-1]["loss"] == pytest.approx(eager.metrics[-1]["loss"], rel=0.05)
    assert not any(line["skipped"] for line in fast.metrics)


def test_an_inspection_gives_the_cpu_s_verdicts_and_maps(tmp_path):
    model = sigmaview.fit(parts(60, 0), tmp_path / "m", device="cuda", **PARTS)
    model.update(good=parts(2, 3), bad=parts(2, 4, spot=True))
    new, on_cpu = np.concatenate([parts(40, 1), parts(10, 2, spot=True)]), sigmaview.load(tmp_path / "m", "cpu")
    there, here = (each.score(new) for each in (model, on_cpu))
    assert there["foreign"][40:].all() and (there["foreign"] == here["foreign"]).all()
    maps = [next(each.locate(new[-1:])).map for each in (model, on_cpu)]
    assert np.corrcoef(maps[0].ravel(), maps[1].ravel())[0, 1] > 0.98
