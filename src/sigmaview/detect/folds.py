"""Evidence on a detector's own references, each judged by a copy that was fitted without its item."""

import copy

import torch
from torch import Tensor

from sigmaview.detect.combined import Combined
from sigmaview.detect.features import Features

FOLDS = 5


class CrossFitted:
    """Leaving an item out of the search does not take it out of the whitening, which shows in a small set."""

    def __init__(self, detector: Combined, reference: Features) -> None:
        folds = reference.need("identity") % FOLDS
        self.copies = {fold: copy.deepcopy(detector).fit(reference[folds != fold]) for fold in folds.unique().tolist()}

    def evidence(self, features: Features) -> Tensor:
        folds = features.need("identity") % FOLDS
        parts = [self.copies[fold].evidence(features[folds == fold]) for fold in folds.unique().tolist()]
        return torch.cat(parts)[folds.argsort(stable=True).argsort()]
