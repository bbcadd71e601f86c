"""The paper's evaluation protocols, for any model and any labelled images."""

from sigmaview.evaluate.protocols import finetune, knn, linear, ood, uncertainty

__all__ = ["finetune", "knn", "linear", "ood", "uncertainty"]
