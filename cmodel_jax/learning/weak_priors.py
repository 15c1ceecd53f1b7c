"""What EM adds to the likelihood by default: each component's own weak prior."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from cmodel_jax.model.component import Statistics
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data, Scale
from cmodel_jax.scenes import Scenes

# Unconstrained arrays, and the function that puts them back in their model.
Loose = tuple[Any, Callable[[Any], Constellation]]


class WeakPriors(eqx.Module):
    """`cmodel_jax.bayes` extends this to the priors that a user names."""

    def starts(self, models: list[Constellation]) -> list[Constellation]:
        """Make starting models suit the priors."""
        return models

    def with_background(self, model: Constellation, background: Data) -> Constellation:
        """Apply the priors to a clutter that was fitted to these scenes without the object."""
        return model

    def log_prior(self, model: Constellation, scale: Scale) -> Array:
        return jnp.asarray(sum(c.log_prior(scale) for c in model.components), float)

    def m_step(self, model: Constellation, statistics: Statistics) -> Constellation:
        updated = tuple(
            component.m_step(replace(statistics, totals=own)) if component.has_m_step else component
            for component, own in zip(model.components, statistics.totals, strict=True)
        )
        return eqx.tree_at(lambda m: m.components, model, updated)

    def loose(self, model: Constellation) -> Loose:
        """What `m_step` leaves to gradient steps on the whole objective."""
        mask = jax.tree.map_with_path(
            lambda path, leaf: eqx.is_inexact_array(leaf) and is_loose(model, path), model
        )
        arrays, fixed = eqx.partition(model, mask)
        return arrays, lambda moved: eqx.combine(moved, fixed)


class GivenPriors(Protocol):
    """What learning needs of `cm.bayes.Priors`."""

    named: Mapping[str, Any]

    @property
    def need_a_table(self) -> bool: ...
    def replace(self, **named: Any) -> "GivenPriors": ...
    def for_em(self, model: Constellation, scenes: Scenes) -> WeakPriors: ...
    def fingerprint(self) -> str: ...


def is_loose(model: Constellation, path: Any) -> bool:
    """Whether a leaf is in a field unknown to the class whose `m_step` its component has."""
    owner = next(k for k in type(getattr(model, path[0].name)).__mro__ if "m_step" in vars(k))
    return path[1].name not in {field.name for field in fields(owner)}


WEAK_PRIORS = WeakPriors()
