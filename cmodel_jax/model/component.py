"""What all components have in common."""

from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cmodel_jax.errors import InputError
from cmodel_jax.inference.potentials import presence_patterns
from cmodel_jax.inference.xla import is_traced
from cmodel_jax.model.data import Data

# The weak prior's weight, in scenes. It keeps probabilities and rates off zero.
PSEUDO_COUNT = 0.05


class Statistics(eqx.Module):
    """The E-step's result: expectations under the posterior, with zeros where `data` is padded."""

    log_prob: Float[Array, "I"]
    patterns: Float[Array, "2**F"]  # how many scenes have each presence pattern
    marginals: Float[Array, "F N"] | None  # p(part f is point n), if a component needs it
    # For a Gaussian shape, sums over scenes of x - mean and of its outer product, where x
    # includes the missing parts. None for other shapes.
    residual: Float[Array, "F D"] | None
    scatter: Float[Array, "F*D F*D"] | None
    data: Data
    part_types: tuple[int, ...] = eqx.field(static=True)

    @property
    def seen(self) -> Float[Array, "F"]:
        """How many scenes have each part."""
        return (self.patterns[:, None] * presence_patterns(len(self.part_types))).sum(0)


class Component(eqx.Module):
    """One factor of the model.

    `fit` calls `m_step` where a subclass has one. Otherwise it takes gradient steps on the
    component's floating-point arrays, which must then be unconstrained.
    """

    needs_marginals: ClassVar[bool] = True  # an E-step without them is a third faster

    def m_step(self, statistics: Statistics) -> Self:
        """Raise the expected log likelihood plus `log_prior`."""
        raise NotImplementedError

    def log_prior(self, data: Data) -> Array | float:
        """A weak prior, up to a constant. It must not depend on the unit of length."""
        return 0.0

    @property
    def has_m_step(self) -> bool:
        return type(self).m_step is not Component.m_step


def as_floats(value: Any) -> Array:
    return jnp.asarray(value, float)


def concrete(value: Array, name: str) -> np.ndarray | None:
    """A finite parameter's value for further checks, or None while it is traced."""
    if is_traced(value):
        return None
    known = np.asarray(jax.device_get(value), float)
    require(np.isfinite(known).all(), f"{name} has a NaN or infinite value")
    return known


def require(condition: Any, message: str) -> None:
    if not condition:
        raise InputError(message)
