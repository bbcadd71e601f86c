import csv
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter
from samples import PARTS, TINY, images, parts, scenes, write_folder

import sigmaview
from sigmaview.data import open_images
from sigmaview.errors import SigmaviewError

pytestmark = pytest.mark.usefixtures("plain_map")


def named(found):
    return {name: sorted(rows) for name, rows in found.findings.items() if rows}


def test_a_clean_folder_of_look_alike_parts_has_no_copies_and_shows_its_stains():
    found = sigmaview.audit(np.concatenate([parts(38, 0), parts(2, 1, spot=True)]), **PARTS)
    assert named(found) == {"foreign": [38, 39]} and found.duplicates == []


def test_each_spoilt_image_is_named_even_where_they_are_many(tmp_path):
    pixels = np.concatenate([parts(34, 0), parts(2, 1, spot=True), np.zeros((4, 64, 96, 3), np.uint8)])
    pixels[0] //= 12
    (write_folder(tmp_path, pixels) / "0001.png").write_bytes(b"")
    found = sigmaview.audit(tmp_path, **PARTS)
    spoilt = {"foreign": [34, 35], "dark": [0], "blank": [36, 37, 38, 39], "unreadable": [1], "copy": [37, 38, 39]}
    assert named(found) == spoilt and found.clean == [*range(2, 34)]
    assert found.scores["foreign"][[1, *range(34, 40)]].all() and found.scores["findings"][37] == "blank; copy"


def test_a_blurred_image_is_found_and_its_sharp_original_kept():
    pixels = scenes(30, 0)
    pixels[29] = Image.fromarray(pixels[3]).filter(ImageFilter.GaussianBlur(4))
    found = sigmaview.audit(pixels, **PARTS)
    assert found.findings["blurred"] == [29] and 3 in found.clean


