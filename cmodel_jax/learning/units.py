"""Fit in units of the points' own spread, so that the arithmetic is the same in any unit."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from cmodel_jax.errors import require
from cmodel_jax.learning.runs import FitResult
from cmodel_jax.learning.starts import Family, spread
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.scenes import Scenes

_FAR_SPREADS = 1000


def in_own_units(
    models: list[Constellation], scenes: Scenes, family: Family
) -> list[Constellation]:
    """Starts for `to_unit_spread(scenes)`, moved to the scenes' own coordinates."""
    unit, zero = spread(scenes), (family.invariance == "none") * scenes.points.mean(0)
    require(
        np.abs(zero).max() < _FAR_SPREADS * unit,
        "priors are in float32, which blurs absolute positions this far from zero: subtract an"
        " origin from the points",
    )

    def moved(model: Any) -> Constellation:
        mean, second = map(np.asarray, jax.tree.leaves(model.shape))
        leaves = (mean * unit + zero).astype(mean.dtype), second * unit**2
        shape = jax.tree.unflatten(jax.tree.structure(model.shape), leaves)
        return _with_shape(model, shape, scenes.dims * math.log(unit))

    return list(map(moved, models))


def require_points_of(scenes: Scenes, types: Iterable[int], names: Any = None) -> None:
    for t in types:
        name = names[t] if names else t
        require((scenes.types == t).any(), f"no scene has a point of type {name!r}")


def to_unit_spread(scenes: Scenes, family: Family) -> Scenes:
    """The scenes, centred and rescaled. They must have points of the family's types."""
    require(len(scenes), "there are no scenes to fit")
    require_points_of(scenes, family.part_types, family.type_names)
    return scenes.measured_in(spread(scenes), scenes.points.mean(0))


def from_unit_spread(result: FitResult, scenes: Scenes, family: Family) -> FitResult:
    """Express a fit to `to_unit_spread(scenes)` in the scenes' own coordinates."""
    unit, zero = spread(scenes), (family.invariance == "none") * scenes.points.mean(0)

    def moved(model: Any) -> Any:
        if isinstance(model, Mixture):
            return replace(model, components=tuple(map(moved, model.components)))
        mean, cov = (np.asarray(a, float) for a in (model.shape.mean, model.shape.cov))
        shape = family.shape(mean * unit + zero, cov * unit**2)
        return _with_shape(model, shape, scenes.dims * math.log(unit))

    history = result.history - scenes.points.size * math.log(unit)
    return result._replace(model=moved(result.model), history=history)


def _with_shape(model: Any, shape: Any, log_unit_area: float) -> Constellation:
    log_area = model.clutter.log_area + log_unit_area
    return eqx.tree_at(lambda m: (m.shape, m.clutter.log_area), model, (shape, log_area))
