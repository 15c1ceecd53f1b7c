"""The user's priors, as they apply to a dense view."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from cmodel_jax.errors import require
from cmodel_jax.model.dense import DenseConstellation

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors


class PartPriors(eqx.Module):
    """A distribution or a fixed value for each of `presence`, `std` and `cov` that is named."""

    named: dict[str, Any]
    pitch: Array  # pixels a cell, for an object of the usual size

    @staticmethod
    def check(priors: "Priors | None") -> None:
        if not priors:
            return
        others = priors.named.keys() - {"presence", "std", "cov"}
        others |= priors.named.keys() - priors.for_any_size().named.keys()
        require(
            not others,
            "the method dense takes one prior for all parts on each of presence, std and cov:"
            f" for this prior on {', '.join(sorted(others))}, use the method weber",
        )
        presence = priors.named.get("presence")
        require(not eqx.is_array(presence) or 0 < presence < 1, "presence must lie inside (0, 1)")  # type: ignore[operator]

    def held(self, variance: Array, presence: Array) -> tuple[Array, Array]:
        """With the fixed values put in."""
        fixed = {name: value for name, value in self.named.items() if eqx.is_array(value)}
        if "std" in fixed or "cov" in fixed:
            squared = fixed["std"] ** 2 if "std" in fixed else fixed["cov"]
            variance = jnp.full_like(variance, squared / self.pitch**2)
        return variance, jnp.broadcast_to(fixed.get("presence", presence), presence.shape)

    def log_prob(self, view: DenseConstellation) -> Array | float:
        variance = view.shape.variance[1:].ravel() * self.pitch**2
        values = {"presence": view.presence.probs, "cov": variance, "std": jnp.sqrt(variance)}
        total = 0.0
        for name, prior in self.named.items():
            if eqx.is_array(prior):
                continue
            if not hasattr(prior, "log_prob"):
                from cmodel_jax.bayes.covariance import RoundDistribution  # loads NumPyro

                prior = RoundDistribution(prior, variance.shape)
            total += prior.log_prob(values[name]).sum()
        return total
