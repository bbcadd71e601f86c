import csv
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from samples import TINY, as_arguments

import sigmaview


@pytest.fixture
def start_two():
    """Start two processes as torchrun would, but with no agent to end the second when the first dies."""
    started = []

    def start(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        shared["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        for rank in "01":
            environment = os.environ | shared | {"RANK": rank}
            started.append(
                subprocess.Popen([sys.executable, *arguments], env=environment, stderr=subprocess.PIPE, text=True)
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(processes):
    for process in processes:
        errors = process.communicate(timeout=180)[1]
        assert process.returncode == 0, errors


def test_two_processes_give_one_processs_loss_and_gradients(start_two):
    finish(start_two(Path(__file__).with_name("two_process_gradients.py")))


def test_a_killed_process_ends_the_other_and_the_run_resumes_and_scores(start_two, digit_folder, tmp_path):
    settings = as_arguments(TINY | {"epochs": 3, "checkpoint_seconds": 0})
    fit = ["-m", "sigmaview", "fit", digit_folder, "-o", tmp_path / "m", "--resume", *settings]
    first, second = start_two(*fit)
    while first.poll() is None and not (tmp_path / "m.partial" / "checkpoint.safetensors").exists():
        time.sleep(0.01)
    second.kill()
    assert "Lost contact with another process" in first.communicate(timeout=60)[1] and first.returncode == 2

    finish(start_two(*fit))
    model = sigmaview.load(tmp_path / "m")
    assert model.metrics[-1]["epoch"] == 3

    many = tmp_path / "many.npy"
    np.save(
        many, np.random.default_rng(0).integers(256, size=(model.scorer.extractor.batch_size + 5, 8, 8), dtype=np.uint8)
    )
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    subprocess.run([*torchrun, "-m", "sigmaview", "score", tmp_path / "m", many, "-o", tmp_path / "s.csv"], check=True)
    rows, alone = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines())), model.score(many)
    assert [row["id"] for row in rows] == alone["id"].tolist()
    np.testing.assert_allclose([float(row["score"]) for row in rows], alone["score"], atol=1e-2)
