"""`audit`: what is wrong in one set of images, with no separate reference, and a manifest of the rest."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sigmaview.config import Config, with_settings
from sigmaview.curate.descriptions import Described, Describer
from sigmaview.curate.examination import examine
from sigmaview.curate.memo import Memo
from sigmaview.curate.results import Audit, tabulate
from sigmaview.curate.review import findings_of
from sigmaview.curate.splits import with_splits
from sigmaview.data import Images, ImageSource, PixelRule, find_white_level, open_images
from sigmaview.data.sources.runs import RunSource
from sigmaview.detect.calibration import DEFAULT_RATE, check_rate, images_needed
from sigmaview.errors import SigmaviewError
from sigmaview.jobs.audit_folder import AuditFolder
from sigmaview.jobs.bringing import prepare
from sigmaview.jobs.detail import build_extractor
from sigmaview.jobs.fit import fit, isolated
from sigmaview.jobs.reading import with_every_pixel_seen, with_sizes
from sigmaview.model import Model, load
from sigmaview.model.extractor import FeatureExtractor
from sigmaview.nn import Network
from sigmaview.nn.backbones import Brought
from sigmaview.runtime.console import aside, note
from sigmaview.runtime.device import CPU, find_device

BANK_SIZE = 2000


def audit(
    images: Images,
    out: str | Path | None = None,
    *,
    against: Images | None = None,
    model: Model | str | Path | None = None,
    false_alarms: float | None = None,
    recipe: str | Path = "adapt",
    device: str | torch.device = CPU,
    overwrite: bool = False,
    **settings: Any,
) -> Audit:
    """Find the foreign, spoilt, repeated and wrongly labelled images, and write the results in the folder `out`.

    `against` is a second set, in which copies of the images count as leaks.
    `model` describes the images in place of the `recipe`'s backbone.
    `false_alarms` calls that share of the images foreign, in place of those that stand apart.
    """
    (config, brought, *_), device = prepare(recipe, settings), find_device(device)
    if config.detail:
        raise SigmaviewError("An audit takes no closer look, so leave detail out. `fit` and `score` do.")
    if model is not None and (extra := {*settings, *["recipe"] * (recipe != "adapt")} - {"bank_size", "precision"}):
        raise SigmaviewError(f"A model brings its own network, so leave {min(extra)} out.")
    (source, splits), other = with_splits(open_images(images)), None if against is None else open_images(against)
    _check_count(len(source), "found", false_alarms)
    folder = None if out is None else AuditFolder(Path(out), [source, *filter(None, [other])], overwrite)
    if isinstance(model, str | Path):
        model = load(model, device)
    elif model is None and not config.frozen:
        model = fit(source, recipe=recipe, device=device, **settings)

    with isolated(config, device):
        level = find_white_level(source) or (find_white_level(other) if other else None)
        extractor = _extractor(model, source, config, brought, device)
        rule = PixelRule(extractor.config.side, level)
        memo = Memo(f"{extractor.signature()} {extractor.bf16} {rule} {config.views}", folder.memo if folder else None)
        describe = Describer(extractor, rule, memo)
        try:
            described, others = _read(describe, source), _read(describe, other) if other else None
            _check_count(len(described.rows), "readable", false_alarms)
            if others:
                _check_apart(described, others)
            found = examine(described, splits, others, describe, false_alarms, settings.get("bank_size", BANK_SIZE))
            result = tabulate(described, others, found)
            if folder:
                folder.write(result, findings_of(result, found, described, splits, describe))
        finally:
            if folder:  # also after Ctrl-C, so that a long audit goes on where it stopped
                folder.keep(memo)
    return result


def _check_count(count: int, which: str, rate: float | None) -> None:
    check_rate(DEFAULT_RATE if rate is None else rate)
    if count <= (needed := images_needed(rate or DEFAULT_RATE)):
        cause, remedy = (f"a rate of {rate:g}", ", or raise --false-alarms") if rate else ("an audit", "")
        raise SigmaviewError(f"Too few images: {count} {which}, and {cause} needs {needed + 1}. Add more{remedy}.")


def _check_apart(images: Described, others: Described) -> None:
    """An image that is in both sets by its very path would be a leak of itself."""

    def places(each: Described) -> set[str]:
        shards = each.source.paths if isinstance(each.source, RunSource) else ()
        return {os.path.normpath(path) for path in (*each.files, *map(str, shards)) if path}

    if shared := places(images) & places(others):
        raise SigmaviewError(
            f"The two sets share {len(shared):,} file(s), such as {min(shared)}. Give --against only the other images."
        )


def _extractor(
    model: Model | None, source: ImageSource, config: Config, brought: Brought | None, device: torch.device
) -> FeatureExtractor:
    if model is not None:
        region = model.scorer.extractor.region.cpu().numpy()
        config = model.config if config.precision == "auto" else replace(model.config, precision=config.precision)
        return build_extractor(model.network, config, region=region if region.size else None)
    config = with_settings(with_every_pixel_seen(with_sizes(config, source)), {"space": "none"})
    return build_extractor(Network(config, config.pretrained, brought).to(device), config)


def _read(describe: Describer, source: ImageSource) -> Described:
    found = describe(source)
    if not len(found.rows):
        where, example = source.location or "the input", f"{source.ids[0]}: {found.status[0]}"
        raise SigmaviewError(
            f"None of the {len(source):,} images in {where} can be read ({example}). Mend or replace them."
        )
    kept = f" The other {len(source) - found.read:,} are as in the last audit." * (found.read < len(source))
    note(f"Read {found.read:,} images.{kept}{aside(source.other_files, found.multi_frame)}")
    return found
