"""Gaussian descriptors of many dimensions, against the background's."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cmodel_jax.inference.xla import einsum
from cmodel_jax.model.attributes import GaussianAttributes
from cmodel_jax.model.component import Statistics
from cmodel_jax.model.data import Data, Scale

# The prior is so many points' worth of a standard normal. Sets are small, and descriptors long.
_PRIOR_POINTS = 4.0


class Appearance(GaussianAttributes):
    """For descriptors of about unit variance. EM leaves the clutter's side as it is given."""

    def _log_densities(self, values: Array) -> Array:
        squares, linear, constant = _coefficients(self.part_mean, self.part_std)
        terms = einsum("fa,na->fn", squares, values**2)
        return terms + einsum("fa,na->fn", linear, values) + constant

    def log_ratio_coefficients(self, part_types: tuple[int, ...]) -> Float[Array, "F 2A+1"]:
        """Each part's log ratio to its type's clutter is linear in (z^2, z, 1)."""
        clutter = jnp.hstack(_coefficients(self.clutter_mean, self.clutter_std))
        return (
            jnp.hstack(_coefficients(self.part_mean, self.part_std)) - clutter[np.array(part_types)]
        )

    def totals(self, data: Data, marginals: Array) -> tuple[Array, ...]:
        sums = (einsum("fn,na->fa", marginals, data.attributes**power) for power in (1, 2))
        return marginals.sum(1)[:, None], *sums

    def m_step(self, statistics: Statistics) -> "Appearance":
        count, first, second = statistics.totals
        mean = first / (count + _PRIOR_POINTS)
        std = jnp.sqrt((second + _PRIOR_POINTS) / (count + _PRIOR_POINTS) - mean**2)
        return eqx.tree_at(lambda a: (a.part_mean, a.part_std), self, (mean, std))

    def log_prior(self, scale: Scale) -> Array:
        mean, std = self.part_mean, self.part_std
        return -_PRIOR_POINTS * (jnp.log(std) + (1 + mean**2) / (2 * std**2)).sum()


def _coefficients(mean: Array, std: Array) -> tuple[Array, Array, Array]:
    precision = std**-2
    constant = mean**2 * precision + jnp.log(2 * math.pi / precision)
    return -precision / 2, mean * precision, -constant.sum(1, keepdims=True) / 2
