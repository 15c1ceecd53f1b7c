"""Scenes as one array of fixed size, which is what NumPyro needs of an event.

A scene is (T, capacity, 1 + D + A). A row is one point of its type: the number of points of that
type, the position from the scene's origin, and the attributes. Rows of zeros follow the points.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from cmodel_jax.errors import require
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.ragged import ranks
from cmodel_jax.scenes import Scenes, per_scene


def pad(
    scenes: Scenes, capacity: int | None = None, model: Constellation | None = None
) -> Float[np.ndarray, "I T capacity 1+D+A"]:
    """With room for `capacity` points of each type: by default, just enough.

    The types are those of `model`, if it is given.
    """
    scenes = model.renumber(scenes) if model else scenes
    types = model.clutter.n_types if model else scenes.n_types
    scenes = scenes.where(scenes.types < types)
    counts, scene = scenes.counts(types), scenes.scene_index
    capacity = max(counts.max(initial=0), 1) if capacity is None else capacity
    _check_room(counts, capacity)
    rows = np.column_stack(
        [counts[scene, scenes.types], scenes.points - scenes.origin[scene], scenes.attributes]
    )
    order = np.lexsort((scenes.types, scene))
    padded = np.zeros((len(scenes), types, capacity, rows.shape[1]))
    padded[scene[order], scenes.types[order], ranks(counts.ravel())] = rows[order]
    return padded


def unpad(
    padded: Any, extent: Any, origin: Any = 0.0, type_names: tuple[str, ...] | None = None
) -> Scenes:
    """The `Scenes` in an array. All its leading axes are flattened."""
    padded, dims = np.asarray(padded, float), np.atleast_1d(extent).shape[-1]
    require(
        padded.ndim >= 3 and padded.shape[-1] > dims,
        f"padded scenes have shape {padded.shape}, not (..., T, capacity, 1 + {dims} + A)",
    )
    extent, origin = (
        per_scene(a, len(a), dims, "extent")
        for a in (
            np.broadcast_to(b, (*padded.shape[:-3], dims)).reshape(-1, dims)
            for b in (extent, origin)
        )
    )
    padded = padded.reshape(-1, *padded.shape[-3:])
    _check_room(padded[..., 0].max(2), padded.shape[2])
    scene, types, _ = np.nonzero(real := padded[..., 0] > 0)
    points, attributes = np.split(padded[real][:, 1:], [dims], 1)
    sizes = real.sum((1, 2))
    return Scenes(points + origin[scene], types, attributes, sizes, extent, origin, type_names)


def _check_room(counts: np.ndarray, capacity: int) -> None:
    most = int(counts.max(initial=0))
    require(most <= capacity, f"a scene has {most} points of one type, but capacity is {capacity}")
