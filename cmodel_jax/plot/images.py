"""Pictures of what was found in images."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from cmodel_jax.errors import require
from cmodel_jax.plot.style import MARKERS, axes_or_new, part_style
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.exhaustive import ExhaustiveRecognizer
from cmodel_jax.recognizers.records import Detection, corners_of, places_of
from cmodel_jax.vision.images import evenly, list_images, one_image, read_image

_DISPLAY_SIDE = 1000


def detections(image: Any, record: Detection, ax: Axes | None = None) -> Axes:
    """An image, with the boxes and parts of its record from `Recognizer.detect`."""
    ax, shown = axes_or_new(ax), read_image(one_image(image), _DISPLAY_SIDE)
    height, width = shown.original_shape
    ax.imshow(shown.pixels, cmap="gray", extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    for found in record["objects"]:
        (top, left), (bottom, right) = corners_of(found)
        colour = "lime" if found["score"] > 0 else "orange"
        ax.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, ec=colour))
        points = places_of(found)
        if len(points) > len(MARKERS):
            colours = np.arange(len(points))
            ax.scatter(points[:, 1], points[:, 0], 14, colours, cmap="turbo", ec="white", lw=0.4)
            continue
        for f, (row, column) in enumerate(points):
            ax.plot(column, row, **part_style(f))
    ax.set_title(f"probability {record['probability']:.2f}")
    ax.set_axis_off()
    return ax


def contact_sheet(recognizer: Recognizer, images: Any, count: int = 24) -> Figure:
    """Where the parts land in up to `count` images, taken evenly and shown best first."""
    sources = list_images(images)
    require(sources and count > 0, "a contact sheet needs at least one image")
    shown = evenly(sources, count)
    records = recognizer.detect(shown, top=1)
    columns = min(len(shown), 6)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(2.6 * columns, 2.2 * rows))
    figure.subplots_adjust(0.005, 0.005, 0.995, 1 - 0.14 / rows, 0.03, 0.18)
    for cell, i in enumerate(np.argsort([-record["score"] for record in records]), 1):
        detections(shown[i], records[i], figure.add_subplot(rows, columns, cell))
    return figure


def ratio_maps(recognizer: ExhaustiveRecognizer, image: Any, levels: int = 4) -> Figure:
    """The image, and a row of log-ratio maps for each part, at some of the scales."""
    every = recognizer.ratio_maps(image)
    require(every, "the image is too small to have a map")
    shown = every[: 2 * levels : 2]
    count, most = len(shown[0].log_ratios), max(abs(level.log_ratios.max()) for level in shown)
    figure = Figure(figsize=(1.7 * len(shown) + 2.5, 1.2 * count + 0.5), layout="constrained")
    grid = figure.subplots(
        count, len(shown) + 1, squeeze=False, subplot_kw={"xticks": [], "yticks": []}
    )
    picture = read_image(one_image(image), _DISPLAY_SIDE).pixels
    for f, row in enumerate(grid):
        row[0].imshow(picture, cmap="gray")
        row[0].set_ylabel(f"part {f}")
        for ax, level in zip(row[1:], shown, strict=True):
            colours = ax.imshow(level.log_ratios[f], cmap="coolwarm", vmin=-most, vmax=most)
            ax.set_title("" if f else f"radius {level.scale:.0f}")
    figure.colorbar(colours, ax=grid[:3], label="log ratio to the background")
    return figure


def detection_figure(image: Any, record: Detection) -> Figure:
    """`detections`, on a figure of its own that pyplot does not hold on to."""
    figure = Figure(layout="constrained")
    detections(image, record, figure.subplots())
    return figure
