"""Run whichever GPU results are still missing, in order: python benchmarks/gpu.py DATA --minutes 9

DATA is CIFAR-10 as cifar.py takes it. Nothing is downloaded. Each result is one file in results/gpu/, and a
training run that meets the time limit goes on from its checkpoint in --work. `--toy --device cpu` rehearses it.
Several copies, each with its own --only, may share a GPU and a --work. Each pauses the others while it times something.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import peer_training
import torch
from cifar import judge
from measuring import FIVE_SETS, RESULTS, median_seconds, save
from peer_scoring import Files
from PIL import Image
from sharing import alone, sharing
from sklearn.datasets import load_sample_images
from training_speed import Arrays, cifar_pool, compare_steps, our_steps, rate, write_photos

import sigmaview
from sigmaview.config import flatten
from sigmaview.data import PixelRule, build_pool, open_images
from sigmaview.errors import Interrupted
from sigmaview.recipes import make_config
from sigmaview.study.running import run_study

TOY = {"backbone": "convnet", "epochs": 1, "batch_size": 16, "projector_width": 32, "posterior_width": 32}
TOY_IMAGES = 100
SAVING_SECONDS = 15
BETAS = {
    "barlow": {"z": (1e-2, 1e-3, 1e-1), "h": (1e-3, 1e-4, 1e-2)},
    "vicreg": dict.fromkeys("zh", (1e-4, 1e-5, 1e-3)),
}


def fast(run):
    return {"compile": True, "capture": True} if run.device.type == "cuda" else {}


def paths_of_a_step(run):
    return {"ours_eager": {}, "ours_captured": fast(run) | {"compile": False}, "ours": fast(run)}


def conditions(config):
    return {"settings": flatten(config), "peer_uses_lightly": peer_training.HAS_LIGHTLY}


def tests(run):
    outcome = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/train/test_gpu.py"], cwd=RESULTS.parents[1]
    )
    if outcome.returncode:
        sys.exit("The gpu tests failed, so nothing after them can be trusted.")
    return {"passed": run.device.type == "cuda"}


def speed_32(run):
    pool, config = (
        cifar_pool(run.data / "train", TOY_IMAGES if run.toy else 50_000),
        make_config("paper-cifar10", run.changes),
    )
    dataset, steps = Arrays(pool.pixels, peer_training.two_views(config)), (1, 2) if run.toy else (33, 160)
    figures = compare_steps(pool, dataset, config, run.device, paths_of_a_step(run), *steps)
    h_prob = our_steps(pool, make_config("paper-cifar10", run.changes | fast(run) | {"space": "h"}), run.device)
    return conditions(config) | figures | {"ours_h_prob": rate(h_prob, config.batch_size, run.device, *steps)}


def speed_224(run):
    config = make_config("paper-imagenet", run.changes)
    with tempfile.TemporaryDirectory() as folder:
        paths = write_photos(
            map(Image.fromarray, load_sample_images().images), Path(folder), (500, 375), 32 if run.toy else 2048
        )
        pool, dataset = (
            build_pool(open_images(folder), PixelRule(448), "stream"),
            Files(paths, peer_training.two_views(config)),
        )
        steps, ours = (1, 1) if run.toy else (33, 48), {"ours": fast(run)}
        return conditions(config) | compare_steps(pool, dataset, config, run.device, ours, *steps, peers=["stock"])


def trained(name, settings, run):
    source, limit = open_images(run.data / "train"), TOY_IMAGES if run.toy else None
    settings = fast(run) | settings | run.changes | {"checkpoint_seconds": 60, "resume": True, "deadline": run.deadline}
    images = source.subset(range(limit)) if limit else source
    is_timed = settings["recipe"] == "scratch"
    with alone() if is_timed else nullcontext():
        model = sigmaview.fit(images, run.work / name, device=run.device, **settings)
    return {"timed_alone": is_timed} | judge(model, run.data, limit, with_labelled_detectors=True)


def long_cell(number, run):
    """One cell of the `long` study. Its records join the other results, as a study folder."""
    data = [(part, str(run.data / part)) for part in ("train", "test")]
    data += [("foreign", str(run.data / "foreign" / f"{name}.parquet")) for name in FIVE_SETS]
    options = {"overrides": fast(run) | run.changes, "limits": {"all": TOY_IMAGES} if run.toy else None}
    minutes = (run.deadline - time.monotonic()) / 60
    done = run_study("long", run.work / "long", data, shard=(number, 6), minutes=minutes, device=run.device, **options)
    if done["left"]:
        raise Interrupted(f"Cell {number} is not finished.")
    for part in ("plans", "results"):
        shutil.copytree(run.work / "long" / part, run.results / "long-study" / part, dirs_exist_ok=True)
    return done


def pretrained(run):
    """The GPU's machine has no network. Speed does not depend on the weights, so random ones stand in."""
    return {"pretrained": False} | ({"backbone": "test_vit", "size": 32, "projector_width": 32} if run.toy else {})


