"""Result files of format 1, written out by hand: every later release has to open them."""

import csv
import io
import json

import pytest

from sigmaview import SigmaviewError
from sigmaview.study.reporting import write_report
from sigmaview.study.table import Entry, Table

DATA = {"name": "<cats>", "images": 1000, "digest": "0123456789abcdef"}


def write_result(folder, top1, draws=12, beta=0.01, seed=0, **training):
    settings = {"loss": "barlow", "space": "z", "beta": beta, "prior": "normal", "draws": draws, "seed": seed}
    linear = {"id": "linear-1", "name": "linear", "kind": "linear", "options": {}, "data": {"test": DATA}}
    result = {
        "format": 1,
        "key": f"{beta}-{draws}-{seed}",
        "setup": "one",
        "settings": settings | {"batch_size": 64, "a_setting_since_removed": 1},
        "train": DATA,
        "training": training,
        "evaluations": {"linear-1": linear | {"result": {"top1": top1}}},
    }
    (folder / "results").mkdir(exist_ok=True)
    (folder / "results" / f"{result['key']}.json").write_text(json.dumps(result))


def markdown(folder):
    write_report([folder])
    return (folder / "report.md").read_text(encoding="utf-8")


def test_seeds_give_mean_and_spread_and_unreliable_information_is_marked(tmp_path):
    write_result(tmp_path, 0.5, seed=0, mi_h_z=4.3, mi_v_h=4.1)
    write_result(tmp_path, 0.7, seed=1)
    text = markdown(tmp_path)
    assert "| Barlow Twins | Z-prob | 0.01 | *[paper 0.827]* | 0.600 ± 0.141 (n=2) *[paper 0.827]* |" in text
    assert "| 4.10 *[paper 3.50]* | *[paper 3.93]* | 4.30† *[paper 7.45†]* |" in text
    assert "Table 1" not in text
    assert "<cats>" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_draws_are_averaged_only_where_every_entry_has_both(tmp_path):
    write_result(tmp_path, 0.5, draws=12)
    write_result(tmp_path, 0.3, draws=1)
    assert "| 0.01 | *[paper 0.819]* | 0.400 *[paper 0.827]* |" in markdown(tmp_path)
    write_result(tmp_path, 0.2, beta=0.1)
    assert "| 0.01 | *[paper 0.819]* | 0.500 *[paper 0.827]* |" in markdown(tmp_path)


@pytest.mark.parametrize(
    ("text", "cause"), [('{"format": 2}', "later release"), ("{", "damaged"), ('{"format": 1}', "damaged")]
)
def test_a_file_that_cannot_be_understood_is_named(tmp_path, text, cause):
    write_result(tmp_path, 0.5)
    (tmp_path / "results" / "odd.json").write_text(text)
    with pytest.raises(SigmaviewError, match=rf"odd\.json.*{cause}"):
        write_report([tmp_path])


def test_a_folder_without_a_study_is_refused(tmp_path):
    with pytest.raises(SigmaviewError, match="holds no study"):
        write_report([tmp_path])


def test_a_report_removes_and_replaces_only_its_own_files(tmp_path):
    write_result(tmp_path, 0.5)
    out = tmp_path / "paper"
    mine = [out / name for name in ("figures/figure-1.png", "tables/cells_counted.csv", "tables/table-1.csv")]
    for path in [*mine, out / "report.md"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    with pytest.raises(SigmaviewError, match=r"report\.md.*would be lost"):
        write_report([tmp_path], out)
    (out / "report.md").rename(out / "draft.md")
    assert "tables/table-6.csv" in write_report([tmp_path], out)["files"]
    (result,) = (tmp_path / "results").iterdir()
    result.with_name("other.json").write_text(json.dumps(json.loads(result.read_text()) | {"key": "b", "setup": "b"}))
    write_report([tmp_path], out)
    assert not (out / "tables/table-6.csv").exists() and [path.read_text() for path in mine] == ["mine"] * 3


@pytest.mark.parametrize("name", ["=1+1", "<img src=x>", "![a](b)", "a|b\nc", "caf\udce9"])
def test_names_stay_text_in_tables(name):
    table = Table("t", name, name, ["Set"], [name], [([name], [Entry({0: 0.5})])])
    text = table.markdown().encode().decode()
    assert "<" not in text and "](" not in text and [line.count("|") for line in text.splitlines()[4:]] == [3] * 3
    (row,) = csv.DictReader(io.StringIO(table.csv().encode().decode()))
    assert not row["Set"].startswith("=") and not row["column"].startswith("=")
