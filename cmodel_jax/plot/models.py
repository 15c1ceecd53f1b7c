"""Pictures of what was learned."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Circle, Ellipse, Rectangle

from cmodel_jax.errors import require
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.model.motifs import Motifs
from cmodel_jax.model.shape import NormalShape
from cmodel_jax.plot.style import axes_or_new, part_style
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.dense import DenseRecognizer
from cmodel_jax.recognizers.mixed import MixedRecognizer
from cmodel_jax.recognizers.regions import RegionRecognizer
from cmodel_jax.recognizers.soft import SoftRecognizer
from cmodel_jax.recognizers.sparse import SparseRecognizer

_DRAWS = 40


def vocabulary(
    templates: Sequence[np.ndarray], chosen: Sequence[int] = (), ax: Axes | None = None
) -> Axes:
    """The templates on a grid, with the `chosen` ones framed in their parts' colours."""
    ax = axes_or_new(ax)
    step, columns = max(map(len, templates)) + 2, math.ceil(math.sqrt(len(templates)))
    sheet = np.full((math.ceil(len(templates) / columns) * step, columns * step), np.nan)
    corners = np.transpose(np.divmod(np.arange(len(templates)), columns)) * step
    for (top, left), template in zip(corners, templates, strict=True):
        inset, size = (step - len(template)) // 2, len(template)
        sheet[top + inset :, left + inset :][:size, :size] = template / np.abs(template).max()
    ax.imshow(sheet, cmap="gray", vmin=-1, vmax=1)
    for f, t in enumerate(chosen):
        ax.add_patch(
            Rectangle(corners[t, ::-1].tolist(), step - 1, step - 1, fill=False, lw=2, ec=f"C{f}")
        )
    ax.set_title(f"Vocabulary of {len(templates)} templates")
    ax.set_axis_off()
    return ax


