"""The folder beside a model in which its run keeps the checkpoint and the log until it has finished."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sigmaview.config import Config, differences, flatten, with_settings
from sigmaview.errors import SigmaviewError
from sigmaview.model import Model, folder_swap, store
from sigmaview.model.scorer import Scorer
from sigmaview.runtime.files import keep_permissions
from sigmaview.runtime.processes import on_first, rank, world_size
from sigmaview.train.checkpoint import CHECKPOINT, TrainState, read_state


@dataclass(frozen=True)
class Workspace:
    folder: Path
    target: Path | None
    resume: bool
    overwrite: bool

    @property
    def model_folder(self) -> Path:
        assert self.target is not None
        return self.target

    def with_saved_settings(self, config: Config, names: set[str]) -> Config:
        """An unfinished run keeps these settings, so that it resumes under a release whose recipe has changed."""
        saved = self._saved()
        if saved is None or saved.config.recipe != config.recipe or not (self.folder / CHECKPOINT).exists():
            return config
        return with_settings(config, {name: value for name, value in flatten(saved.config).items() if name in names})

    def has_run_of(self, config: Config) -> bool:
        saved = self._saved()
        return saved is not None and not differences(saved.config, config)

    def starting_state(self, fresh: TrainState) -> TrainState | None:
        """Return where the run starts, or None if `resume` finds it finished."""
        saved, unfinished = self._saved(), (self.folder / CHECKPOINT).exists()
        if saved is None:
            return fresh
        changes = ["images were added, removed or changed"] * (saved.data_fingerprint != fresh.data_fingerprint)
        if not (changes := changes + differences(saved.config, fresh.config)):
            return replace(saved, config=fresh.config) if unfinished else None
        if self.overwrite and not unfinished:
            return fresh
        raise SigmaviewError(f"Cannot resume: {'; '.join(changes)}. Undo that, or start again with --overwrite.")

    def _saved(self) -> TrainState | None:
        if self.resume and (self.folder / CHECKPOINT).exists():
            return read_state(self.folder / CHECKPOINT)
        if self.resume and store.is_model(self.model_folder):
            record = store.read_record(self.model_folder)
            return TrainState(record.config, record.data_fingerprint)
        return None

    def begin(self) -> None:
        self.folder.mkdir(exist_ok=True)
        keep_permissions(self.target or self.folder, self.folder)
        for leftover in self.folder.glob(".partial-*"):
            leftover.unlink()
        if not self.resume:
            self._clear()

    def finish(self, scorer: Scorer) -> Model:
        log = store.read_log(self.folder)
        if self.target is not None:
            with folder_swap.staging(self.target) as finished:
                store.write_model(finished, scorer, log)
                if (self.folder / store.TENSORBOARD).exists():
                    shutil.copytree(self.folder / store.TENSORBOARD, finished / store.TENSORBOARD)
        self._clear()
        return Model(scorer, log, self.target)

    def _clear(self) -> None:
        (self.folder / CHECKPOINT).unlink(missing_ok=True)
        (self.folder / store.METRICS).unlink(missing_ok=True)
        shutil.rmtree(self.folder / store.TENSORBOARD, ignore_errors=True)


def partial_folder(target: Path) -> Path:
    return target.with_name(f"{target.name}.partial")


@contextmanager
def open_workspace(out: str | Path | None, resume: bool, overwrite: bool) -> Iterator[Workspace]:
    """Claim `out`, and refuse it before any long work if something there would be lost."""
    if out is None and world_size() > 1:
        raise SigmaviewError("A run on several processes needs an output folder that all of them can reach.")
    with ExitStack() as held:

        def claim() -> Workspace:
            if out is None:
                return Workspace(Path(held.enter_context(tempfile.TemporaryDirectory())), None, False, False)
            target = held.enter_context(folder_swap.claimed(Path(out)))
            folder = partial_folder(target)
            folder_swap.check_target(target, overwrite or resume)
            if (folder / CHECKPOINT).exists() and not (resume or overwrite):
                raise SigmaviewError(
                    f"{folder} holds an unfinished run. Go on with --resume, or start again with --overwrite."
                )
            return Workspace(folder, target, resume, overwrite)

        workspace = on_first(claim)
        try:
            yield workspace
        finally:
            if rank() == 0:
                with suppress(OSError):  # it stays while it holds anything
                    workspace.folder.rmdir()
