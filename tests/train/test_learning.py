import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import TINY, images

import sigmaview
from sigmaview.errors import SigmaviewError
from sigmaview.losses import Objective

PAPER = TINY | {"recipe": "paper-cifar10", "backbone": "convnet", "draws": 3, "posterior_width": 32, "lr": 3e-3}
VARIANTS = [("none", "normal"), ("z", "normal"), ("z", "mixture"), ("h", "normal"), ("h", "mixture")]


@pytest.mark.parametrize("loss", ["barlow", "vicreg"])
@pytest.mark.parametrize(("space", "prior"), VARIANTS)
def test_every_variant_learns(loss, space, prior):
    model = sigmaview.fit(images("training")[:120], **PAPER | {"epochs": 6}, loss=loss, space=space, prior=prior)
    first, last = model.metrics[0], model.metrics[-1]
    assert last["loss"] < 0.9 * first["loss"] and last["effective_rank"] > 3 and last["skipped"] == 0
    assert ({"kl", "sigma_mean", "sigma_std", "sigma_near_bound"} <= set(last)) == (space != "none")
    assert model.embed(images("known_digits")[:3, None]).shape == (3, 32 if space == "h" else 512)


def test_mine_logs_four_pairs_and_leaves_the_weights_alone():
    plain, measured = (sigmaview.fit(images("training")[:80], **PAPER, mine=mine) for mine in (False, True))
    torch.testing.assert_close(measured.network.state_dict(), plain.network.state_dict(), rtol=0, atol=0)
    assert all(math.isfinite(measured.metrics[-1][name]) for name in ("mi_v_h", "mi_h_h", "mi_h_z", "mi_z_z"))


def test_storage_changes_no_result_and_the_callers_random_state_is_kept(digit_folder, trained):
    state = torch.get_rng_state()
    for storage in ("disk", "stream"):
        again = sigmaview.fit(digit_folder, **TINY, storage=storage)
        np.testing.assert_array_equal(
            again.scorer.calibrations["default"].scores, trained.scorer.calibrations["default"].scores
        )
    assert torch.equal(state, torch.get_rng_state())


def test_a_run_of_bad_steps_stops_and_keeps_a_finite_checkpoint(tmp_path, monkeypatch):
    forward, calls = Objective.forward, iter(range(1000))

    def failing(self, views):
        terms = forward(self, views)
        return terms | {"loss": terms["loss"] * (math.nan if next(calls) > 3 else 1)}

    monkeypatch.setattr(Objective, "forward", failing)
    with pytest.raises(SigmaviewError, match="stopped at step 20: the loss or its gradient was not finite"):
        sigmaview.fit(images("training")[:200], tmp_path / "m", **TINY | {"epochs": 20})
    saved = load_file(tmp_path / "m.partial" / "checkpoint.safetensors")
    assert all(values.isfinite().all() for values in saved.values()) and not (tmp_path / "m").exists()


def test_a_collapsed_model_is_an_error(tmp_path, monkeypatch):
    with_maps = sigmaview.nn.convnet.ConvNet.with_maps

    def constant(self, batch, depths):
        pooled, maps = with_maps(self, batch, depths)
        return pooled * 0 + 1, maps

    monkeypatch.setattr(sigmaview.nn.convnet.ConvNet, "with_maps", constant)
    with pytest.raises(SigmaviewError, match="collapsed"):
        sigmaview.fit(images("training")[:80], tmp_path / "m", **TINY)
    assert not (tmp_path / "m").exists()


def test_tensorboard_events_end_up_in_the_model(tmp_path):
    sigmaview.fit(images("training")[:60], tmp_path / "m", **TINY, tensorboard=True)
    assert b"effective_rank" in next((tmp_path / "m" / "tensorboard").iterdir()).read_bytes()
