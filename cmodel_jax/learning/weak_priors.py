"""What EM adds to the likelihood by default: each component's own weak prior."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from cmodel_jax.model.component import Statistics
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data, Scale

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

        def without_m_step(m: Constellation) -> list:
            return [component for component in m.components if not component.has_m_step]

        arrays, fixed = eqx.partition(without_m_step(model), eqx.is_inexact_array)
        return arrays, lambda moved: eqx.tree_at(without_m_step, model, eqx.combine(moved, fixed))


WEAK_PRIORS = WeakPriors()
