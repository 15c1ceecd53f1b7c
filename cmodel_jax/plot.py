"""Pictures like the thesis's. Each function draws on `ax`, or on a new figure, and returns it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Ellipse, Rectangle
from numpy.typing import ArrayLike
from PIL import Image

from cmodel_jax.metrics import Roc
from cmodel_jax.model.component import require
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.model.shape import NormalShape
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.dense import DenseRecognizer
from cmodel_jax.recognizers.exhaustive import ExhaustiveRecognizer
from cmodel_jax.recognizers.mixed import MixedRecognizer
from cmodel_jax.recognizers.records import Detection
from cmodel_jax.recognizers.regions import RegionRecognizer
from cmodel_jax.recognizers.soft import SoftRecognizer
from cmodel_jax.recognizers.sparse import SparseRecognizer
from cmodel_jax.storage import write_atomically
from cmodel_jax.vision.images import list_images, read_image

_MARKERS = "osDv^<>p"
_DISPLAY_SIDE = 1000
_DRAWS = 40
_PANELS = 5  # in a row


def vocabulary(
    templates: Sequence[np.ndarray], chosen: Sequence[int] = (), ax: Axes | None = None
) -> Axes:
    """The templates on a grid, with the `chosen` ones framed in their parts' colours."""
    ax = _axes(ax)
    step, columns = max(map(len, templates)) + 2, math.ceil(math.sqrt(len(templates)))
    sheet = np.full((math.ceil(len(templates) / columns) * step, columns * step), np.nan)
    corners = np.transpose(np.divmod(np.arange(len(templates)), columns)) * step
    for (top, left), template in zip(corners, templates, strict=True):
        inset, size = (step - len(template)) // 2, len(template)
        sheet[top + inset :, left + inset :][:size, :size] = template / np.abs(template).max()
    ax.imshow(sheet, cmap="gray", vmin=-1, vmax=1)
    for f, t in enumerate(chosen):
        ax.add_patch(Rectangle(corners[t, ::-1], step - 1, step - 1, fill=False, lw=2, ec=f"C{f}"))
    ax.set_title(f"Vocabulary of {len(templates)} templates")
    ax.set_axis_off()
    return ax


def parts(model: Constellation | Recognizer, ax: Axes | None = None) -> Axes:
    """Each part at its mean, with its ellipse of one standard deviation and its presence.

    A recognizer's parts show their templates, or it is drawn as its first `view`. Past two
    dimensions, the first two are drawn. A dotted circle is a posed part's scale.
    """
    require(not isinstance(model, Mixture | MixedRecognizer), "draw a mixture with `summary`")
    if isinstance(model, DenseRecognizer):
        return view(model, 0, ax)
    ax = _axes(ax)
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
        style = {"label": f"{name}, present {presence[f]:.0%}", **_style(f)}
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
    ax, own, cell = _axes(ax), recognizer.views[component], recognizer.features.cell
    picture = np.asarray(recognizer.portraits[component])
    rows, columns = np.divide(picture.shape, 2)
    ax.imshow(picture, cmap="gray", extent=(-columns, columns, rows, -rows))
    height, width = np.asarray(own.extent) * cell
    ax.add_patch(Rectangle((-width / 2, -height / 2), width, height, fill=False, ec="lime"))
    means, variances = (np.asarray(array)[1:] for array in (own.shape.mean, own.shape.variance))
    for size, group in enumerate(own.appearance):
        chosen = own.blocks == group.block
        label = f"{chosen.sum()} of {group.filters.shape[1] * group.block * cell} pixels"
        ax.plot(*means[chosen].T[::-1] * cell, label=label, **_style(size))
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
    ax = _axes(ax)
    ax.imshow(np.asarray(own.probability), cmap="gray", vmin=0, vmax=1)
    ax.plot(*np.asarray(own.anchors).T[::-1], **_style(0), ms=4)
    ax.set_title(f"Component {component}: foreground probability")
    ax.set_axis_off()
    return ax


def uncertainty(posterior: Any, probability: float = 0.9, ax: Axes | None = None) -> Axes:
    """The interval of each part's mean in a posterior, over some draws of its ellipse."""
    require(isinstance(posterior.mode.shape, NormalShape), "only a Gaussian shape can be drawn")
    ax = _axes(ax)
    models = [posterior[i] for i in np.linspace(0, len(posterior) - 1, _DRAWS).astype(int)]
    means, blocks = map(np.array, zip(*map(_means_and_blocks, models), strict=True))
    ends = posterior.intervals(probability).get("mean", means[:2] - _origin(posterior.mode))
    low, high = ends + _origin(posterior.mode)
    for f in range(means.shape[1]):
        centre, half = (low[f] + high[f]) / 2, (high[f] - low[f]) / 2
        if means.shape[2] == 1:
            rows, std = f + np.linspace(-0.3, 0.3, _DRAWS), np.sqrt(blocks[:, f, 0, 0])
            ax.hlines(rows, means[:, f, 0] - std, means[:, f, 0] + std, f"C{f}", alpha=0.25)
            ax.errorbar(centre[0], f, xerr=half[0], ecolor="black", **_style(f))
            continue
        for mean, block in zip(means[:, f], blocks[:, f], strict=True):
            ax.add_patch(_ellipse(mean, block, ec=f"C{f}", alpha=0.2))
        ax.errorbar(centre[1], centre[0], half[0], half[1], ecolor="black", **_style(f))
    _frame(
        ax, means.shape[2], f"Draws of one deviation, and {probability:.0%} intervals of the means"
    )
    return ax


