import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from samples import FROZEN, TINY, images, write_folder

import sigmaview
from sigmaview.data import open_images, read_batches
from sigmaview.errors import SigmaviewError
from sigmaview.kernels import search
from sigmaview.model.export import OUTPUTS, onnx_bytes
from sigmaview.views.degrade import DEGRADATIONS


@pytest.fixture(scope="module")
def mixed():
    return np.concatenate([images("known_digits")[:300], images("withheld_digits"), images("photo_crops")])


def scoring_pixels(model, source):
    return next(read_batches(open_images(source), model.scorer.record.rule, [np.arange(len(source))])).pixels


def test_photos_are_caught(fitted):
    assert fitted.score(images("photo_crops"))["foreign"].mean() > 0.9


@pytest.mark.parametrize("settings", [TINY | {"epochs": 1, "holdout": 0.5}, FROZEN | {"size": 32}])
def test_the_false_alarm_rate_holds(settings):
    """Over these 900 or more calibration images and 1,900 new ones, the share has a deviation of about 0.012."""
    digits, shares = np.concatenate([images("training"), images("known_digits")]), []
    for seed in range(4):
        known, new = np.split(np.random.default_rng(seed).permutation(digits), [480])
        source = open_images(known)
        source.groups = source.ids  # or similar digits would count as shots of one item, which lowers the rate
        shares.append(sigmaview.fit(source, seed=seed, **settings).score(new[:480], 0.1)["foreign"].mean())
    assert np.mean(shares) == pytest.approx(0.1, abs=0.025)


def test_several_threads_get_the_scores_of_one(fitted, mixed):
    model, parts = sigmaview.load(fitted.folder), np.array_split(mixed[::4], 12)
    with ThreadPoolExecutor(6) as threads:
        together = list(threads.map(model.score, parts))
    np.testing.assert_equal(together, [fitted.score(part) for part in parts])


def test_only_what_an_output_needs_is_computed(fitted, mixed, monkeypatch):
    model, calls = sigmaview.load(fitted.folder), []
    model.network.projector.register_forward_hook(lambda *_: calls.append("projector"))
    model.scorer.extractor.uncertainty.register_forward_hook(lambda *_: calls.append("uncertainty"))
    products = search._products
    monkeypatch.setattr(search, "_products", lambda *given: calls.append(given[1].data_ptr()) or products(*given))
    model.embed(mixed[:3, None])
    assert calls == []
    model.score(images("photo_crops")[:3, None])
    assert "projector" not in calls and "uncertainty" in calls and len(set(calls)) == len(calls)
    model.distribution(mixed[:3, None])
    assert calls[-1] == "projector"


def test_a_reloaded_model_gives_the_same_results(fitted, mixed):
    again = sigmaview.load(fitted.folder)
    for detector in fitted.detector_names:
        np.testing.assert_equal(again.score(mixed[::9], 0.1, detector), fitted.score(mixed[::9], 0.1, detector))
    np.testing.assert_equal(tuple(again.distribution(mixed[:5])), tuple(fitted.distribution(mixed[:5])))


def test_a_score_does_not_depend_on_its_batch(fitted, mixed):
    together = fitted.score(mixed)
    for row in (0, 150, 379):
        alone = fitted.score([Image.fromarray(mixed[row])])
        assert alone["score"][0] == pytest.approx(together["score"][row], abs=1e-4)
        assert alone["uncertainty"][0] == pytest.approx(together["uncertainty"][row], rel=1e-4)


def test_the_network_is_a_plain_module_that_gives_the_embedding(fitted, mixed):
    expected = fitted.network(torch.from_numpy(scoring_pixels(fitted, mixed[:4, None])).permute(0, 3, 1, 2) / 255)
    embeddings = sigmaview.load(fitted.folder, precision="fp32").embed(mixed[:4, None])
    assert embeddings.dtype == np.float32
    np.testing.assert_allclose(embeddings, expected.detach(), atol=1e-4)


def test_a_reference_scored_again_is_not_its_own_neighbour(frozen, digit_folder):
    again = frozen.score(digit_folder, detector="knn")["score"]
    np.testing.assert_allclose(np.sort(again), frozen.scorer.calibrations["knn"].scores, atol=1e-3)
    assert 0.4 < frozen.score(digit_folder)["p_value"].mean() < 0.65


@pytest.mark.parametrize("kind", ["crop", "noise"])
def test_uncertainty_rises_under_degradation(fitted, kind):
    clean = torch.from_numpy(scoring_pixels(fitted, images("known_digits")[:100])).permute(0, 3, 1, 2) / 255
    degraded = DEGRADATIONS[kind](clean, torch.full((100,), 0.8), torch.Generator())
    with torch.no_grad():
        assert (
            fitted.scorer.extractor(degraded, ["uncertainty"]).uncertainty
            > fitted.scorer.extractor(clean, ["uncertainty"]).uncertainty
        ).float().mean() > 0.85


