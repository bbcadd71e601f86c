"""The report as a reader meets it, in headless Chromium."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from sigmaview.curate.results import FINDINGS
from sigmaview.detect import Calibration
from sigmaview.report.findings import Exhibit, Findings, Neighbour, Review
from sigmaview.report.heat import Heat
from sigmaview.report.page import write_report
from sigmaview.report.pictures import encode

GREY, WHITE = (encode(Image.new("L", (width, 40), level)) for width, level in [(60, 128), (50, 255)])
NAMES = "tbody td:nth-child(2)"
SEARCH = "#table [type=search]"
PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


def findings_for(scores, threshold=5.0, copies=(), **changes):
    """Findings for {name: score}, where None is an unreadable image. Up to 12 of the strangest are exhibits."""
    values = np.array(list(scores.values()), float)
    unreadable = np.isnan(values)
    places = np.random.default_rng(0).uniform(-1, 1, (len(values), 2)).astype(np.float32)
    places[unreadable] = np.nan
    shown = [row for row in np.argsort(-values)[:12] if not unreadable[row]]
    table = {
        "id": np.array(list(scores), object),
        "score": values,
        "p_value": 1 / (1 + values),
        "foreign": (values > threshold) | unreadable,
        "uncertainty": values % 3,
        "reason": np.full(len(values), "local defect"),
        "status": np.where(unreadable, "truncated file", "ok").astype(object),
    }
    neighbours = [Neighbour("at-hand.png", GREY), Neighbour("moved.png", None)]
    findings = Findings(
        title="Line 3",
        summary=["Two images look foreign."],
        scores=table,
        threshold=threshold,
        false_alarms=0.05,
        calibration=Calibration.of(np.linspace(1, 5, 30)),
        places=places,
        pictures=dict.fromkeys(shown, GREY),
        exhibits={row: Exhibit(Heat(np.eye(4)), neighbours) for row in shown},
        strangest=shown,
        uncertain=shown[:1],
    )
    if copies:
        table |= {"findings": np.where(values > threshold, "foreign", "").astype(object)}
        named = {name: [] for name in FINDINGS} | {"copy": [row for rows in copies for row in rows[1:]]}
        changes["review"] = Review(
            named, {"doubtful": [], "unclear": []}, [(rows, "why") for rows in copies], {}, {"path": list(scores)}
        )
    return replace(findings, **changes)


BATCH = findings_for({"b10.png": 2, "b9.png": 10, "broken.png": None, "Café.png": 9, "a.png": 1})


@pytest.fixture
def open_report(open_page, tmp_path):
    def open_(findings, width=1200):
        write_report(findings, tmp_path / "report.html")
        page = open_page(tmp_path / "report.html", width)
        page.wait_for_selector("tbody tr")
        page.evaluate(PAINTED)
        return page

    return open_


def pixels_of(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB")).astype(int)


def test_sorting_by_keyboard_keeps_missing_values_last(open_report):
    page = open_report(BATCH)
    expect(page.locator(NAMES)).to_have_text(["b9.png", "Café.png", "b10.png", "a.png", "broken.png"])
    for key, names in [
        ("score", ["a.png", "b10.png", "Café.png", "b9.png", "broken.png"]),
        ("id", ["a.png", "b9.png", "b10.png", "broken.png", "Café.png"]),
        ("verdict", ["b9.png", "Café.png", "broken.png", "b10.png", "a.png"]),
    ]:
        page.press(f"[data-key={key}] button", "Enter")
        expect(page.locator(NAMES)).to_have_text(names)
        expect(page.locator("[aria-sort=ascending]")).to_have_attribute("data-key", key)


def test_filters_combine(open_report):
    page = open_report(BATCH)
    for kind, text, names in [
        ("flagged", "", ["b9.png", "Café.png"]),
        ("flagged", "CAFE", ["Café.png"]),
        ("passed", "b", ["b10.png"]),
        ("unreadable", "", ["broken.png"]),
        ("all", "truncated", ["broken.png"]),
        ("all", ".*", []),
    ]:
        page.select_option("select", kind)
        page.fill(SEARCH, text)
        assert page.locator(NAMES).all_text_contents() == names
    expect(page.locator("#table [role=status]")).to_have_text("Nothing matches")


def test_cards_show_verdict_heat_and_references(open_report):
    page = open_report(BATCH)
    expect(page.locator(".tile b")).to_have_text(["5", "2", "2", "1"])
    expect(page.locator("#strangest .badge")).to_have_text(["Flagged", "Flagged", "Not flagged", "Not flagged"])
    page.locator("#strangest .opener").first.press("Enter")
    expect(page.locator("dialog")).to_contain_text("Score 10.00 · p-value 0.09091 · uncertainty 1.000")
    expect(page.locator("dialog")).to_contain_text("Reason: local defect")
    expect(page.locator("dialog figcaption")).to_have_text(
        ["Image", "Reference: at-hand.png", "Heat map", "at-hand.png"]
    )
    expect(page.locator("dialog .absent")).to_have_text("moved.png")
    assert page.locator("dialog img").evaluate_all("all => all.every(image => image.naturalWidth)")


def test_map_names_points_by_keyboard_and_pointer(open_report):
    page = open_report(BATCH)
    page.press("canvas", "ArrowRight")
    page.press("canvas", "ArrowRight")
    expect(page.locator(".tip b")).to_have_text("Café.png")
    page.set_viewport_size({"width": 1000, "height": 800})
    page.evaluate(PAINTED)
    expect(page.locator(".tip")).to_be_visible()
    ring = page.locator(".cursor").bounding_box()
    page.press("canvas", "Escape")
    expect(page.locator(".tip")).to_be_hidden()
    page.mouse.move(ring["x"] + 7, ring["y"] + 7)
    expect(page.locator(".tip img")).to_be_visible()
    expect(page.locator(".tip b")).to_have_text("Café.png")


def test_awkward_names_stay_text_and_fit_a_phone(open_report):
    names = ["</script><i>x</i>", "<!--<script>", "\"'><i>&amp;", "{{ 7 * 7 }} é 猫", "long" * 60]
    findings = findings_for(
        {name: 9 - row for row, name in enumerate(names)},
        title="</title><i>\udce9",
        summary=names,
        labels=names,
        location=names[0],
    )
    findings.exhibits[0] = Exhibit(None, [Neighbour(names[2], GREY), Neighbour(names[0], None)])
    page = open_report(findings, width=340)
    page.press("canvas", "ArrowRight")
    for selector in (NAMES, "#summary > p", "#strangest h3"):
        assert page.locator(selector).all_text_contents() == names
    assert page.locator("#map .key").all_text_contents() == [*sorted(names), "Flagged"]
    assert page.title() == r"</title><i>\udce9"
    assert page.locator("i").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


@pytest.mark.parametrize(
    "findings",
    [
        findings_for({"only.png": 0}, threshold=0),
        findings_for(dict.fromkeys("abc", 5), places=np.zeros((3, 2), np.float32)),
        findings_for({"a": 1, "b": 2}, threshold=np.inf),
    ],
    ids=["one row", "identical", "no threshold"],
)
def test_degenerate_findings_still_draw(open_report, findings):
    page = open_report(findings)
    expect(page.locator(NAMES)).to_have_count(len(findings.scores["id"]))
    expect(page.locator("rect.passed").first).to_be_visible()
    expect(page.locator("rect.flagged")).to_have_count(0)
    assert page.locator("canvas").evaluate(
        "c => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(x => x)"
    )


def test_nothing_readable_leaves_the_causes(open_report):
    page = open_report(findings_for({"a": None}))
    expect(page.locator("h2")).to_have_text(["All images"])
    expect(page.locator("tbody")).to_contain_text("truncated file")


def test_a_hundred_thousand_rows_keep_the_document_small(open_report):
    sets = [list(range(20_000)), *([row, row + 1] for row in range(20_000, 30_000, 2))]
    page = open_report(findings_for({f"{row}.png": row for row in range(100_000)}, 95_000, copies=sets))
    status = page.locator("#table [role=status]")
    page.get_by_label("Next page of images").press("Enter")
    expect(page.locator(NAMES).first).to_contain_text("99949.png")
    page.press("#strangest .more", "Enter")
    expect(page.locator("#strangest .card")).to_have_count(12)
    assert page.locator("*").count() < 2500
    page.fill(SEARCH, "54321")
    expect(page.locator(NAMES)).to_have_text(["54321.pngKeepDrop"])
    page.locator("#copy .card .heading button").first.press("Enter")
    expect(status).to_contain_text("50 of 20,000")


def test_the_dialog_closes_by_click_tap_and_key(open_report):
    page = open_report(BATCH, width=390)
    dialog, close = page.locator("dialog"), page.get_by_role("button", name="Close")
    for way in (
        close.click,
        close.tap,
        lambda: close.press("Enter"),
        lambda: page.keyboard.press("Escape"),
        lambda: page.mouse.click(1, 1),
    ):
        page.locator("#strangest .opener").first.press("Enter")
        dialog.evaluate("dialog => dialog.scrollTop = dialog.scrollHeight")
        expect(close).to_be_in_viewport()
        way()
        expect(dialog).to_be_hidden()


def test_a_reference_opens_beside_the_image_and_both_magnify(open_report):
    neighbours = [Neighbour("grey.png", GREY), Neighbour("white.png", WHITE)]
    page = open_report(replace(BATCH, exhibits={1: Exhibit(None, neighbours)}))
    views = page.locator("dialog .views img")
    page.locator("#strangest .strip .opener").last.click()
    expect(views.last).to_have_attribute("src", WHITE.uri)
    page.locator("dialog .strip .opener").first.click()
    expect(page.locator("dialog .views figcaption")).to_have_text(["Image", "Reference: grey.png"])
    before = [view.bounding_box() for view in views.all()]
    page.locator("dialog .views .opener").first.click(position={"x": 50, "y": 20})
    for view, box in zip(views.all(), before, strict=True):
        after = view.bounding_box()
        assert (after["width"], after["x"]) == pytest.approx((3 * box["width"], box["x"] - 100), abs=3)


def test_the_heat_is_drawn_on_its_part_of_a_wide_picture(open_report):
    heat = Heat(np.pad(np.ones((2, 2)), [(0, 6), (6, 0)]))
    page = open_report(replace(BATCH, exhibits={1: Exhibit(heat, [])}))
    seen = pixels_of(page.locator("#strangest .heated"))
    red, grey = np.argwhere(seen[..., 0] > seen[..., 2] + 70), np.argwhere((seen == 128).all(axis=2))
    place = (red.mean(axis=0) - grey.min(axis=0)) / np.ptp(grey, axis=0)
    assert place == pytest.approx([1 / 8, 7 / 8], abs=0.03)


def test_a_flagged_card_says_why_and_that_no_p_value_is_lower(open_report):
    findings = findings_for({"far": 30, "near": 6, "good": 1})
    blank = Exhibit(Heat(np.zeros((4, 4)), "No spot stands out."), [])
    page = open_report(replace(findings, exhibits=dict.fromkeys(range(3), blank)))
    phrases = ["Reason: local defect", "No spot stands out.", "lowest p-value there is: it scores above all 30"]
    cards = page.locator("#strangest .card").all_text_contents()
    assert [sum(phrase in card for phrase in phrases) for card in cards] == [3, 2, 0]
    expect(page.locator("td small")).to_have_text(["local defect", "the lowest", "local defect"])


def test_a_search_looks_beyond_a_chosen_set(open_report):
    page = open_report(findings_for({"b10.png": 2, "b9.png": 10, "a.png": 1}, copies=[[0, 1]]))
    page.get_by_role("button", name="List in table").click()
    expect(page.locator(NAMES)).to_contain_text(["b9.png", "b10.png"])
    page.fill(SEARCH, "a.png")
    expect(page.locator(NAMES)).to_have_text(["a.pngKeepDrop"])
    page.select_option("select", "flagged")
    expect(page.locator("#table [role=status]")).to_have_text("Nothing matches here. Show All to see 1.")


def test_the_map_keeps_its_place_after_escape(open_report):
    page = open_report(replace(BATCH, pictures={}, exhibits={}))
    page.focus("canvas")
    for key in ("ArrowRight", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("dialog")).to_contain_text("no picture of this image")
    page.keyboard.press("Escape")
    expect(page.locator(".tip:visible b")).to_have_text("Café.png")
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".tip:visible b")).to_have_text("b10.png")


def test_the_map_shows_thumbnails_and_colours_by_label(open_report):
    def pixels_in(*colours):
        seen = pixels_of(page.locator("canvas"))
        return [int((seen == colour).all(axis=2).sum()) for colour in colours]

    grey, second_label = (128, 128, 128), (0xE6, 0x9F, 0)
    page = open_report(replace(BATCH, labels=["bolt", "nut", "", "nut", ""]))
    expect(page.locator("#map .key")).to_have_text(["bolt", "nut", "Other", "Flagged"])
    assert min(pixels_in(grey, second_label)) > 200
    page.get_by_label("Colour by label").uncheck()
    page.get_by_label("Pictures").uncheck()
    expect(page.locator("#map .key")).to_have_text(["Not flagged", "Flagged"])
    assert pixels_in(grey, second_label) == [0, 0]


def test_an_audit_shows_whole_paths_and_calls_nothing_normal(open_report):
    path = "line-3/morning-shift/camera-left/" * 3 + "0001.png"
    findings = findings_for({path: 9, "b": 1}, location="/photos/all", copies=[[0, 1]])
    page = open_report(findings, width=390)
    expect(page.locator("#location")).to_have_text("/photos/all")
    text = page.inner_text("main").lower()
    assert "normal" not in text and "reference" not in text and "closest other images" in text
    caption = page.locator("#copy figcaption").first
    assert caption.inner_text() == path and caption.evaluate("text => text.scrollWidth <= text.clientWidth")
