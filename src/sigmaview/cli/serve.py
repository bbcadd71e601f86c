"""The command that serves a model over HTTP."""

import gc
import os
from importlib.util import find_spec
from typing import Annotated

import typer

from sigmaview.cli.common import Device, FalseAlarms
from sigmaview.cli.use import ModelArgument, Precision
from sigmaview.errors import SigmaviewError
from sigmaview.runtime.console import printable
from sigmaview.runtime.signals import caught_signals
from sigmaview.serve.limits import Limits

USUAL_GC_THRESHOLD = 700


def serve(
    folder: ModelArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any but loopback needs a token in SIGMAVIEW_TOKEN.")] = "127.0.0.1",
    false_alarms: FalseAlarms = 0.05,
    max_megabytes: Annotated[float, typer.Option(min=0, help="The largest file.")] = Limits.megabytes,
    max_megapixels: Annotated[float, typer.Option(min=0, help="The largest image.")] = Limits.megapixels,
    max_queue: Annotated[int, typer.Option(min=1, help="The most requests that may wait.")] = Limits.queue,
    device: Device = "cpu",
    precision: Precision = None,
) -> None:
    """Score images over HTTP: POST an image file to /score."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise SigmaviewError("Serving needs an extra: in the sigmaview checkout, pip install '.[serve]'.")
    from sigmaview.serve import listening
    from sigmaview.serve.guard import TOKEN_VARIABLE
    from sigmaview.serve.served import Served
    from sigmaview.serve.worker import Worker

    token = os.environ.get(TOKEN_VARIABLE)
    listening.check_exposure(host, token)
    with Worker(Served(folder, false_alarms, device, precision)) as worker, listening.listen(host, port) as listener:
        server = listening.build_server(worker, Limits(max_megabytes, max_megapixels, max_queue), token)
        print(printable(f"Serving {folder} at {listening.address_of(listener)}"), flush=True)
        # `main` makes collections rare, but a refusal's traceback holds its upload.
        gc.set_threshold(USUAL_GC_THRESHOLD)
        with caught_signals():  # a server that has drained has done its job, so it exits with 0
            server.run([listener])
