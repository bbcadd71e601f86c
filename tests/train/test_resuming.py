import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from samples import CRITIC_WIDTH, FROZEN, TINY, as_arguments

import sigmaview
from sigmaview.errors import Interrupted, SigmaviewError
from sigmaview.model import folder_swap
from sigmaview.recipes import RECIPES

LONGER = TINY | {"epochs": 4, "checkpoint_seconds": 0, "mine": True, "prior": "mixture", "draws": 2}
COMMAND_LINE = f"import sigmaview.train.mine as mine; mine.HIDDEN = {CRITIC_WIDTH}; import sigmaview.__main__"


def stop_once(folder, out, **settings):
    with pytest.raises(Interrupted, match="--resume"):
        sigmaview.fit(folder, out, resume=True, deadline=0, **settings)


def assert_same_model(one, other):
    torch.testing.assert_close(one.scorer.extractor.state_dict(), other.scorer.extractor.state_dict(), rtol=0, atol=0)
    assert (one.scorer.calibrations["default"].scores == other.scorer.calibrations["default"].scores).all()


@pytest.fixture(scope="module")
def left_alone(digit_folder):
    return sigmaview.fit(digit_folder, **LONGER)


def test_signals_and_kills_change_no_bit(digit_folder, left_alone, tmp_path):
    checkpoint, moments = tmp_path / "m.partial" / "checkpoint.safetensors", random.Random(0)
    arguments = [sys.executable, "-c", COMMAND_LINE, "fit", digit_folder, "-o", tmp_path / "m", "--resume"]
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        before = checkpoint.stat().st_mtime_ns if checkpoint.exists() else None
        run = subprocess.Popen([*arguments, *as_arguments(LONGER)], stderr=subprocess.PIPE, text=True)
        while run.poll() is None and (not checkpoint.exists() or checkpoint.stat().st_mtime_ns == before):
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.1))
        run.send_signal(number)
        errors = run.communicate(timeout=60)[1]
        assert run.returncode == (-number if number == signal.SIGKILL else 128 + number), errors
    resumed = sigmaview.fit(digit_folder, tmp_path / "m", resume=True, **LONGER)
    assert_same_model(resumed, left_alone)
    assert [line["step"] for line in resumed.metrics] == [line["step"] for line in left_alone.metrics]
    assert not (tmp_path / "m.partial").exists()


def test_a_frozen_run_resumes(digit_folder, frozen, tmp_path):
    stop_once(digit_folder, tmp_path / "m", **FROZEN)
    assert_same_model(sigmaview.fit(digit_folder, tmp_path / "m", resume=True, **FROZEN), frozen)


def test_a_log_that_fails_costs_no_step(digit_folder, trained, tmp_path):
    def on_log(line):
        epochs.append(line["epoch"])
        raise ConnectionError

    epochs = []
    for _ in trained.metrics:
        with pytest.raises(ConnectionError):
            sigmaview.fit(digit_folder, tmp_path / "m", resume=True, on_log=on_log, **TINY)
    resumed = sigmaview.fit(digit_folder, tmp_path / "m", resume=True, **TINY)
    assert epochs == [line["epoch"] for line in resumed.metrics] == [1, 2]
    assert_same_model(resumed, trained)


def test_resume_names_what_changed(digit_folder, tmp_path):
    folder = shutil.copytree(digit_folder, tmp_path / "images")
    stop_once(folder, tmp_path / "m", **TINY)
    with pytest.raises(SigmaviewError, match="unfinished run"):
        sigmaview.fit(folder, tmp_path / "m", **TINY)
    with pytest.raises(SigmaviewError, match="seed was 0 and is now 1"):
        sigmaview.fit(folder, tmp_path / "m", resume=True, seed=1, **TINY)
    os.utime(folder / "0003.png", (0, 0))
    with pytest.raises(SigmaviewError, match="images were added, removed or changed"):
        sigmaview.fit(folder, tmp_path / "m", resume=True, **TINY)
    assert (tmp_path / "m.partial" / "checkpoint.safetensors").exists()


def test_a_run_resumes_after_its_recipe_has_changed(digit_folder, trained, tmp_path, monkeypatch):
    stop_once(digit_folder, tmp_path / "m", **TINY)
    monkeypatch.setitem(RECIPES, "scratch", RECIPES["scratch"] | {"lr": 0.1, "learned_share": 0.5})
    with pytest.raises(SigmaviewError, match=r"lr was 0\.003 and is now 0\.1"):
        sigmaview.fit(digit_folder, tmp_path / "m", resume=True, lr=0.1, **TINY)
    assert_same_model(sigmaview.fit(digit_folder, tmp_path / "m", resume=True, **TINY), trained)


def test_resuming_a_finished_run_returns_it_and_refuses_another(digit_folder, trained):
    assert sigmaview.fit(digit_folder, trained.folder, resume=True, **TINY).scorer.record == trained.scorer.record
    with pytest.raises(SigmaviewError, match="epochs was 2 and is now 3"):
        sigmaview.fit(digit_folder, trained.folder, resume=True, **TINY | {"epochs": 3})


def test_two_runs_cannot_write_to_one_folder(digit_folder, tmp_path):
    with folder_swap.claimed(tmp_path / "m"), pytest.raises(SigmaviewError, match="Another run is writing"):
        sigmaview.fit(digit_folder, tmp_path / "m", **TINY)
