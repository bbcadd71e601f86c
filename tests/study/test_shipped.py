"""Every shipped study, at toy size."""

import csv
import json

import pytest
from PIL import Image

from sigmaview.study import running
from sigmaview.study.cells import cells_of
from sigmaview.study.definition import read_study, shipped_names
from sigmaview.study.evaluations import evaluations_of
from sigmaview.study.reporting import write_report
from sigmaview.study.running import run_study

ON_CIFAR = ["paper", "small", "ood", "prior", "beta", "draws", "information"]
QUICK = {"seeds": [0], "linear.epochs": 2}


def entries(folder, name):
    with (folder / "tables" / f"{name}.csv").open(encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


def run(name, folder, roles, toy):
    evaluations = read_study(name).evaluations
    data = [(role, path) for role, path in roles.items() if role != "foreign" or "ood" in evaluations]
    overrides = toy | {key: value for key, value in QUICK.items() if key == "seeds" or "linear" in evaluations}
    return run_study(name, folder, data, overrides=overrides)


@pytest.fixture(scope="module")
def paper(tmp_path_factory, roles, toy):
    folder = tmp_path_factory.mktemp("paper")
    assert run("paper", folder, roles, toy) == {"cells": 50, "done_before": 0, "done_now": 50, "left": 0}
    write_report([folder])
    return folder


def test_no_study_is_left_untested():
    assert sorted([*ON_CIFAR, "imagenet", "long"]) == shipped_names()


@pytest.mark.parametrize("number", range(3, 10))
def test_each_number_of_the_paper_has_ours_beside_it(paper, number):
    published = [entry for entry in entries(paper, f"table-{number}") if entry["paper"]]
    assert len(published) == {3: 32, 4: 24, 5: 12, 6: 24, 7: 76, 8: 76, 9: 91}[number]
    assert all(entry["mean"] for entry in published)


@pytest.mark.parametrize("number", range(3, 9))
def test_each_figure_shows_results(paper, number):
    path = paper / "figures" / f"figure-{number}.png"
    colours = Image.open(path).convert("RGB").getcolors(256)
    assert sum(count for count, (red, _, blue) in colours if abs(red - blue) > 50) > 100
    assert path.stat().st_size < 40_000


def test_results_are_small_and_hold_no_paths(paper, roles):
    for path in [*paper.glob("results/*"), *paper.glob("plans/*"), paper / "report.md"]:
        assert str(paper.parent) not in path.read_text(encoding="utf-8")
    assert max(path.stat().st_size for path in paper.glob("results/*")) < 16_000
    result = json.loads(next(paper.glob("results/*")).read_text())
    assert (result["format"], result["train"]["name"], result["hardware"]["device"]) == (1, "train", "cpu")


@pytest.mark.parametrize("name", ON_CIFAR)
def test_studies_that_share_a_folder_train_nothing_twice(paper, roles, toy, name, monkeypatch):
    monkeypatch.setattr("sigmaview.jobs.fit.Trainer", None)
    if name == "ood":  # it has no linear evaluation to shorten, so its probe is another: one cell shows that it runs
        monkeypatch.setattr(running, "cells_of", lambda *arguments: cells_of(*arguments)[:1])
    result = run(name, paper, roles, toy)
    assert (result["left"], result["done_now"]) == (0, name == "ood")


def test_the_long_study_measures_along_the_way_what_it_measures_at_the_end(tmp_path, roles, toy):
    done = run_study(
        "long", tmp_path, roles.items(), overrides=toy | QUICK | {"epochs": 3, "evaluate_every": 3, "precision": "fp32"}
    )
    assert done["left"] == 0 and "figures/setup-1-curves.png" in write_report([tmp_path])["files"]
    for result in (json.loads(path.read_text()) for path in tmp_path.glob("results/*")):
        curves, final = result["curves"], {each["kind"]: each["result"] for each in result["evaluations"].values()}
        assert curves["epoch"] == [1, 3] and curves["knn"][-1] == final["knn"]["top1"]
        for name in ("sigma_mean", "sigma_std"):
            assert curves[f"auroc/{name}/foreign.static"][-1] == pytest.approx(
                final["ood"]["detectors"][name]["mean_auroc"], abs=0.03
            )


def test_the_shipped_grids_agree_on_mine():
    cells = [cell for name in ON_CIFAR for cell in cells_of(read_study(name), {}, "data")]
    assert len({cell.key for cell in cells}) == len({(cell.key, cell.config.mine) for cell in cells}) == 3 * 50 + 16


def test_imagenet_fills_tables_one_and_two(tmp_path, roles, toy):
    options = {
        each.name: (each.options.epochs, each.options.batch_size) for each in evaluations_of(read_study("imagenet"))
    }
    assert [options[name] for name in ("inaturalist", "sun397", "flowers102")] == [(50, 256), (50, 256), (80, 128)]

    (tmp_path / "1percent.txt").write_text("dark0.png\ndark1.png\nlight0.png\n")
    prefixes = ("", "inaturalist.", "sun397.", "flowers102.")
    data = [(prefix + split, roles[split]) for prefix in prefixes for split in ("train", "test")]
    data.append(("semi_1.labels", str(tmp_path / "1percent.txt")))
    run_study("imagenet", tmp_path, data, overrides=toy | QUICK | {"finetune.epochs": 1})
    write_report([tmp_path])
    both = entries(tmp_path, "table-1") + entries(tmp_path, "table-2")
    assert [bool(entry["mean"] and entry["paper"]) for entry in both] == [True] * 36
    done = json.loads(next(tmp_path.glob("results/*")).read_text())["evaluations"].values()
    assert [each["result"]["images"]["train"] for each in done if each["kind"] == "finetune"] == [3, 4]
