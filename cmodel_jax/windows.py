"""Cut large scenes into a grid of windows, and put windows together again."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from cmodel_jax.errors import InputError
from cmodel_jax.ragged import ranks

if TYPE_CHECKING:
    from cmodel_jax.scenes import Scenes

MAX_WINDOWS, MAX_COPIES = 20_000_000, 100_000_000


def cut(scenes: "Scenes", size: Float[np.ndarray, "D"], stride: Float[np.ndarray, "D"]) -> "Scenes":
    if not (np.isfinite(size + stride).all() and (size > 0).all() and (stride > 0).all()):
        raise InputError("the size and stride of windows must be positive and finite")
    scene = scenes.scene_index
    places, extent = scenes.points - scenes.origin[scene], scenes.extent[scene]
    if len(stray := np.flatnonzero(((places < -size) | (places > extent + size)).any(1))):
        raise InputError(
            f"a point at {scenes.points[stray[0]].tolist()} lies far outside its scene: check the"
            " origin, the extent and their unit"
        )
    steps = np.ceil(((scenes.extent - size) / stride - 1e-9).clip(0)) + 1
    steps = np.minimum(steps, np.ceil(scenes.extent / stride))
    count, copies = (
        steps.prod(1).sum(),
        len(scene) * np.minimum(size / stride, steps.max(0, initial=1)).prod(),
    )
    if count > MAX_WINDOWS or copies > MAX_COPIES:
        raise InputError(
            f"{count:.3g} windows with {copies:.3g} points in all are past the limits of"
            f" {MAX_WINDOWS:,} and {MAX_COPIES:,}: take a longer stride"
        )
    grid = steps.astype(int)
    counts = grid.prod(1)

    # Each point goes to a run of windows along each axis. One just outside goes to the edge.
    places = places.clip(0, extent * (1 - 1e-12))
    last = np.minimum(np.floor(places / stride), grid[scene] - 1).astype(int)
    first = np.floor((places - size) / stride + 1).clip(0).astype(int)
    first = np.where(size >= stride, np.minimum(first, last), first)
    rows, window = np.arange(len(scene)), np.zeros(len(scene), int)
    for d in range(scenes.dims):
        runs = (last - first + 1)[rows, d].clip(0)
        rows, window = np.repeat(rows, runs), np.repeat(window, runs)
        window = window * grid[scene[rows], d] + first[rows, d] + ranks(runs)
    window += (np.cumsum(counts) - counts)[scene[rows]]
    rows = rows[np.argsort(window, kind="stable")]

    parent, number = np.repeat(np.arange(len(scenes)), counts), ranks(counts)
    corners = np.zeros((len(parent), scenes.dims))
    for d in reversed(range(scenes.dims)):
        number, corners[:, d] = np.divmod(number, grid[parent, d])
    corners *= stride
    return scenes.with_rows(
        rows,
        np.bincount(window, minlength=len(parent)),
        extent=np.minimum(size, scenes.extent[parent] - corners),
        origin=scenes.origin[parent] + corners,
        indices=scenes.numbers[0][rows],
        parents=scenes.numbers[1][parent],
    )


def joined(scenes: "Scenes") -> tuple["Scenes", float]:
    """The scenes that windows were cut from, with the points that they hold, and their volume."""
    if scenes.parents is None or not len(scenes):
        return scenes, float(scenes.extent.prod(1).sum())
    index = scenes.numbers[0]
    parents, parent = np.unique(scenes.parents, return_inverse=True)
    scene = parent[scenes.scene_index]
    rows = np.unique(scene * (index.max(initial=0) + 1) + index, return_index=True)[1]
    low, high = (np.full((len(parents), scenes.dims), far) for far in (np.inf, -np.inf))
    np.minimum.at(low, parent, scenes.origin)
    np.maximum.at(high, parent, scenes.origin + scenes.extent)
    sizes = np.bincount(scene[rows], minlength=len(parents))
    # Along each axis, a window counts up to where the next begins.
    starts = scenes.origin - low[parent] + 2 * parent[:, None] * (high - low).max(0)
    volume = float(np.minimum(scenes.extent.T, [*map(_to_next, starts.T)]).prod(0).sum())
    return scenes.with_rows(rows, sizes, extent=high - low, origin=low, parents=parents), volume


def _to_next(values: np.ndarray) -> np.ndarray:
    distinct, number = np.unique(values, return_inverse=True)
    return np.diff(distinct, append=np.inf)[number]
