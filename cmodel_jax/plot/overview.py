"""Curves, and a figure of everything about a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from cmodel_jax.metrics import Roc
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.model.motifs import Motifs
from cmodel_jax.plot.images import detections
from cmodel_jax.plot.models import outline, parts, uncertainty, view, vocabulary
from cmodel_jax.plot.style import axes_or_new
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.dense import DenseRecognizer
from cmodel_jax.recognizers.mixed import MixedRecognizer
from cmodel_jax.recognizers.soft import SoftRecognizer
from cmodel_jax.recognizers.sparse import SparseRecognizer

_PANELS = 5  # in a row


def roc(curve: Roc, ax: Axes | None = None) -> Axes:
    """A curve from `cm.metrics.roc`."""
    ax = axes_or_new(ax)
    ax.plot([0, 1], [1, 0], ":", color="gray")
    ax.plot(curve.false_alarm_rate, curve.detection_rate, lw=2)
    title = f"Equal error rate {curve.equal_error_rate:.1%}, area {curve.auc:.3f}"
    ax.set(xlabel="false-alarm rate", ylabel="detection rate", title=title)
    return ax


def history(objectives: ArrayLike, ax: Axes | None = None) -> Axes:
    """The `history` of a fit or of a recognizer."""
    ax = axes_or_new(ax)
    ax.plot(np.asarray(objectives), ".-")
    ax.set(xlabel="iteration", ylabel="objective", title="Learning")
    return ax


def summary(model: Any, curve: Roc | None = None, examples: Sequence = ()) -> Figure:
    """A model, recognizer or posterior, with a ROC curve and (image, record) pairs if given."""
    panels = _panels(model)
    if isinstance(model, Recognizer):
        panels.append((history, model.history))
    if curve is not None:
        panels.append((roc, curve))
    rows = [panels[i : i + _PANELS] for i in range(0, len(panels), _PANELS)]
    heights = [4.5] * len(rows) + [2.2] * bool(examples)
    rows += [[(detections, *example) for example in examples]] * bool(examples)
    figure = Figure(figsize=(4.2 * len(rows[0]), sum(heights)), layout="constrained")
    strips = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for strip, row in zip(strips, rows, strict=True):
        for ax, (draw, *arguments) in zip(
            strip.subplots(1, len(row), squeeze=False)[0], row, strict=True
        ):
            draw(*arguments, ax=ax)
    return figure


def _panels(model: Any) -> list[tuple]:
    """Each is a function that draws, and its arguments."""
    if isinstance(model, Mixture | Motifs | MixedRecognizer):
        members = model.members if isinstance(model, MixedRecognizer) else model.components
        panels = [panel for member in members for panel in _panels(member)]
    elif isinstance(model, DenseRecognizer):
        panels = [(view, model, component) for component in range(len(model.views))]
    elif isinstance(model, SparseRecognizer | SoftRecognizer):
        panels = [(vocabulary, model.detector.vocabulary, model.detector.chosen), (parts, model)]
    else:
        panels = [(parts if isinstance(model, Constellation | Recognizer) else uncertainty, model)]
    outlines = enumerate(getattr(model, "outlines", ()))
    return panels + [(outline, model, component) for component, own in outlines if own]