def detections(image: Any, record: Detection, ax: Axes | None = None) -> Axes:
    """An image, with the boxes and parts of its record from `Recognizer.detect`."""
    ax, shown = _axes(ax), read_image(list_images(image)[0], _DISPLAY_SIDE)
    height, width = shown.original_shape
    ax.imshow(shown.pixels, cmap="gray", extent=(-0.5, width - 0.5, height - 0.5, -0.5))
    for found in record["objects"]:
        top, left, bottom, right = np.subtract(found["box"], 0.5)
        colour = "lime" if found["score"] > 0 else "orange"
        ax.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, ec=colour))
        points = np.array([point or [np.nan] * 2 for point in found["parts"]])
        if len(points) > len(_MARKERS):
            colours = np.arange(len(points))
            ax.scatter(points[:, 1], points[:, 0], 14, colours, cmap="turbo", ec="white", lw=0.4)
            continue
        for f, (row, column) in enumerate(points):
            ax.plot(column, row, **_style(f))
    ax.set_title(f"probability {record['probability']:.2f}")
    ax.set_axis_off()
    return ax


def roc(curve: Roc, ax: Axes | None = None) -> Axes:
    """A curve from `cm.metrics.roc`."""
    ax = _axes(ax)
    ax.plot([0, 1], [1, 0], ":", color="gray")
    ax.plot(curve.false_alarm_rate, curve.detection_rate, lw=2)
    title = f"Equal error rate {curve.equal_error_rate:.1%}, area {curve.auc:.3f}"
    ax.set(xlabel="false-alarm rate", ylabel="detection rate", title=title)
    return ax


def history(objectives: ArrayLike, ax: Axes | None = None) -> Axes:
    """The `history` of a fit or of a recognizer."""
    ax = _axes(ax)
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


def contact_sheet(recognizer: Recognizer, images: Any, count: int = 24) -> Figure:
    """Where the parts land in up to `count` images, taken evenly and shown best first."""
    sources = list_images(images)
    require(sources and count > 0, "a contact sheet needs at least one image")
    shown = [
        sources[i] for i in np.linspace(0, len(sources) - 1, min(count, len(sources)), dtype=int)
    ]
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
    picture = read_image(list_images(image)[0], _DISPLAY_SIDE).pixels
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


def picture_format(path: str | Path) -> str:
    """The format that a picture's name asks for."""
    ending = Path(path).suffix[1:].lower()
    known = ending in ("png", "jpg", "jpeg", "svg", "pdf")
    require(known, f"{path}: a picture's name must end in .png, .jpg, .svg or .pdf")
    return ending


def save(figure: Figure, path: str | Path) -> None:
    """Write a figure. An earlier file is replaced only by a complete one."""
    ending = picture_format(path)
    write_atomically(path, lambda file: figure.savefig(file, format=ending))


def save_mask(labels: np.ndarray, path: str | Path) -> None:
    """Write what `Recognizer.mask` gives as a PNG: white on any object, and black elsewhere."""
    picture = Image.fromarray(np.uint8(255) * (labels > 0))
    write_atomically(path, lambda file: picture.save(file, "png"))


def _panels(model: Any) -> list[tuple]:
    """Each is a function that draws, and its arguments."""
    if isinstance(model, Mixture | MixedRecognizer):
        members = model.components if isinstance(model, Mixture) else model.members
        panels = [panel for member in members for panel in _panels(member)]
    elif isinstance(model, DenseRecognizer):
        panels = [(view, model, component) for component in range(len(model.views))]
    elif isinstance(model, SparseRecognizer | SoftRecognizer):
        panels = [(vocabulary, model.detector.vocabulary, model.detector.chosen), (parts, model)]
    else:
        panels = [(parts if isinstance(model, Constellation | Recognizer) else uncertainty, model)]
    outlines = enumerate(getattr(model, "outlines", ()))
    return panels + [(outline, model, component) for component, own in outlines if own]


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


def _style(part: int) -> dict[str, Any]:
    return {"marker": _MARKERS[part % len(_MARKERS)], "color": f"C{part}", "mec": "white", "ls": ""}


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # picks a backend, which the command line never needs

    return pyplot.subplots(layout="constrained")[1]
