"""The default verdict on made-up parts under a fixed camera. A random transformer sees enough of them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from samples import PARTS, SCENE, images, parts, write_folder
from sklearn.metrics import roc_auc_score

import sigmaview
from sigmaview.config import ViewSettings
from sigmaview.data import open_images, read_batches
from sigmaview.data.everyday import everyday_view
from sigmaview.errors import SigmaviewError
from sigmaview.jobs.detail import TILE_PATCHES, tiling
from sigmaview.runtime.console import note_once


@pytest.fixture
def model(inspector):
    return inspector


@pytest.fixture(autouse=True)
def nothing_said_yet():
    note_once.cache_clear()


def flagged(model, pixels):
    return model.score(pixels)["foreign"].mean()


def test_fit_looks_closer_at_parts_in_their_own_proportions_and_finds_a_spot(model):
    assert model.info()["frame"] == (96, 144) and "looks closer at 144 x 96" in model.summary()[0]
    scores = sigmaview.load(model.folder).score(parts(20, 1, spot=True))
    assert scores["foreign"].all() and flagged(model, parts(100, 2)) < 0.1


def test_the_heat_lies_on_the_spot(model):
    (batch,) = read_batches(open_images(parts(1, 1, spot=True)), model.scorer.record.rule, [np.arange(1)])
    features = model.scorer.features(
        model.scorer.blank().new_tensor(batch.pixels), model.scorer.detectors["default"].needs()
    )
    (heat,) = model.scorer.detectors["default"].each_patch(features)
    assert heat.shape == (6, 9) and divmod(int(heat.argmax()), 9) in {(4, 7), (4, 8), (5, 7), (5, 8)}


def test_the_user_can_override_the_detail():
    frames = [sigmaview.fit(parts(4, 0), detail=detail, **PARTS).info()["frame"] for detail in (0, 200)]
    assert frames == [(32, 32), (160, 240)]


@pytest.mark.parametrize("aspect", [1, 4 / 3, 0.4, 16, 1e-4])
@pytest.mark.parametrize("side", [10, 448, 896, 2048])
def test_tiles_are_bounded_and_cover_a_frame_of_about_the_area_asked_for(side, aspect):
    detail = tiling(side, aspect, 14)
    height, width = detail.frame
    assert np.prod(detail.tile) <= TILE_PATCHES * 14**2 and 0.6 < height * width / max(side, 14) ** 2 < 2
    assert side < 100 or aspect < 0.01 or width / height == pytest.approx(aspect, rel=0.15)


def test_a_spot_is_seen_in_every_tile(monkeypatch):
    monkeypatch.setattr("sigmaview.jobs.detail.TILE_PATCHES", 16)
    model, spotted = sigmaview.fit(parts(30, 0), **PARTS), parts(4, 1)
    for image, (top, left) in zip(spotted, [(0, 0), (0, 88), (56, 0), (56, 88)], strict=True):
        image[top : top + 8, left : left + 8] = 255
    assert model.scorer.record.features.detail.tiles == (2, 2) and model.score(list(spotted))["foreign"].all()


def test_nothing_outside_the_region_counts(tmp_path):
    mask = np.zeros((32, 48), np.uint8)
    mask[:, :36] = 255
    sigmaview.fit(parts(30, 0), tmp_path / "m", region=mask, **PARTS)
    model, inside = sigmaview.load(tmp_path / "m"), parts(5, 1)
    inside[:, 20:28, 20:28] = 0
    np.testing.assert_array_equal(*(model.score(parts(5, 1, spot))["score"] for spot in (False, True)))
    assert flagged(model, inside) == 1
    with pytest.raises(SigmaviewError, match="Cannot resume"):
        sigmaview.fit(parts(30, 0), tmp_path / "m", region=255 - mask, resume=True, **PARTS)
    with pytest.raises(SigmaviewError, match="no white"):
        sigmaview.fit(parts(30, 0), region=0 * mask, **PARTS)


def test_everyday_changes_pass_unless_the_user_says_that_they_matter(model):
    dim = (parts(40, 3) * 0.9).astype(np.uint8)
    strict = sigmaview.fit(parts(60, 0), **PARTS, views={"keep_colour": True, "shift": 0, "recode": False})
    assert flagged(model, dim) < 0.2 and flagged(strict, dim) > 0.8


def test_a_view_with_every_change_off_is_the_plain_resize():
    image, settings = Image.fromarray(parts(1, 0)[0]), ViewSettings(exposure=0, shift=0, recode=False)
    for row in range(8):
        assert everyday_view(settings, 0, row, image, (40, 30)).tobytes() == image.resize((40, 30)).tobytes()


@pytest.mark.parametrize("intruder", [np.zeros_like(SCENE), parts(1, 9, spot=True)[0]])
def test_intruders_are_named_and_cost_no_catch(intruder, tmp_path):
    model = sigmaview.fit(write_folder(tmp_path, [*parts(38, 0), intruder, intruder[::-1]]), **PARTS)
    assert model.info()["intruders"] == ["0038.png", "0039.png"] and "0038.png" in model.summary()[1]
    assert model.info()["reference_images"] == model.info()["calibration_images"] == 38
    assert flagged(model, parts(20, 1, spot=True)) == 1


def test_faint_images_that_shade_into_the_rest_are_not_blank():
    gains = np.append(np.geomspace(0.01, 0.7, 12), np.ones(48))[:, None, None, None]
    faded = (100 + (parts(60, 0) - 100.0) * gains).astype(np.uint8)
    scores = sigmaview.fit(faded, detail=0, **PARTS).score([faded[1] + 1, np.zeros_like(SCENE)])
    assert (scores["reason"] == "blank frame").tolist() == [False, True]


def test_a_blank_frame_is_foreign_and_uncertain(model):
    scores = model.score([np.zeros_like(SCENE), np.full_like(SCENE, 200), parts(1, 1)[0]])
    assert scores["reason"][:2].tolist() == ["blank frame"] * 2 and scores["foreign"][:2].all()
    assert scores["uncertainty"][:2].min() > 1.4 > scores["uncertainty"][2]


@pytest.mark.parametrize("count", [6, 40])
def test_each_product_gets_a_model_and_a_rate_of_its_own(count):
    model = sigmaview.fit(np.concatenate([parts(54, 0), 255 - parts(count, 4)]), **PARTS)
    assert model.info()["kinds"] == 2 and model.info()["calibration_items"] == 54 + count
    assert flagged(model, parts(20, 1, spot=True)) == flagged(model, 255 - parts(20, 1, spot=True)) == 1
    assert max(flagged(model, parts(60, 2)), flagged(model, 255 - parts(60, 2))) < 0.15


def test_the_self_check_says_what_is_seen_and_warns_of_blindness(model):
    caught = model.info()["self_check"]
    assert caught["blank frame"] >= caught["spot of 16%"] >= 0.75 > caught["spot of 1%"]
    assert "catches faint spots from" in model.summary()[1] and "Warning" not in " ".join(model.summary()[:3])
    noise = np.random.default_rng(0).integers(256, size=(30, 8, 12, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    assert "Warning: it caught almost none" in sigmaview.fit(noise, detail=64, **PARTS).summary()[2]


def test_calibrate_leaves_out_an_odd_image_and_refuses_a_wrong_folder(command, model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "m")
    good = write_folder(tmp_path / "good", [*parts(23, 5), parts(1, 6, spot=True)[0]])
    status, output, errors = command("calibrate", folder, good)
    assert status == 0 and "0023.png" in errors and "catches faint spots" in output and "on 23 images" in output
    assert flagged(sigmaview.load(folder), parts(10, 1, spot=True)) == 1
    wrong = write_folder(tmp_path / "wrong", images("photo_crops"))
    assert "--force" in command("calibrate", folder, wrong)[2]
    assert sigmaview.load(folder).info()["calibration_images"] == 23
    assert json.loads(command("calibrate", folder, wrong, "--force", "--json")[1])["calibration_images"] == 40


@pytest.mark.parametrize("count", [1, 2, 3, 5, 12])
def test_few_references_give_scores_and_maps_and_no_promise(command, count, tmp_path):
    sigmaview.fit(list(parts(count, 0)), tmp_path / "m", **PARTS)
    scores = sigmaview.load(tmp_path / "m").score([*parts(10, 1), *parts(10, 2, spot=True)])
    assert scores["score"][:10].max() < scores["score"][10:].min() and scores["foreign"][10:].all()
    assert count > 5 or set(scores["reason"][10:]) == {"local defect"}
    assert scores["p_value"].min() == 1 / (count + 1) and np.isfinite(scores["uncertainty"]).all()
    batch, report = write_folder(tmp_path / "new", parts(2, 2, spot=True)), tmp_path / "r.html"
    status, output, _ = command("score", tmp_path / "m", batch, "-o", tmp_path / "s.csv", "--report", report)
    assert status == 0 and "No false-alarm rate is promised" in output and "Heat map: ordinary" in report.read_text()


def test_turned_copies_count_as_one_item():
    turned = [np.rot90(image[:, :64], count) for count in range(4) for image in parts(5, 0)]
    model = sigmaview.fit(turned, **PARTS)
    assert model.info()["calibration_items"] <= 5 and "No false-alarm rate is promised" in " ".join(model.summary())


def test_bgr_frames_get_a_message(model, capsys):
    model.score(parts(5, 1, spot=True))
    assert "BGR" not in capsys.readouterr().err
    assert flagged(model, parts(5, 1)[..., ::-1]) == 1 and "BGR order" in capsys.readouterr().err


def test_the_user_can_make_brightness_count(real_data):
    bottles = [np.asarray(Image.open(path)) for path in sorted(real_data.glob("inspection/bottle/train/*/*"))[:24]]
    strict = sigmaview.fit(bottles[:20], size=112, detail=0, epochs=1, views={"exposure": 0})
    scores = strict.score([(pixels * 0.85).astype(np.uint8) for pixels in bottles[20:]])
    assert set(scores["reason"]) == {"colour or position"} and scores["foreign"].all()


def test_photos_of_one_kind_of_thing_are_judged_by_what_they_show(real_data):
    own, others = (sorted(real_data.glob(f"flowers/{name}/*")) for name in ("sunflowers", "dandelion"))
    scores = sigmaview.fit(own[::8], epochs=1).score(own[2::16] + others[::16])["score"]
    assert roc_auc_score(np.arange(26) >= 13, scores) > 0.95
