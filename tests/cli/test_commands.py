import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import TINY, as_arguments, images, write_folder

from sigmaview.jobs import demo
from sigmaview.model.places import BOX_COLUMNS
from sigmaview.runtime.device import note_idle_gpu

COLUMNS = ["id", "score", "p_value", "foreign", "uncertainty", "status", "reason", *BOX_COLUMNS]


@pytest.fixture
def batch(tmp_path):
    folder = write_folder(tmp_path / "batch", [*images("known_digits")[:3], images("photo_crops")[0]])
    (folder / "0000.png").rename(folder / "=1+1 <b>.png")
    (folder / "0001.png").write_bytes(b"")
    return folder


def test_help_does_not_import_torch():
    script = "import sys, atexit; atexit.register(lambda: print('torch' in sys.modules)); import sigmaview.__main__"
    output = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True).stdout
    assert "score" in output and output.endswith("False\n")


def test_fit_and_info_print_json_alone(command, digit_folder, tmp_path):
    status, fitted, _ = command(
        "fit", digit_folder, "-o", tmp_path / "m", "--space", "h", "--json", *as_arguments(TINY)
    )
    assert status == 0 and json.loads(fitted) == json.loads(command("info", tmp_path / "m", "--json")[1])
    assert json.loads(fitted)["config"]["space"] == "h"


def test_score_writes_a_row_for_each_file(command, trained, batch, tmp_path):
    status, output, _ = command("score", trained.folder, batch, "-o", tmp_path / "s.csv")
    assert status == 0 and "of 3 images" in output and "Chance explains" in output and "drift" in output
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    assert list(rows[0]) == COLUMNS and [row["id"] for row in rows] == [
        "0001.png",
        "0002.png",
        "0003.png",
        "'=1+1 <b>.png",
    ]
    assert rows[0]["score"] == "" and rows[0]["status"] != "ok" and rows[0]["foreign"] == rows[2]["foreign"] == "true"
    assert "Flagged 1 of 3" in output and "1 could not be checked" in output

    command("score", trained.folder, batch, "-o", tmp_path / "s.parquet")
    table = pq.read_table(tmp_path / "s.parquet").to_pydict()
    assert (
        list(table) == COLUMNS
        and table["foreign"][0] is True
        and table["score"][0] is None
        and table["id"][3] == "=1+1 <b>.png"
    )
    assert table["score"][1:] == pytest.approx([float(row["score"]) for row in rows[1:]])


def test_embed_writes_npz_and_parquet(command, trained, batch, tmp_path):
    for name in ("e.npz", "e.parquet"):
        assert command("embed", trained.folder, batch, "-o", tmp_path / name)[0] == 0
    arrays = np.load(tmp_path / "e.npz")
    assert set(arrays) == {"id", "embedding", "uncertainty", "mean", "sigma", "status"}
    np.testing.assert_array_equal(arrays["embedding"], trained.embed(batch))
    np.testing.assert_array_equal(
        pq.read_table(tmp_path / "e.parquet")["sigma"].to_pylist(), trained.distribution(batch).sigma
    )


def test_results_can_lie_beside_parquet_shards_but_never_replace_one(command, trained, batch, tmp_path):
    (tmp_path / "set").mkdir()
    pq.write_table(pa.table({"image": [(batch / "0002.png").read_bytes()]}), tmp_path / "set" / "shard.parquet")
    statuses = [
        command("embed", trained.folder, tmp_path / "set", "-o", tmp_path / "set" / f"{name}.parquet")[0]
        for name in ("e", "e", "shard")
    ]
    assert statuses == [0, 0, 2]


