"""Pictures like the thesis's. A function that takes `ax` draws there or on a new figure."""

from cmodel_jax.plot.files import picture_format, save, save_mask
from cmodel_jax.plot.images import contact_sheet, detection_figure, detections, ratio_maps
from cmodel_jax.plot.instances import raster, scatter
from cmodel_jax.plot.models import outline, parts, uncertainty, view, vocabulary
from cmodel_jax.plot.overview import history, roc, summary

__all__ = [
    "contact_sheet",
    "detection_figure",
    "detections",
    "history",
    "outline",
    "parts",
    "picture_format",
    "raster",
    "ratio_maps",
    "roc",
    "save",
    "save_mask",
    "scatter",
    "summary",
    "uncertainty",
    "view",
    "vocabulary",
]
