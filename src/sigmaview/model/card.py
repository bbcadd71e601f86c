"""A model's facts, for `info` and for the card in its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from typing import Any

from sigmaview.config import LOSS_NAMES, MODULE, SPACE_NAMES, flatten
from sigmaview.detect.calibration import DEFAULT_RATE, images_needed
from sigmaview.model import self_check
from sigmaview.model.record import Spectrum
from sigmaview.model.scorer import Scorer
from sigmaview.runtime.console import listed, printable

DOMINANT_SHARE, FEWEST_FOR_RANK = 0.9, 19


def summary_lines(scorer: Scorer) -> list[str]:
    """What the model can see and how often it errs come first, and how it was made last."""
    record, width = scorer.record, scorer.extractor.network.width
    config, level, kinds = record.config, record.rule.white_level, _kinds(scorer)
    backbone = "frozen" if config.frozen else "tuned" if config.pretrained else "from random weights"
    look = " It looks closer at {1} x {0} px.".format(*record.rule.frame) if record.rule.frame else ""
    if scorer.extractor.region.numel():
        look += f" Its region is {scorer.extractor.region.float().mean():.0%} of the frame."
    if len(kinds) > 1:
        items, needed = [kind["items"] for kind in kinds], images_needed(DEFAULT_RATE)
        look += f" The kinds have {', '.join(map(str, items))} items."
        look += f" No rate is promised for one under {needed}." * (min(items) < needed)
    intruders = f"Left out {len(record.intruders):,} image(s) that are unlike the rest: {listed(record.intruders)}."
    return [
        f"Learned {len(kinds) or 1} kind(s) of normal from {len(record.reference_ids):,} reference(s).{look}",
        *[intruders] * bool(record.intruders),
        *verdict_lines(scorer),
        *(f"Change {number}: {change}." for number, change in enumerate(scorer.changes, 1)),
        f"Backbone {config.backbone} ({backbone}) at {config.side} px, with embeddings of {width} numbers.",
        *(
            [_describe(record.spectrum, config.frozen)]
            if record.spectrum and len(record.reference_ids) > FEWEST_FOR_RANK
            else []
        ),
        *([f"White level for high bit depths: {level}."] if level else []),
        f"Recipe {config.recipe}: {LOSS_NAMES.get(config.loss, 'a loss of its own')}, {SPACE_NAMES[config.space]}, "
        f"{config.epochs} epoch(s) on {record.training_images:,} images. Detectors: {', '.join(scorer.calibrations)}.",
    ]


def verdict_lines(scorer: Scorer) -> list[str]:
    default, inspection = scorer.calibrations["default"], any("patches" in kind["judged"] for kind in _kinds(scorer))
    return [*self_check.describe(default.caught, inspection), default.describe()]


def _kinds(scorer: Scorer) -> list[dict[str, Any]]:
    return scorer.record.detectors["default"].get("kinds", [])


def _describe(spectrum: Spectrum, frozen: bool) -> str:
    rank = f"The embeddings have an effective rank of {spectrum.effective_rank:.1f}."
    remedy = "use another backbone" if frozen else "train for longer, or lower lr or beta"
    warning = (
        f" Warning: one direction holds {spectrum.top_share:.0%} of their variance, so the model tells few things "
        f"apart. Unless the images differ in only one way, {remedy}."
    )
    return rank + warning * (spectrum.top_share >= DOMINANT_SHARE)


def as_html(title: str, sentences: Sequence[str], rows: Mapping[str, object]) -> str:
    """A short view for a notebook."""
    cells = "".join(f"<tr><th>{escape(name)}</th><td>{escape(str(value))}</td></tr>" for name, value in rows.items())
    return f"<b>{escape(title)}</b>{''.join(f'<p>{escape(each)}</p>' for each in sentences)}<table>{cells}</table>"


def facts(scorer: Scorer) -> dict[str, Any]:
    record, default = scorer.record, scorer.calibrations["default"]
    return {
        "format_version": record.format_version,
        "embedding_width": scorer.extractor.network.width,
        **(asdict(record.spectrum) if record.spectrum else {}),
        "training_images": record.training_images,
        "reference_images": len(record.reference_ids),
        "kinds": len(_kinds(scorer)) or 1,
        "frame": record.rule.shape[:2],
        "intruders": record.intruders,
        "revision": scorer.revision,
        "changes": [change._asdict() for change in scorer.changes],
        "self_check": default.caught,
        "calibration_images": default.images,
        "calibration_items": default.items,
        "lowest_false_alarms": default.p_value_of(0),
        "false_alarm_interval_at_5_percent": default.rate_interval(0.05) if default.promises else None,
        "white_level": record.preprocessing.white_level,
        "detectors": list(scorer.calibrations),
        "config": flatten(record.config),
    }


def card_text(scorer: Scorer) -> str:
    lines = "".join(f"- {line}\n" for line in map(printable, summary_lines(scorer)))
    opening = (
        "Its backbone is its author's own module: run `sigmaview.load(THIS_FOLDER, backbone=module)` in Python."
        if scorer.record.config.backbone == MODULE
        else "Run `sigmaview score THIS_FOLDER IMAGES -o scores.csv`, or `sigmaview.load(THIS_FOLDER)` in Python."
    )
    return (
        f"# A sigmaview model\n\n{lines}\n{opening}\n\n"
        "The false-alarm rate holds for images that are made as the calibration images were. "
        "The folder holds the names and features of the reference images, and none of their pixels.\n"
    )