def test_pretrained_features_tell_flowers_from_steel_and_grow_uncertain_under_every_degradation(real_data):
    flowers, steel = (sorted((real_data / name).glob("*/*.jpg")) for name in ("flowers", "steel"))
    try:
        model = sigmaview.fit(flowers[::25])
    except SigmaviewError as error:
        if "could not be loaded" not in str(error):
            raise
        pytest.skip("the pretrained weights cannot be downloaded")
    assert model.score(steel[::90])["foreign"].mean() > 0.8 > 0.2 > model.score(flowers[1::25])["foreign"].mean()
    clean = torch.from_numpy(scoring_pixels(model, flowers[2::84])).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        before = model.scorer.extractor(clean, ["uncertainty"]).uncertainty
        for kind, degrade in DEGRADATIONS.items():
            after = model.scorer.extractor(
                degrade(clean, torch.full((len(clean),), 0.6), torch.Generator()), ["uncertainty"]
            ).uncertainty
            assert (after > before).float().mean() > (0.7 if kind == "occlusion" else 0.9)


def test_unreadable_files_keep_their_rows(trained, tmp_path):
    write_folder(tmp_path, images("known_digits")[:3])
    (tmp_path / "0001.png").write_bytes(b"")
    scores = trained.score(tmp_path)
    assert [status == "ok" for status in scores["status"]] == [True, False, True] and scores["foreign"][1]
    assert (
        np.isnan(scores["p_value"]).tolist()
        == np.isnan(trained.embed(tmp_path)).all(axis=1).tolist()
        == [False, True, False]
    )
    with pytest.raises(SigmaviewError, match="could be read"):
        trained.score(tmp_path / "0001.png")


@pytest.mark.parametrize("settings", [TINY, FROZEN])
def test_identical_images_give_finite_scores_and_no_alarms(settings):
    copies = images("training")[[0] * 50]
    model = sigmaview.fit(copies, **settings)
    scores = model.score(np.concatenate([copies[:2], images("photo_crops")[:1]])[:, None])
    assert np.isfinite([scores["score"], scores["uncertainty"]]).all() and scores["foreign"].tolist() == [
        False,
        False,
        True,
    ]


def test_the_fewest_images_work_and_one_fewer_is_refused():
    assert len(sigmaview.fit(images("training")[:40], **TINY).scorer.calibrations["default"].scores) >= 19
    with pytest.raises(SigmaviewError, match="Too few images: 39"):
        sigmaview.fit(images("training")[:39], **TINY)


def test_calibrate_sets_a_new_threshold_and_passes_over_references(frozen, tmp_path):
    model = sigmaview.load(shutil.copytree(frozen.folder, tmp_path / "m"))
    dimmed = images("known_digits") // 2 + 100
    assert model.score(dimmed[200:])["foreign"].mean() > 0.5
    model.calibrate(np.concatenate([dimmed[:200], images("training")[:10]]))
    again = sigmaview.load(tmp_path / "m")
    assert (
        len(again.scorer.calibrations["default"].scores) == 200 and again.score(dimmed[200:])["foreign"].mean() < 0.12
    )
    with pytest.raises(SigmaviewError, match="Only 0 image"):
        model.calibrate(images("training")[:30])


def test_a_few_items_shot_many_times_do_not_make_every_new_item_foreign():
    noise = np.random.default_rng(0).normal(0, 1, (40, 16, 16))
    model = sigmaview.fit((images("training")[:8].repeat(5, axis=0) + noise).clip(0, 255).astype(np.uint8), **FROZEN)
    assert (
        model.scorer.calibrations["default"].items == 8 and model.score(images("known_digits"))["foreign"].mean() < 0.3
    )


def test_small_sets_give_uniform_p_values_on_new_images():
    models = [sigmaview.fit(images("training")[start : start + 25], **FROZEN) for start in range(0, 300, 25)]
    assert 0.45 < np.mean([model.score(images("known_digits")[:100])["p_value"] for model in models]) < 0.62


def test_a_model_keeps_its_precision(tmp_path):
    sigmaview.fit(images("training")[:40], tmp_path / "m", precision="fp32", **TINY)
    assert (
        not sigmaview.load(tmp_path / "m").scorer.extractor.bf16
        and sigmaview.load(tmp_path / "m", precision="bf16").scorer.extractor.bf16
    )


def test_onnxruntime_gives_the_same_verdicts(fitted, mixed, tmp_path):
    (tmp_path / "model.onnx").write_bytes(onnx_bytes(fitted.scorer))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_modelmeta().custom_metadata_map["size"] == str(fitted.config.size)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"] and b"sigmaview/" not in (
        tmp_path / "model.onnx"
    ).read_bytes()
    source = np.concatenate([mixed, images("training")[:5]])
    pixels, exact = scoring_pixels(fitted, source), sigmaview.load(fitted.folder, precision="fp32").score(source)
    for batch in (1, 7):
        outputs = [session.run(OUTPUTS[:4], {"images": pixels[at : at + batch]}) for at in range(0, len(pixels), batch)]
        _, uncertainty, score, p_value = map(np.concatenate, zip(*outputs, strict=True))
        np.testing.assert_allclose([score, uncertainty], [exact["score"], exact["uncertainty"]], atol=2e-3)
        np.testing.assert_array_equal(p_value <= 0.05, fitted.score(source)["foreign"])
