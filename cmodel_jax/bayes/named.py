"""A model's parameters, by the names that priors and draws use."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cmodel_jax.errors import require
from cmodel_jax.learning.weak_priors import is_loose
from cmodel_jax.model.attributes import GaussianAttributes
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.component import Component, as_floats
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.presence import IndependentPresence, JointPresence
from cmodel_jax.model.shape import GaussianShape
from cmodel_jax.model.star import StarShape

ATTRIBUTES = ("part_mean", "part_std", "clutter_mean", "clutter_std")

_DERIVED = ["shape", "std", "correlation", "offsets", "offset_cov"]  # of a standard shape
_NAMES: dict[type, dict[str, str | None]] = {
    GaussianShape: {"mean": "mean", "cov": "cov", "nominal": None},
    StarShape: {"mean": "mean", "variance": "cov", "nominal": None},
    IndependentPresence: {"probs": "presence"},
    JointPresence: {"table": "presence"},
    PoissonClutter: {"counts": "clutter", "log_area": None},
    GaussianAttributes: {name: name for name in ATTRIBUTES},
}


class Place(NamedTuple):
    role: str  # the model's field that holds the component
    leaf: int  # among the model's
    is_standard: bool  # and not an array that a user's class added
    is_loose: bool  # whether no M-step updates it


def is_built_in(component: Component | None) -> bool:
    return component is None or type(component) in _NAMES


def has_own_prior(component: Component) -> bool:
    """Whether its `log_prior` is a user's, and not a weak one that other priors replace."""
    return all(type(component).log_prior is not kind.log_prior for kind in _NAMES)  # type: ignore[attr-defined]


def on_device(model: Constellation) -> Constellation:
    """With JAX arrays in place of a user's NumPy arrays and floats, which tracers cannot index."""
    return jax.tree.map(lambda a: jnp.asarray(a) if is_real(a) or eqx.is_array(a) else a, model)


def is_real(leaf: Any) -> bool:
    return isinstance(leaf, float) or eqx.is_inexact_array(leaf)


def places(model: Constellation) -> dict[str, Place]:
    """A user's arrays go by their fields' names, or as `role.field` where two would clash."""
    found = []
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(model)):
        role, _, field = jax.tree_util.keystr(path, simple=True, separator=".").partition(".")
        known = next((_NAMES[k] for k in type(getattr(model, role)).__mro__ if k in _NAMES), {})
        if is_real(leaf) and (name := known.get(field, field)):
            found.append((name, Place(role, i, field in known, is_loose(model, path))))
    uses = Counter([name for name, _ in found] + _DERIVED * has_standard_shape(model))
    return {
        name if place.is_standard or uses[name] == 1 else f"{place.role}.{name}": place
        for name, place in found
    }


def parameters_of(model: Constellation) -> dict[str, Array]:
    """`cov` is a matrix, or the vector of variances of a diagonal shape or of a star's leaves."""
    leaves, shape = jax.tree.leaves(model), model.shape
    values = {name: as_floats(leaves[place.leaf]) for name, place in places(model).items()}
    if isinstance(shape, StarShape):
        values["cov"] = values["cov"][shape.leaves].ravel()
    elif isinstance(shape, GaussianShape) and shape.diagonal:
        values["cov"] = jnp.diag(values["cov"])
    return values


def with_parameters(model: Constellation, values: Mapping[str, Any]) -> Constellation:
    """The model with some of `parameters_of` replaced. They may be traced, and are not checked."""
    (leaves, structure), where, shape = jax.tree.flatten(model), places(model), model.shape
    for name, value in values.items():
        require(name in where, f"the model has no parameter {name!r}; it has {', '.join(where)}")
        value = as_floats(value)
        if name == "cov" and isinstance(shape, StarShape):
            rows = value.reshape(len(shape.leaves), -1)
            value = jnp.zeros(shape.variance.shape).at[shape.leaves].set(rows)
        elif name == "cov" and isinstance(shape, GaussianShape) and shape.diagonal:
            value = jnp.diag(value)
        leaves[where[name].leaf] = value.reshape(np.shape(leaves[where[name].leaf]))
    return jax.tree.unflatten(structure, leaves)


def has_standard_shape(model: Constellation) -> bool:
    return isinstance(model.shape, GaussianShape | StarShape)