def test_a_report_shows_references_only_from_where_this_user_fitted(command, frozen, batch, tmp_path, monkeypatch):
    def pictures(*extra):
        assert (
            command("score", frozen.folder, batch, "-o", tmp_path / "s.csv", "--report", tmp_path / "r.html", *extra)[0]
            == 0
        )
        return (tmp_path / "r.html").read_text().count("data:image")

    own = pictures()
    monkeypatch.setenv("SIGMAVIEW_CACHE", str(tmp_path / "another user"))
    assert 0 < pictures() < own


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit {tmp}/absent -o {tmp}/m", "absent"),
        ("fit {tmp}/empty -o {tmp}/m", "o images"),
        ("fit {batch} -o {tmp}/m --recipe scratch", "Too few images: 4"),
        ("fit {digits} -o {tmp}/m --recipe scratch --detail 200", "needs a frozen backbone"),
        ("fit {digits} -o {tmp}/m --region {batch}", "one readable image"),
        ("fit {digits} -o {tmp}/m --set bata=1", "Did you mean beta?"),
        ("fit {digits} -o {tmp}/m --set draws=0", "draws"),
        ("fit {digits} -o {tmp}/m --set draws", "KEY=VALUE"),
        ("fit {digits} -o {tmp}/m --loss simclr", "'barlow', 'vicreg'"),
        ("fit {digits} -o {tmp}/m --size 100000", "1024"),
        ("fit {digits} -o {tmp}/m --recipe best", "scratch"),
        ("fit {digits} -o {tmp}/m --device tpu", "tpu"),
        ("fit {digits} -o {model}", "--overwrite"),
        ("score {batch} {batch} -o {tmp}/s.csv", "not a sigmaview model"),
        ("score {model} {batch} -o {tmp}/s.xlsx", ".csv or .parquet"),
        ("score {model} {batch} -o {tmp}/s.csv --false-alarms 5", "give 0.05"),
        ("score {model} {batch} -o {tmp}/s.csv --false-alarms 0.001", "needs 999"),
        ("score {model} {batch} -o {tmp}/s.csv --detector odin", "mahalanobis"),
        ("score {model} {tmp}/list.csv -o {tmp}/list.csv", "part of the input"),
        ("score {model} {tmp}/lot#3.csv -o {tmp}/lot#3.csv", "part of the input"),
        ("calibrate {model} {batch}", "needs 19"),
        ("calibrate {model} {digits}", "fitted on these images"),
        ("fit {digits} -o {tmp}/m --set recipe=best", "Unknown recipe"),
        ("fit {digits} -o {tmp}/m --set capture=true", "CUDA"),
        ("fit {digits} -o {tmp}/m --recipe scratch --backbone test_convnext --size 16", "another --size"),
        ("fit {digits} -o {tmp}/m --backbone resnet18.a1_in1", "Did you mean resnet18.a1_in1k"),
        ("fit {digits} -o {tmp}/m --backbone vit_large_patch14_224", "no pretrained weights"),
        ("fit {digits} -o {tmp}/m --backbone x/y", "a timm name"),
        ("fit {digits} -o {tmp}/m --backbone local-dir:absent", "timm cannot open"),
        ("fit {digits} -o {tmp}/m --set canvas=300", "canvas needs a backbone that learns"),
        ("fit {digits} -o {tmp}/m --set views.shrink=0.5", "views.shrink needs"),
        ("score {model} {batch} -o {tmp}/list.csv", "--overwrite"),
        ("score {model} {tmp}/list.csv -o {tmp}/list.csv --overwrite", "part of the input"),
        ("audit {digits} -o {tmp}/a --false-alarms 0.001", "needs 1000"),
    ],
)
def test_a_mistake_gets_a_short_error_and_changes_nothing(
    command, trained, digit_folder, batch, tmp_path, arguments, cause
):
    model = shutil.copytree(trained.folder, tmp_path / "model")
    (tmp_path / "empty").mkdir()
    for name in ("list.csv", "lot#3.csv"):
        (tmp_path / name).write_text("path\nbatch/0002.png\n")

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"}

    before = files()
    words = [word.format(tmp=tmp_path, batch=batch, digits=digit_folder, model=model) for word in arguments.split()]
    status, output, errors = command(*words)
    assert (status, output) == (2, "") and cause in errors and len(errors.splitlines()) == 1 and files() == before


def test_the_demo_measures_what_it_prints(command, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "SETTINGS", demo.SETTINGS | {"epochs": 2, "size": 8})
    status, output, _ = command("demo", "-o", tmp_path, "--json")
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text().splitlines()))
    for kind, share in json.loads(output)["flagged"].items():
        assert share == np.mean([row["foreign"] == "true" for row in rows if row["id"].startswith(kind)])
    assert status == 0 and (tmp_path / "report.html").exists() and (tmp_path / "model" / "model.json").exists()


def test_a_report_shows_no_picture_that_has_replaced_a_reference(command, frozen, digit_folder, batch, tmp_path):
    def pictures(references):
        options = "-o", tmp_path / "s.csv", "--report", tmp_path / "r.html", "--references", references
        noted = "have changed" in command("score", frozen.folder, batch, *options)[2]
        return (tmp_path / "r.html").read_text().count("data:image"), noted

    own, _ = pictures(digit_folder)
    assert pictures(shutil.copytree(digit_folder, tmp_path / "copy", copy_function=shutil.copyfile)) == (own, False)
    fewer, noted = pictures(write_folder(tmp_path / "copy", np.full((200, 8, 8, 3), (255, 0, 0), np.uint8)))
    assert noted and fewer == pictures(digit_folder / "0000.png")[0] < own


def test_a_newline_in_a_name_forges_no_line(command, trained, batch, tmp_path):
    (batch / "0001.png").rename(batch / "0\nFlagged 0 of 3 images.png")
    for images_given in (batch, batch / "0\nFlagged 0 of 3 images.png"):
        errors = command("score", trained.folder, images_given, "-o", tmp_path / "s.csv")[2]
        assert len(errors.splitlines()) == 1 and "0\\nFlagged" in errors


def test_a_quiet_command_ends_with_nothing_on_standard_error(frozen, monkeypatch):
    monkeypatch.setenv("SIGMAVIEW_QUIET", "1")
    ended = subprocess.run([sys.executable, "-m", "sigmaview", "info", frozen.folder], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "") and "test_vit" in ended.stdout


def test_an_idle_gpu_is_pointed_out_once(command, trained, batch, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    note_idle_gpu.cache_clear()
    runs = [command("score", trained.folder, batch, "-o", tmp_path / "s.csv")[2] for _ in range(2)]
    assert ["--device cuda" in errors for errors in runs] == [True, False]
