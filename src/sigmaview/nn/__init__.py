"""The network and its parts."""

from sigmaview.nn.gaussian import Gaussian, GaussianHead
from sigmaview.nn.network import Network, Projection
from sigmaview.nn.projector import DrawwiseBatchNorm

__all__ = ["DrawwiseBatchNorm", "Gaussian", "GaussianHead", "Network", "Projection"]