def score_in_detail(run):
    """Images a second through `score`, from files of 900 px, on the device and on this machine's CPU."""
    with tempfile.TemporaryDirectory() as folder:
        count, side = (24, 64) if run.toy else (256, 900)
        paths = write_photos(map(Image.fromarray, load_sample_images().images), Path(folder), (side, side), count)
        settings = pretrained(run) | {"detail": 64 if run.toy else 448, "epochs": 1}
        sigmaview.fit(paths[:64], run.work / "detail", device=run.device, overwrite=True, **settings)
        models = {"device": sigmaview.load(run.work / "detail", run.device), "cpu": sigmaview.load(run.work / "detail")}
        with alone():
            taken = median_seconds({name: partial(model.score, paths) for name, model in models.items()}, rounds=1)
        scores = [model.score(paths[-16:]) for model in models.values()]
    differing = int((scores[0]["foreign"] != scores[1]["foreign"]).sum())
    return {"images_a_second": {name: count / each for name, each in taken.items()}, "verdicts_that_differ": differing}


def tune_speed(run):
    """At the size that `tune` takes for small images."""
    config = make_config("tune", {"size": 84} | pretrained(run))
    pool = cifar_pool(run.data / "train", TOY_IMAGES if run.toy else 10_000, config.side)
    steps = (1, 2) if run.toy else (10, 100)
    return conditions(config) | compare_steps(pool, None, config, run.device, paths_of_a_step(run), *steps, peers=[])


def training_runs():
    """Yield each run's name and settings: the six variants, `scratch`, more seeds, then the ablations."""

    def paper(loss, space, seed=0, **changes):
        name = "-".join(["paper", loss, space, *(f"{key}={value}" for key, value in changes.items()), f"seed{seed}"])
        return name, {"recipe": "paper-cifar10", "loss": loss, "space": space, "seed": seed, **changes}

    variants = [(loss, space) for space in ("z", "h", "none") for loss in BETAS]
    yield from itertools.starmap(paper, variants)
    for epochs in (10, 100):  # meant to take about 30 seconds and 5 minutes; each result records its time
        yield (
            f"scratch-{epochs}-epochs",
            {"recipe": "scratch", "backbone": "resnet18", "batch_size": 256, "epochs": epochs, "compile": epochs > 10},
        )
    yield from (paper(*variant, seed) for seed in (1, 2) for variant in variants)
    for (loss, space), prior, draws in itertools.product(variants[:4], ("normal", "mixture"), (12, 1)):
        mine = loss == "barlow" and prior == "normal"
        yield from (paper(loss, space, beta=beta, prior=prior, draws=draws, mine=mine) for beta in BETAS[loss][space])


def work(name, measure, run):
    try:
        with sharing(run.work / "running"):
            given = {"commit": run.commit} if run.commit else {}
            save(name, given | measure(run), run.data_name, run.device, run.results)
    except Interrupted as stop:
        print(stop)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--data-name", default="CIFAR-10", help='such as "CIFAR-10, JPEG copy"')
    parser.add_argument("--commit", help="to record, where this copy of the code has no git history")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--results", type=Path, help="where the result files are (default: results/gpu)")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "sigmaview-gpu-runs")
    parser.add_argument("--only", nargs="+", default=[""], help="the results whose names contain these, in turn")
    parser.add_argument("--toy", action="store_true")
    run = parser.parse_args()
    run.work, run.changes = run.work / ("toy" if run.toy else "full"), TOY if run.toy else {}
    run.results = run.results or (run.work / "results" if run.toy or run.device.type != "cuda" else RESULTS / "gpu")
    end = time.monotonic() + 60 * run.minutes
    run.deadline = end - SAVING_SECONDS

    tasks = {"tests": tests, "speed-32px": speed_32, "speed-224px": speed_224}
    tasks |= {"score-in-detail": score_in_detail, "speed-tune": tune_speed}
    tasks |= {name: partial(trained, name, settings) for name, settings in training_runs()}
    tasks |= {f"long-cell-{number}": partial(long_cell, number) for number in range(1, 7)}
    wanted = dict.fromkeys(name for part in run.only for name in tasks if part in name)
    missing = [name for name in wanted if not (run.results / f"{name}.json").exists()]
    while missing and time.monotonic() < run.deadline:
        # A process of its own gives each task a clean device, and can be ended on time in any phase.
        process = multiprocessing.get_context("spawn").Process(target=work, args=(missing[0], tasks[missing[0]], run))
        process.start()
        process.join(end - time.monotonic())
        if process.is_alive():
            os.killpg(process.pid, signal.SIGKILL)
            (run.work / "running" / f"{process.pid}.group").unlink(missing_ok=True)
        elif process.exitcode:
            sys.exit(f"{missing[0]} failed.")
        missing = [name for name in missing if not (run.results / f"{name}.json").exists()]
    print(f"{len(missing)} result(s) still missing" + (f", from {missing[0]} on." if missing else "."))


if __name__ == "__main__":
    main()
