"""The files of an audit."""

from pathlib import Path

import numpy as np

from sigmaview.curate.memo import Memo, read_header
from sigmaview.curate.results import Audit
from sigmaview.data import ImageSource
from sigmaview.data.sources.source import digest
from sigmaview.errors import SigmaviewError
from sigmaview.jobs.outputs import check_outputs, writing
from sigmaview.jobs.result_files import write_columns
from sigmaview.report import write_report
from sigmaview.report.findings import Findings

TABLES, CLEAN, REPORT = ("scores.csv", "duplicates.csv", "leaks.csv"), "clean.csv", "report.html"
MEMO = "embeddings.safetensors"


class AuditFolder:
    """People edit a manifest, so the memo records which one the audit wrote, and only that one is replaced."""

    def __init__(self, folder: Path, inputs: list[ImageSource], overwrite: bool) -> None:
        self.paths, self.memo = [folder / name for name in (*TABLES, CLEAN, REPORT)], folder / MEMO
        header, self.clean, self.finished = read_header(self.memo), folder / CLEAN, False
        self.written = header.get("manifest", "")
        ours = {self.memo} if header else set()
        if self.clean.is_file() and not any(
            self.clean.resolve() == path.resolve() for each in inputs for path in each.paths
        ):
            if self._digest() == self.written:
                ours.add(self.clean)
            elif self.written and not overwrite:
                raise SigmaviewError(
                    f"{self.clean} has been edited since the last audit. Move it away, or add --overwrite."
                )
        check_outputs(
            {path: (path.suffix,) for path in [*self.paths, self.memo] if path not in ours}, inputs, overwrite
        )

    def write(self, audit: Audit, findings: Findings) -> None:
        assert findings.review is not None
        clean = {name: np.array(cells, object)[audit.clean] for name, cells in findings.review.manifest.items()}
        with writing(*self.paths) as (*files, page):
            for table, file in zip([audit.scores, audit.copies, audit.leaks, clean], files, strict=True):
                write_columns([table], file, ".csv")
            write_report(findings, page)
        self.written, self.finished = self._digest(), True

    def keep(self, memo: Memo) -> None:
        memo.save(self.memo, prune=self.finished, manifest=self.written)

    def _digest(self) -> str:
        return digest([self.clean.read_bytes()])
