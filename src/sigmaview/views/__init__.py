"""Random views of a batch of images, with separate parameters for every image."""

from sigmaview.views.parameters import ViewParameters, draw_parameters
from sigmaview.views.pipeline import Views, apply_views, to_unit_range

__all__ = ["ViewParameters", "Views", "apply_views", "draw_parameters", "to_unit_range"]
