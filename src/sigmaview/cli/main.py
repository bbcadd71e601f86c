"""The `sigmaview` command. Commands import what they need when they run, so that `--help` is instant."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from sigmaview.cli import evaluate, learn, serve, study, use
from sigmaview.errors import Interrupted, SigmaviewError, explained_shortages
from sigmaview.runtime.console import printable

app = typer.Typer(
    help="Learn from unlabelled images. Give each new one an embedding, an uncertainty and a verdict.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: list[Callable[..., None]] = [learn.demo, learn.fit, use.score, use.embed, learn.audit, use.similar]
COMMANDS += [use.calibrate, use.update, use.undo, serve.serve, use.export, use.info, learn.settings]
for command in COMMANDS:
    app.command()(command)
app.add_typer(evaluate.app, name="eval")
app.add_typer(study.app, name="study")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("sigmaview", version("sigmaview"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> NoReturn:
    # Importing torch and timm makes millions of lasting objects. Searching them for garbage takes a second.
    gc.set_threshold(200_000)
    atexit.register(_skip_last_collection)
    for number in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _unwind)
    try:
        with explained_shortages():
            sys.exit(app(arguments, prog_name="sigmaview"))
    except SigmaviewError as error:
        _stop(f"Error: {error}", 2)
    except OSError as error:
        _stop(f"Error: {error}. Check the path and its permissions.", 2)
    except Interrupted as stop:
        _stop(str(stop), stop.exit_status)


def _skip_last_collection() -> None:
    """Triton reports what is left uncollected as leaks, on standard error, after Python's own work is done."""
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _unwind(number: int, frame: object) -> NoReturn:
    """End as Ctrl-C does, so that scratch files are removed."""
    raise Interrupted("Stopped. Earlier files are whole.", number)


def _stop(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
