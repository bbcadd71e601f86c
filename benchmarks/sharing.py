"""Several benchmark processes on one GPU: one compiles while another trains, and each is timed alone."""

import os
import signal
import time
from contextlib import contextmanager, suppress

from filelock import FileLock

DRAINING_SECONDS = 0.5  # for the kernels that the others have queued
_folder = None


@contextmanager
def sharing(folder):
    """Make this process and its children a group, which the others in the `folder` may pause."""
    global _folder
    os.setsid()
    folder.mkdir(parents=True, exist_ok=True)
    _folder, mark = folder, folder / f"{os.getpid()}.group"
    with FileLock(folder / "turn"):
        mark.touch()
    try:
        yield
    finally:
        mark.unlink()


@contextmanager
def alone():
    """Pause the other groups, if this process shares the machine with any."""
    if _folder is None:
        yield
        return
    with FileLock(_folder / "turn"):
        others = {int(mark.stem) for mark in _folder.glob("*.group")} - {os.getpid()}
        _send(others, signal.SIGSTOP)
        try:
            time.sleep(DRAINING_SECONDS)
            yield
        finally:
            _send(others, signal.SIGCONT)


def _send(groups, number):
    for group in groups:
        with suppress(ProcessLookupError):
            os.killpg(group, number)
