"""With the real pandas, scikit-learn and Hugging Face datasets."""

import json
import pickle

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from samples import PARTS, images, parts, scenes, write_folder
from sklearn.base import clone, is_outlier_detector
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import sigmaview
from sigmaview.sklearn import Detector, Embedder

SETTINGS = {name: value for name, value in PARTS.items() if name != "recipe"}


@pytest.mark.parametrize("kind", [Embedder, Detector])
def test_the_estimators_keep_the_conventions(kind):
    for name in (
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "get_params_invariance",
        "set_params",
    ):
        getattr(estimator_checks, f"check_{name}")(kind.__name__, kind())
    with pytest.raises(NotFittedError):
        getattr(kind(), "transform" if kind is Embedder else "predict")(parts(1, 0))


def test_an_embedder_works_in_a_cross_validated_pipeline():
    digits = load_digits()
    pipeline = make_pipeline(Embedder(settings=SETTINGS), StandardScaler(), LogisticRegression(max_iter=300))
    pixels, labels = (15 * digits.images[:200]).astype(np.uint8), digits.target[:200]
    assert cross_val_score(pipeline, pixels, labels, cv=2).mean() > 0.3


def test_a_model_s_estimators_agree_with_it(inspector):
    pixels = np.concatenate([parts(10, 7), parts(3, 8, spot=True)])
    detector = pickle.loads(pickle.dumps(clone(Detector(inspector.folder)).fit(pixels)))
    assert is_outlier_detector(detector) and detector.predict([b"not an image", pixels[0]])[0] == -1
    assert np.array_equal(detector.predict(pixels) == -1, inspector.score(pixels)["foreign"])
    frame = Embedder(inspector).set_output(transform="pandas").fit_transform(pixels)
    assert np.array_equal(frame, inspector.embed(pixels)) and frame.columns[0] == "embedder0"


def test_results_go_into_a_data_frame_and_a_data_frame_goes_in(inspector, tmp_path):
    paths = sorted(map(str, write_folder(tmp_path / "<i>", scenes(20, 0)).iterdir()))
    frame = pd.DataFrame({"path": [*paths, paths[0], "<i>gone"], "label": [1] * 21 + [None]})
    found = sigmaview.audit(frame, model=inspector)
    for table in (inspector.score(frame), inspector.embed_table(frame), found.scores):
        assert list(pd.DataFrame(table)["id"]) == list(frame["path"])
    assert np.array_equal(np.stack(pd.DataFrame(inspector.embed_table(paths))["embedding"]), inspector.embed(paths))
    assert list(pd.DataFrame(found.copies)["keep"]) == [True, False] and list(found.scores["label"][-2:]) == ["1", ""]
    assert list(inspector.similar(paths[3], inspector.embed_table(frame), 1)["id"]) == [paths[3]]
    assert "&lt;i&gt;gone" in found._repr_html_() and "<i>" not in found._repr_html_()
    assert "Calibrated on 60 images" in inspector._repr_html_()


def test_an_audit_selects_the_clean_rows_of_a_hugging_face_data_set(inspector):
    pictures = [Image.fromarray(pixels) for pixels in scenes(21, 0)[[*range(21), 4]]]
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["x", "y"])})
    table = datasets.Dataset.from_dict({"image": pictures, "label": [0] * 21 + [1]}, features)
    found = sigmaview.audit(table, model=inspector)
    assert found.duplicates == [[4, 21]] and found.copies["labels_differ"].all()
    assert set(table.select(found.clean)["label"]) == {0}


@pytest.mark.parametrize("stored", [None, "e.npz", "e.parquet"])
def test_similar_matches_a_plain_search(frozen, trained, command, tmp_path, stored):
    among = write_folder(tmp_path / "all", images("known_digits")[:110])
    (among / "0001.png").write_bytes(b"")
    unit = np.nan_to_num(frozen.embed(among) / np.linalg.norm(frozen.embed(among), axis=1, keepdims=True))
    query = among / "0100.png"
    if stored:
        assert command("embed", frozen.folder, among, "-o", tmp_path / stored)[0] == 0
        among = tmp_path / stored
        assert "another model's" in command("similar", trained.folder, query, "--in", among)[2]
    rows = json.loads(command("similar", frozen.folder, query, "--in", among, "-k", 4, "--json")[1])["similar"]
    assert [row["rank"] for row in rows] == [1, 2, 3, 4] and rows[0]["id"] == "0100.png"
    np.testing.assert_allclose([row["similarity"] for row in rows], np.sort(unit @ unit[100])[:-5:-1], atol=1e-3)
    np.testing.assert_allclose(
        [row["similarity"] for row in rows], unit[[int(row["id"][:4]) for row in rows]] @ unit[100], atol=1e-3
    )
