"""Reports of a fitted model on made-up parts, and the limits on their pictures."""

import base64
import hashlib
import io
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from samples import FROZEN, parts, write_folder

import sigmaview
from sigmaview.data import PixelRule, open_images
from sigmaview.model.results import Results
from sigmaview.report import gather, write_report
from sigmaview.report.gathering import thumbnail_rows
from sigmaview.report.pictures import Picture
from sigmaview.report.reading import LARGE_SIDE, MOST_THUMBNAILS, THUMBNAIL_BYTES, large_bytes, read_pictures

MASK = np.zeros((64, 96), bool)
MASK[33:53, 65:85] = True  # two patches of the model each way


def decoded(uri):
    return Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2])))


def page_data(findings, path):
    write_report(findings, path)
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text(encoding="utf-8"))[1])


@pytest.fixture(scope="module")
def findings(tmp_path_factory, private_cache):
    """Row 0 is a 900 px photo with a defect. The last row is deleted once it has been scored."""
    good, today = write_folder(tmp_path_factory.mktemp("good"), parts(24, 0)), parts(40, 1)
    scorer = sigmaview.fit(sorted(good.iterdir()), **FROZEN | {"size": 32, "epochs": 1}).scorer
    today[0, MASK] = today[-1, MASK] = 255
    folder = write_folder(tmp_path_factory.mktemp("today"), today)
    Image.fromarray(today[0]).resize((900, 600)).save(folder / "0000.png")
    source = open_images(folder)
    found = Results.join(list(scorer.run(source, ["uncertainty"], ["default"], 0.05)))
    (folder / "0039.png").unlink()
    return gather(scorer, source, found, "Parts", [], 0.05, references=good)


def test_the_heat_on_the_page_matches_the_mask(findings, tmp_path):
    data = page_data(findings, tmp_path / "report.html")
    layer = decoded(data["pictures"][data["exhibits"]["0"]["heat"]])
    opacity = np.asarray(layer.convert("RGBA").resize(MASK.shape[::-1]))[..., 3]
    hot = opacity > opacity.max() / 2
    assert opacity.max() > 128 and (hot & MASK).sum() / (hot | MASK).sum() > 0.6
    assert not opacity[:, :48].any()


def test_every_file_that_is_there_has_a_picture_at_its_own_size(findings):
    sizes = {row: decoded(picture.uri).size for row, picture in findings.pictures.items()}
    assert sizes == {0: (900, 600)} | dict.fromkeys(range(1, 39), (96, 64))
    assert [each.picture.size for each in findings.exhibits[0].neighbours] == [(96, 64)] * 3


def test_in_a_large_set_the_flagged_get_their_pictures_first():
    scores = np.random.default_rng(0).permutation(30_000).astype(float)
    scores[:100] = np.nan
    flagged = scores > 28_500
    rows = thumbnail_rows(scores, flagged)
    assert len(rows) == MOST_THUMBNAILS and min(rows) >= 100 and {*np.flatnonzero(flagged)} <= set(rows)


@pytest.mark.parametrize("side", [64, 600])
def test_no_content_exceeds_its_share_of_the_bytes(side):
    noise = open_images(np.random.default_rng(0).integers(256, size=(4, side, side, 3), dtype=np.uint8))
    pictures = read_pictures(noise, range(4), PixelRule(32), LARGE_SIDE, 4 * 2800)
    assert [1000 < len(picture.uri) <= 2800 for picture in pictures.values()] == [True] * 4


def test_a_page_of_200_000_images_stays_under_30_mb(findings, tmp_path):
    """Names and numbers that do not compress, and pictures that use all their bytes."""
    count, random = 200_000, np.random.default_rng(0)
    findings = replace(findings, places=random.uniform(-1, 1, (count, 2)))
    scores = {name: np.resize(values, count) for name, values in findings.scores.items()}
    scores |= {name: random.random(count) for name in ("score", "p_value", "uncertainty")}
    scores["id"] = np.array([f"line-3/{hashlib.sha256(b'%d' % row).hexdigest()}.jpg" for row in range(count)], object)
    full = Picture("x" * int(THUMBNAIL_BYTES + large_bytes(count)), (1, 1))
    write_report(replace(findings, scores=scores, pictures=findings.pictures | {39: full}), tmp_path / "report.html")
    assert (tmp_path / "report.html").stat().st_size < 30e6


def test_an_audit_names_its_folder_and_calls_no_image_known_normal(tmp_path):
    folder = write_folder(tmp_path / "line-3", parts(24, 0))
    sigmaview.audit(folder, tmp_path, **FROZEN | {"size": 32, "epochs": 1})
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<h1>Audit of line-3</h1>" in page and str(folder) in page and "Known normal" not in page
