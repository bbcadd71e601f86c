"""Score or embed a set of images straight into files."""

import sys
from collections import deque
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from sigmaview.data import ImageSource
from sigmaview.detect.drift import BatchSummary, summarise
from sigmaview.errors import SigmaviewError
from sigmaview.jobs.map_files import writing_maps
from sigmaview.jobs.outputs import check_outputs, writing
from sigmaview.jobs.result_files import print_rows, write_columns
from sigmaview.model.results import Columns, Results
from sigmaview.model.scorer import Scorer
from sigmaview.runtime.processes import rank


def embed_to_file(scorer: Scorer, source: ImageSource, out: Path, overwrite: bool) -> None:
    def columns(part: Results) -> Columns:
        found = part.features.tensors()
        return part.columns(**{name: part.spread(found[name]) for name in wanted if name in found})

    check_outputs({out: (".parquet", ".npz")}, [source], overwrite)
    wanted = "embedding", "uncertainty", "mean", "sigma"
    parts = map(columns, scorer.run(source, wanted))
    if rank() == 0:
        with writing(out) as (scratch,):
            write_columns(parts, scratch, out.suffix, scorer.extractor.signature())
    deque(parts, maxlen=0)  # the other processes take part in each batch, and write nothing


def score_to_files(
    scorer: Scorer,
    source: ImageSource,
    out: Path | None,
    rate: float,
    detector: str,
    report: Path | None,
    references: ImageSource | None,
    overwrite: bool,
    maps: Path | None = None,
) -> tuple[BatchSummary, list[str]]:
    """Return the summary, and the same in words. With no `out`, the rows go to standard output.

    Only a report makes the memory grow with the images.
    """
    suffixes = (out, (".csv", ".parquet", ".jsonl")), (report, (".html", ".htm"))
    outputs = {path: allowed for path, allowed in suffixes if path}
    if maps and any(path.resolve().is_relative_to(maps.resolve()) for path in outputs):
        raise SigmaviewError(f"{maps} is replaced whole, so write the other files elsewhere.")
    check_outputs(outputs, [source, *filter(None, [references])], overwrite)
    scorer.detector(detector)
    calibration, p_values, kept = scorer.calibrations[detector], [], []
    mask_threshold = scorer.mask_threshold(rate, detector) if maps else 0

    def columns(part: Results) -> Columns:
        verdicts = part.verdicts(detector, calibration, rate)
        p_values.append(verdicts["p_value"])
        kept.extend([part] if report else [])
        if add_map:
            deque(map(add_map, part.places(mask_threshold)), maxlen=0)
        return verdicts

    parts, groups = map(columns, scorer.run(source, ["uncertainty"], [detector], rate)), source.groups
    with writing(*(outputs if rank() == 0 else [])) as scratches, ExitStack() as stack:
        add_map = stack.enter_context(writing_maps(maps)) if maps and rank() == 0 else None
        if rank() == 0 and out:
            write_columns(parts, scratches[0], out.suffix)
        elif rank() == 0:
            print_rows(parts, sys.stdout)
        deque(parts, maxlen=0)  # the other processes take part in each batch, and write nothing
        items = len(set(groups) - {""}) + sum(not group for group in groups) if groups else None
        summary = summarise(np.concatenate(p_values), calibration, rate, items)
        lines = [calibration.describe(rate), *summary.sentences()]
        for page in scratches[bool(out) :]:
            from sigmaview.report import gather, write_report  # a plain score does without their imports

            title, text = f"Scores of {Path(source.location or 'the images').name}", [*lines[1:], lines[0]]
            write_report(gather(scorer, source, Results.join(kept), title, text, rate, detector, references), page)
    return summary, lines
