import os
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import FROZEN, as_arguments, images, write_folder

COMMANDS = {
    "s.csv": "score {model} {batch} -o {out}/s.csv",
    "s.parquet": "score {model} {batch} -o {out}/s.parquet",
    "r.html": "score {model} {batch} -o {out}/s.csv --report {out}/r.html",
    "e.npz": "embed {model} {batch} -o {out}/e.npz",
    "m.onnx": "export {model} -o {out}/m.onnx --detector knn",
    "duplicates.csv": "audit {batch} -o {out} " + " ".join(as_arguments(FROZEN)),
}


@pytest.fixture
def run(command, trained, tmp_path):
    batch = write_folder(tmp_path / "batch", images("known_digits")[:22])
    (tmp_path / "out").mkdir()

    def run(name, *extra):
        words = [
            word.format(model=trained.folder, batch=batch, out=tmp_path / "out") for word in COMMANDS[name].split()
        ]
        return command(*words, *extra)[0]

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", COMMANDS)
def test_only_our_own_results_are_replaced_without_overwrite(run, name, tmp_path):
    path = tmp_path / "out" / name
    path.write_text("id,score,p_value,foreign,uncertainty,status,my notes\n")
    if name.endswith(".npz"):
        np.savez(path, images=images("training")[:3])
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"id": ["a"], "label": ["cat"]}), path)
    before = contents(tmp_path / "out")
    assert run(name) == 2 and contents(tmp_path / "out") == before
    assert run(name, "--overwrite") == 0 and path.read_bytes() != before[name]
    assert run(name) == 0


def test_a_result_keeps_its_permissions_and_its_link(run, tmp_path):
    (target := tmp_path / "latest").touch(0o600)
    (tmp_path / "out" / "s.parquet").symlink_to(target)
    assert run("s.parquet") == 0 and (tmp_path / "out" / "s.parquet").is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600 and len(pq.read_table(target)) == 22


@pytest.mark.parametrize("name", ["r.html", "m.onnx", "duplicates.csv"])
def test_sigterm_while_writing_leaves_the_old_files_and_nothing_else(run, name, tmp_path, monkeypatch):
    for each in ("s.csv", "scores.csv", name):
        (tmp_path / "out" / each).write_text("old")
    before, write_bytes = contents(tmp_path / "out"), Path.write_bytes

    def interrupted(path, content):
        write_bytes(path, content)
        if path.parent.name == "out":
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(Path, "write_bytes", interrupted)
    monkeypatch.setattr("sigmaview.model.export.onnx_bytes", lambda *_: b"new")
    assert run(name, "--overwrite") == 143
    (tmp_path / "out" / "embeddings.safetensors").unlink(missing_ok=name != "duplicates.csv")
    assert contents(tmp_path / "out") == before


def test_sigterm_between_the_renames_leaves_all_files_new(run, tmp_path, monkeypatch):
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *paths: [replace(*paths), os.kill(os.getpid(), signal.SIGTERM)])
    assert run("r.html") == 143 and set(contents(tmp_path / "out")) == {"s.csv", "r.html"}
