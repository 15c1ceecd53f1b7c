"""What all components have in common."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cmodel_jax.errors import require
from cmodel_jax.inference.xla import is_traced
from cmodel_jax.model.data import Data, Scale

# The weak prior's weight, in scenes. It keeps probabilities and rates off zero.
PSEUDO_COUNT = 0.05


class Statistics(eqx.Module):
    """The E-step's result: expectations under the posterior, summed over the scenes."""

    scenes: Float[Array, ""]
    seen: Float[Array, "F"]  # how many have each part
    patterns: Float[Array, "2**F"] | None  # and each pattern, unless presence is independent
    # For a Gaussian shape, sums of x - mean and of its outer product, where x includes the
    # missing parts. None for other shapes.
    residual: Float[Array, "F D"] | None
    scatter: Float[Array, "F*D F*D"] | None
    totals: Any  # what each component's `totals` gave; an `m_step` gets only its own
    estimated: Float[Array, ""]  # how many scenes' sums were not certified
    log_prob: Float[Array, "I"]  # of each scene
    scale: Scale
    part_types: tuple[int, ...] = eqx.field(static=True)


class Component(eqx.Module):
    """One factor of the model.

    `fit` calls `m_step` where a subclass has one. It takes gradient steps on the
    floating-point arrays that no `m_step` knows of, which must be unconstrained.
    """

    def totals(self, data: Data, marginals: Float[Array, "F N"]) -> Any:
        """Any sums over the scenes that `m_step` needs. They are added over batches and devices.

        `marginals[f, n]` is the probability that part f is point n.
        """
        return None

    def m_step(self, statistics: Statistics) -> Self:
        """Raise the expected log likelihood plus `log_prior`."""
        raise NotImplementedError

    def log_prior(self, scale: Scale) -> Array | float:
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