def test_copies_of_intruders_beyond_the_bank_do_not_hide_them():
    pixels = np.concatenate([images("training")[:300], images("photo_crops")[:3].repeat(4, axis=0)])
    found = sigmaview.audit(pixels, bank_size=100, **PARTS)
    assert {(row - 300) // 4 for row in found.strangest[:3]} == {0, 1, 2}
    assert all([*range(start, start + 4)] in found.duplicates for start in (300, 304, 308))


def test_a_rate_flags_that_share_and_a_model_or_a_trained_recipe_can_describe(inspector):
    assert sigmaview.audit(images("training")[:60], false_alarms=0.05, **TINY).scores["foreign"].sum() == 3
    found = sigmaview.audit(parts(20, 5), model=inspector.folder)
    embeddings = inspector.embed(parts(20, 5))
    assert ((found.embeddings * embeddings).sum(axis=1) / np.linalg.norm(embeddings, axis=1)).min() > 0.99
    with pytest.raises(SigmaviewError, match="leave size out"):
        sigmaview.audit(parts(20, 5), model=inspector, size=32)


def test_leaks_and_the_clean_manifest_of_images_inside_a_file(tmp_path):
    test, train = scenes(24, 0), scenes(10, 1)
    train[2], train[7] = test[5, :, ::-1], test[9]
    np.savez(tmp_path / "test.npz", images=test, labels=np.arange(24) % 2 - 1)
    found = sigmaview.audit(
        tmp_path / "test.npz", tmp_path / "out", against=write_folder(tmp_path / "train", train), **PARTS
    )
    leaks = pd.read_csv(tmp_path / "out" / "leaks.csv")
    assert list(leaks["id"]) == list(map(type(leaks["id"][0]), found.scores["id"][[5, 9]]))
    assert list(leaks["against_id"]) == ["0002.png", "0007.png"] and not {5, 9} & set(found.clean)
    clean = open_images(tmp_path / "out" / "clean.csv")
    assert list(clean.labels) == [str(row % 2 - 1) for row in found.clean]
    assert np.array_equal(clean.fetcher()(np.arange(len(clean))), test[found.clean])
    assert sigmaview.fit(tmp_path / "out" / "clean.csv", **PARTS).scorer.record.reference_ids[0] == clean.ids[0]


def test_a_folder_of_splits_shares_its_labels_and_its_manifest_trains_on_one(tmp_path):
    seen, made = scenes(20, 0), parts(20, 0)
    for name, pixels in {
        "train/scenes": seen[:15],
        "train/parts": [*made[:15], seen[1]],
        "test/scenes": [*seen[15:], seen[0, ::-1]],
        "test/parts": made[15:],
        "ground_truth/parts": made[:2] * 0,
    }.items():
        write_folder(tmp_path / "all" / name, pixels)
    found = sigmaview.audit(tmp_path / "all", tmp_path / "out", **PARTS)
    findings = dict(zip(found.scores["id"], found.scores["findings"], strict=True))
    assert set(found.scores["label"]) == {"scenes", "parts"} and len(findings) == 42
    assert (findings["test/scenes/0005.png"], list(found.leaks["against_id"])) == ("leak", ["train/scenes/0000.png"])
    assert (findings["train/parts/0015.png"], findings["train/scenes/0001.png"]) == ("copy; wrong label", "")
    trained_on = open_images(tmp_path / "out" / "clean.csv", prefer="train").ids
    assert len(trained_on) > 25 and all("/all/train/" in name for name in trained_on)
    with pytest.raises(SigmaviewError, match="The two sets share 31"):
        sigmaview.audit(tmp_path / "all" / "train", against=tmp_path / "all", **PARTS)


def test_awkward_names_survive_the_clean_manifest(tmp_path):
    folder = write_folder(tmp_path / "photos" / "=cats", scenes(22, 0))
    names = ['a,b"c.png', "back\\slash.png", "é 猫.png", os.fsdecode(b"caf\xe9.png"), " padded.png"]
    for row, name in enumerate(names):
        (folder / f"{row:04}.png").rename(folder / name)
    found = sigmaview.audit(folder.parent, tmp_path / "out", false_alarms=0.05, **PARTS)
    clean = open_images(tmp_path / "out" / "clean.csv")
    expected = open_images(folder.parent).fetcher()(np.array(found.clean))
    assert clean.fetcher()(np.arange(len(clean))) == expected and set(clean.labels) == {"=cats"}
    with (tmp_path / "out" / "clean.csv").open(encoding="utf-8") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


def test_a_second_audit_reads_only_what_changed_and_gives_a_fresh_one_s_result(tmp_path, capsys):
    folder, settings = write_folder(tmp_path / "photos", scenes(30, 0)), PARTS | {"precision": "fp32"}
    sigmaview.audit(folder, tmp_path / "out", **settings)
    shutil.copy2(folder / "0001.png", folder / "0002.png")
    (folder / "0003.png").unlink()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    again = sigmaview.audit(folder, tmp_path / "out", **settings)
    assert "Read 1 images. The other 28" in capsys.readouterr().err and again.duplicates == [[1, 2]]
    pd.testing.assert_frame_equal(
        pd.DataFrame(again.scores), pd.DataFrame(sigmaview.audit(folder, **settings).scores), atol=0.02
    )
    sigmaview.audit(folder, tmp_path / "out", **settings | {"seed": 1})
    assert "as in the last audit" not in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_an_edited_manifest_is_not_replaced(tmp_path):
    folder, clean = write_folder(tmp_path / "photos", scenes(24, 0)), tmp_path / "out" / "clean.csv"
    sigmaview.audit(folder, clean.parent, **PARTS)
    with pytest.raises(SigmaviewError, match="part of the input"):
        sigmaview.audit(clean, clean.parent, **PARTS)
    clean.write_text(edited := clean.read_text() + "mine.png,cat\n")
    with pytest.raises(SigmaviewError, match="has been edited"):
        sigmaview.audit(folder, clean.parent, **PARTS)
    assert clean.read_text() == edited
