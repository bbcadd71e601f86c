"""Estimators for scikit-learn. `X` is any input of `sigmaview.fit`, such as a list of paths or an array of images."""

import io
from contextlib import nullcontext, redirect_stderr
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, OutlierMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from sigmaview.data import Images
from sigmaview.detect.calibration import DEFAULT_RATE
from sigmaview.jobs.fit import fit
from sigmaview.model import Model, load
from sigmaview.recipes import make_config

# A frozen backbone's embeddings do not depend on the references, so a few serve.
FEW_REFERENCES = {"bank_size": 20, "detail": 0, "space": "none", "epochs": 1}


class _Estimator(BaseEstimator):
    """With a `model`, which is a Model or its folder, `fit` learns nothing. `settings` change the `recipe`."""

    def __init__(
        self,
        model: Model | str | Path | None = None,
        recipe: str = "adapt",
        settings: dict[str, Any] | None = None,
        device: str = "cpu",
    ) -> None:
        self.model, self.recipe, self.settings, self.device = model, recipe, settings, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array, tags.input_tags.string = False, True, True
        return tags

    def _fit(self, images: Images, **defaults: Any) -> None:
        if self.model is None:
            self.model_ = fit(images, recipe=self.recipe, device=self.device, **defaults | (self.settings or {}))
        else:
            self.model_ = self.model if isinstance(self.model, Model) else load(self.model, self.device)

    def _fitted(self) -> Model:
        check_is_fitted(self, "model_")
        return self.model_


class Embedder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Estimator):
    """Turns images into embeddings. An unreadable image gives a row of NaN."""

    def fit(self, X: Images, y: object = None) -> Self:
        is_frozen = self.model is None and make_config(self.recipe).frozen
        with redirect_stderr(io.StringIO()) if is_frozen else nullcontext():  # notes on the references would mislead
            self._fit(X, **FEW_REFERENCES if is_frozen else {})
        self._n_features_out = self.model_.network.width
        return self

    def transform(self, X: Images) -> np.ndarray:
        return self._fitted().embed(X)


class Detector(OutlierMixin, _Estimator):
    """Learns from normal images, and predicts -1 for a foreign or unreadable image and 1 for the others."""

    def __init__(
        self,
        model: Model | str | Path | None = None,
        recipe: str = "adapt",
        settings: dict[str, Any] | None = None,
        device: str = "cpu",
        false_alarms: float = DEFAULT_RATE,
    ) -> None:
        super().__init__(model, recipe, settings, device)
        self.false_alarms = false_alarms

    def fit(self, X: Images, y: object = None) -> Self:
        self._fit(X)
        self.offset_ = -self.model_.scorer.calibrations["default"].threshold(self.false_alarms)
        return self

    def score_samples(self, X: Images) -> np.ndarray:
        """The negated score: as everywhere in scikit-learn, lower is stranger."""
        return np.nan_to_num(-self._fitted().score(X, self.false_alarms)["score"], nan=float(np.finfo(np.float32).min))

    def decision_function(self, X: Images) -> np.ndarray:
        return self.score_samples(X) - self.offset_

    def predict(self, X: Images) -> np.ndarray:
        return np.where(self.decision_function(X) < 0, -1, 1)
