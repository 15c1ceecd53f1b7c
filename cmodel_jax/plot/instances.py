"""Pictures of the instances that `find` lists, among the points of one scene."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import ArrayLike

from cmodel_jax.errors import require
from cmodel_jax.model.finding import points_of
from cmodel_jax.plot.style import axes_or_new, part_style
from cmodel_jax.scenes import Scene, Scenes

_MOST_LABELS = 30


def raster(
    scenes: Scenes,
    table: Any,
    scene: int = 0,
    *,
    span: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A row for each type, with the motifs' types first and in the order of their parts.

    `table` is from `find`, or a data frame of some of its rows. `span` limits the first coordinate.
    """
    (points, types, _), parts, component = _listed(scenes, table, scene)
    ax, times, is_found = axes_or_new(ax), points[:, 0], parts >= 0
    instance, part = np.nonzero(is_found)
    used = types[parts[is_found]][np.lexsort((part, component[instance]))]
    order = list(dict.fromkeys([*used.tolist(), *range(scenes.n_types)]))
    # Many other types share a height, so that the motifs' rows stay legible.
    count, others = len(set(used)), len(order) - len(set(used))
    pitch = min(max(2 * count, _MOST_LABELS - count) / max(others, 1), 1)
    heights = np.append(np.arange(count), count + pitch * np.arange(others))
    rows = heights[np.argsort(order)][types]
    shown = _inside(points, span)
    ax.plot(times[shown], rows[shown], "|", color="0.7", ms=3)
    chains = [own[own >= 0] for own in parts]
    for k in np.unique(component):
        lines = [np.c_[times[c], rows[c]] for c, j in zip(chains, component, strict=True) if j == k]
        ax.add_collection(LineCollection(lines, colors=f"C{k}", lw=0.6), autolim=False)
        own = parts[is_found & shown[parts] & (component == k)[:, None]]
        ax.plot(times[own], rows[own], "|", color=f"C{k}", ms=6, mew=1.5)
    labelled, names = order[: count if pitch < 1 else None], scenes.type_names or range(len(order))
    labels = [str(names[t]) for t in labelled]
    ax.set_yticks(range(len(labels)), labels, size="small", parse_math=False)
    title = _title((is_found & shown[parts]).any(1).sum())
    ax.set(xlim=span, ylim=(count + pitch * others, -1), xlabel="time", ylabel="type", title=title)
    return ax


def scatter(
    scenes: Scenes,
    table: Any,
    scene: int = 0,
    *,
    box: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The first two coordinates, as row and column, with each instance's parts tied to its centre.

    `box` is the lower and the upper corner of what is shown, so it can cut a slab in depth.
    """
    require(scenes.dims > 1, "draw points in one dimension with `raster`")
    (points, _, _), parts, _ = _listed(scenes, table, scene)
    ax, shown, flat = axes_or_new(ax), _inside(points, box), points[:, 1::-1]
    ax.plot(*flat[shown].T, ".", color="0.7", ms=2, mew=0, rasterized=True)
    parts = parts[((parts >= 0) & shown[parts]).any(1)]
    each = (flat[own[own >= 0]] for own in parts)
    spokes = [np.array([own.mean(0), point]) for own in each for point in own]
    ax.add_collection(LineCollection(spokes, colors="0.2", lw=0.6))
    for f, own in enumerate(parts.T):
        ax.plot(*flat[own[own >= 0]].T, ms=4, mew=0.3, **part_style(f))
    ax.yaxis.set_inverted(True)
    ax.set(aspect="equal", title=_title(len(parts)))
    return ax


def _listed(scenes: Scenes, table: Any, scene: int) -> tuple[Scene, np.ndarray, np.ndarray]:
    """The scene, and its instances' points and components."""
    require(scenes.parents is None, "draw on the scenes that the windows were cut from")
    own = np.asarray(table["scene"]) == scene
    parts = points_of(table)[own]
    require(parts.max(initial=-1) < scenes.sizes[scene], "the table is of other scenes")
    return scenes[scene], parts, np.asarray(table["component"])[own]


def _inside(points: np.ndarray, corners: ArrayLike | None) -> np.ndarray:
    low, high = np.reshape([-np.inf, np.inf] if corners is None else corners, (2, -1))
    points = points[:, : len(low)]
    return ((points >= low) & (points <= high)).all(1)


def _title(count: int) -> str:
    return f"{count} instance{'s' * int(count != 1)}"
