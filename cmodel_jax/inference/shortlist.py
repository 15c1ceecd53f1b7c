"""A named approximation: each part considers only the points that look most like it."""

from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from cmodel_jax.errors import InputError
from cmodel_jax.inference.potentials import LOG_PADDING, Evidence, Potentials
from cmodel_jax.inference.scenewise import Choices, SceneWise, choice_width


class Shortlist(eqx.Module):
    """A `method` that sums, by `inner`, over about `count` points for each part.

    They are those with the highest ratio of attributes to clutter. The rest of R is left out.
    """

    inner: SceneWise
    count: int = eqx.field(static=True)

    def __check_init__(self) -> None:
        if self.count < 1:
            raise InputError("a shortlist's count must be positive")

    def evidence(self, potentials: Potentials, plan: Choices) -> Evidence:
        short = self.shorten(potentials, plan)
        found = self.inner.evidence(potentials, short)
        whole = (short.point >= 0).sum((1, 2)) == (plan.point >= 0).sum((1, 2))
        upper = jnp.where(whole, found.upper, jnp.inf)
        return found._replace(upper=upper, certified=found.certified & whole)

    def best(self, potentials: Potentials, plan: Choices) -> Int[Array, "I F"]:
        return self.inner.best(potentials, self.shorten(potentials, plan))

    def shorten(self, potentials: Potentials, plan: Choices) -> Choices:
        if (width := choice_width(self.count)) >= plan.point.shape[2]:
            return plan
        parts = jnp.arange(len(potentials.unary))[:, None]
        terms = lax.stop_gradient(potentials.unary)[parts, plan.point]
        terms = jnp.where(plan.point < 0, LOG_PADDING, terms).at[..., 0].set(-LOG_PADDING)
        return replace(plan, point=jnp.take_along_axis(plan.point, lax.top_k(terms, width)[1], 2))
