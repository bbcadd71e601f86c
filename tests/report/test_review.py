"""A person acts on an audit's page."""

import numpy as np
import pytest
from playwright.sync_api import expect
from samples import PARTS, parts, scenes, write_folder

import sigmaview
from sigmaview.data import open_images

AWKWARD = '=<i>"scenes",'


@pytest.mark.usefixtures("plain_map")
def test_choices_outlast_a_reload_and_are_saved_as_a_manifest(open_page, tmp_path):
    made, seen = parts(30, 0), scenes(30, 0)
    write_folder(tmp_path / "all" / "parts", [*made[:29], seen[0]])
    write_folder(tmp_path / "all" / AWKWARD, [*seen[1:], seen[1, ::-1]])
    found = sigmaview.audit(tmp_path / "all", tmp_path, against=seen[5:6, :, ::-1], **PARTS)
    page = open_page(tmp_path / "report.html", width=390)
    expect(page.locator("#leak .strip img")).to_have_count(1)
    expect(page.locator("#copy .card")).to_contain_text("The first is the one to keep")
    assert not {"normal", "reference", "references"} & set(page.inner_text("main").lower().split())
    assert page.locator("i").count() == 0 and page.evaluate("document.documentElement.scrollWidth") <= 390

    page.locator("#wrong-label").get_by_role("button", name=f"Relabel as {AWKWARD}").click()
    page.locator("#leak").get_by_role("button", name="Keep all").click()
    page.locator("#copy").get_by_role("button", name="Drop", exact=True).first.click()
    page.reload()
    expect(page.locator("#saving [role=status]")).to_contain_text("1 relabelled")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save manifest").click()
    download.value.save_as(tmp_path / "reviewed.csv")
    saved, rows = open_images(tmp_path / "reviewed.csv"), np.array(sorted({*found.clean, 4, 59} - {0}))
    assert list(saved.ids) == list(found.scores["path"][rows])
    assert list(saved.labels) == [*found.scores["label"][rows[:-1]], AWKWARD]