def parts(model: Constellation | Motifs | Recognizer, ax: Axes | None = None) -> Axes:
    """Each part at its mean, with its ellipse of one standard deviation and its presence.

    A recognizer's parts show their templates, or it is drawn as its first `view`. Past two
    dimensions, the first two are drawn. A dotted circle is a posed part's scale.
    """
    if isinstance(model, Motifs) and len(model.components) == 1:
        (model,) = model.components
    require(
        not isinstance(model, Mixture | Motifs | MixedRecognizer), "draw a mixture with `summary`"
    )
    if isinstance(model, DenseRecognizer):
        return view(model, 0, ax)
    ax = axes_or_new(ax)
    detector = model.detector if isinstance(model, SparseRecognizer | SoftRecognizer) else None
    kinds = model.detector.kinds if isinstance(model, RegionRecognizer) else None
    if isinstance(model, SoftRecognizer):  # its figure, with every part present
        ones = np.ones(len(model.shape.mean))
        model = Constellation.create(
            range(len(ones)), model.shape.mean, model.shape.cov, ones, ones
        )
    model = getattr(model, "model", model)
    assert isinstance(model, Constellation)
    require(isinstance(model.shape, NormalShape), "only a Gaussian shape can be drawn")
    mean, blocks = _means_and_blocks(model)
    count, dims = mean.shape
    presence = np.asarray(model.presence.marginals())
    for f, (t, block) in enumerate(zip(model.part_types, blocks, strict=True)):
        name = names[t] if (names := kinds or model.type_names) else f"type {t}"
        style = {"label": f"{name}, present {presence[f]:.0%}", **part_style(f)}
        if dims == 1:
            ax.errorbar(mean[f, 0], f, xerr=np.sqrt(block[0, 0]), **style)
            continue
        row, column = mean[f, :2]
        ax.add_patch(_ellipse(mean[f], block, ec=f"C{f}", lw=2))
        ax.plot(column, row, **style)
        if model.is_posed:
            radius = np.exp(mean[f, 2] - mean[0, 2])
            ax.add_patch(Circle((column, row), radius, fill=False, ec=f"C{f}", ls=":"))
        if detector is not None:
            half = detector.widths[t] / 2
            extent = (column - half, column + half, row + half, row - half)
            image = ax.imshow(detector.templates[t], cmap="gray", extent=extent)
            ax.update_datalim(np.reshape(image.get_extent(), (2, 2)).T)
    _frame(ax, dims, "Parts, with one standard deviation")
    legend = ax.legend(
        fontsize="small", ncols=2 + count // 12, loc="upper center", bbox_to_anchor=(0.5, -0.08)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax


def view(recognizer: DenseRecognizer, component: int = 0, ax: Axes | None = None) -> Axes:
    """A dense view's box and parts over the mean of its training images. Colour gives the size."""
    ax, own, cell = axes_or_new(ax), recognizer.views[component], recognizer.features.cell
    picture = np.asarray(recognizer.portraits[component])
    rows, columns = np.divide(picture.shape, 2)
    ax.imshow(picture, cmap="gray", extent=(-columns, columns, rows, -rows))
    height, width = np.asarray(own.extent) * cell
    ax.add_patch(Rectangle((-width / 2, -height / 2), width, height, fill=False, ec="lime"))
    means, variances = (np.asarray(array)[1:] for array in (own.shape.mean, own.shape.variance))
    for size, group in enumerate(own.appearance):
        chosen = own.blocks == group.block
        label = f"{chosen.sum()} of {group.filters.shape[1] * group.block * cell} pixels"
        ax.plot(*means[chosen].T[::-1] * cell, label=label, **part_style(size))
        for mean, variance in zip(means[chosen], variances[chosen], strict=True):
            ax.add_patch(
                _ellipse(mean * cell, np.diag(variance) * cell**2, ec=f"C{size}", alpha=0.5)
            )
    ax.legend(fontsize="small", ncols=3, loc="upper center", bbox_to_anchor=(0.5, 0))
    ax.set_title(f"View {component}: parts, with one standard deviation")
    ax.set_axis_off()
    return ax


def outline(recognizer: Recognizer, component: int = 0, ax: Axes | None = None) -> Axes:
    """A component's foreground probability, and the parts that anchor it."""
    own = recognizer.outlines[component] if recognizer.outlines else None
    require(own, f"component {component} has no outline: it was not seen in training")
    assert own
    ax = axes_or_new(ax)
    ax.imshow(np.asarray(own.probability), cmap="gray", vmin=0, vmax=1)
    ax.plot(*np.asarray(own.anchors).T[::-1], **part_style(0), ms=4)
    ax.set_title(f"Component {component}: foreground probability")
    ax.set_axis_off()
    return ax


def uncertainty(posterior: Any, probability: float = 0.9, ax: Axes | None = None) -> Axes:
    """The interval of each part's mean in a posterior, over some draws of its ellipse."""
    require(isinstance(posterior.mode.shape, NormalShape), "only a Gaussian shape can be drawn")
    ax = axes_or_new(ax)
    models = [posterior[i] for i in np.linspace(0, len(posterior) - 1, _DRAWS).astype(int)]
    means, blocks = map(np.array, zip(*map(_means_and_blocks, models), strict=True))
    ends = posterior.intervals(probability).get("mean", means[:2] - _origin(posterior.mode))
    low, high = ends + _origin(posterior.mode)
    for f in range(means.shape[1]):
        centre, half = (low[f] + high[f]) / 2, (high[f] - low[f]) / 2
        if means.shape[2] == 1:
            rows, std = f + np.linspace(-0.3, 0.3, _DRAWS), np.sqrt(blocks[:, f, 0, 0])
            ax.hlines(rows, means[:, f, 0] - std, means[:, f, 0] + std, f"C{f}", alpha=0.25)
            ax.errorbar(centre[0], f, xerr=half[0], ecolor="black", **part_style(f))
            continue
        for mean, block in zip(means[:, f], blocks[:, f], strict=True):
            ax.add_patch(_ellipse(mean, block, ec=f"C{f}", alpha=0.2))
        ax.errorbar(centre[1], centre[0], half[0], half[1], ecolor="black", **part_style(f))
    _frame(
        ax, means.shape[2], f"Draws of one deviation, and {probability:.0%} intervals of the means"
    )
    return ax


def _origin(model: Constellation) -> np.ndarray:
    return np.array(model.shape.origin or 0.0)


def _means_and_blocks(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each part's mean, and its covariance in the first two dimensions."""
    mean, cov = np.asarray(model.shape.mean), np.asarray(model.shape.cov)
    count, dims = mean.shape
    if model.shape.invariance == "translation" and count > 1:
        centring = np.kron(np.eye(count) - 1 / count, np.eye(dims))
        cov = centring @ cov @ centring
    return mean + _origin(model), np.einsum("fafb->fab", cov.reshape(mean.shape * 2))[:, :2, :2]


def _ellipse(mean: np.ndarray, block: np.ndarray, **style: Any) -> Ellipse:
    variances, axes = np.linalg.eigh(block)
    width, height = 2 * np.sqrt(variances.clip(0))
    angle = np.degrees(np.arctan2(*axes[:, 0]))
    return Ellipse((mean[1], mean[0]), width, height, angle=angle, fill=False, **style)


def _frame(ax: Axes, dims: int, title: str) -> None:
    ax.use_sticky_edges = False
    ax.autoscale()
    ax.yaxis.set_inverted(True)
    ax.set_aspect("auto" if dims == 1 else "equal", adjustable="datalim")
    ax.set_title(title)
