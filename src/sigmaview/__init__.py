"""Embeddings, uncertainties and calibrated verdicts, learned from unlabelled images.

model = sigmaview.fit("good-parts/", out="model")
scores = model.score("today/")
"""

import importlib
from typing import TYPE_CHECKING, Any

from sigmaview.errors import SigmaviewError

if TYPE_CHECKING:
    from sigmaview import evaluate
    from sigmaview.jobs.audit import audit
    from sigmaview.jobs.fit import fit
    from sigmaview.model import Model, load

__all__ = ["Model", "SigmaviewError", "audit", "evaluate", "fit", "load"]

_MODULE_OF = {"Model": "model", "load": "model", "fit": "jobs.fit", "audit": "jobs.audit"}
_SUBMODULES = {"config", "data", "detect", "evaluate", "losses", "nn", "sklearn", "views"}


def __getattr__(name: str) -> Any:
    # Imports wait until first use, so that `sigmaview --help` does not load torch.
    if name in _MODULE_OF:
        return getattr(importlib.import_module(f"sigmaview.{_MODULE_OF[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"sigmaview.{name}")
    raise AttributeError(f"module 'sigmaview' has no attribute {name!r}")
