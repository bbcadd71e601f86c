"""The paper's two detectors, with its authors' signs: a low mean and a high spread of sigma are foreign."""

from torch import Tensor

from sigmaview.detect.detector import Detector
from sigmaview.detect.features import Features


class SigmaMean(Detector):
    def forward(self, features: Features) -> Tensor:
        return -features.need("sigma").mean(dim=1)


class SigmaStd(Detector):
    def forward(self, features: Features) -> Tensor:
        return features.need("sigma").std(dim=1)
