"""The posterior as a Gaussian in unconstrained coordinates, by stochastic variational inference."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from cmodel_jax.bayes.draws import PosteriorDraws, draws_at
from cmodel_jax.bayes.laplace import Gaussian, laplace, potential_of
from cmodel_jax.bayes.priors import Priors
from cmodel_jax.bayes.target import prepare
from cmodel_jax.errors import require
from cmodel_jax.learning.starts import seed_of
from cmodel_jax.progress import track
from cmodel_jax.scenes import Scenes

_RATE = 0.03  # in deviations of the Laplace approximation, which is the start


def svi(
    scenes: Scenes,
    part_types: Any = None,
    *,
    priors: Priors | None = None,
    key: PRNGKeyArray | None = None,
    steps: int = 1000,
    batch_size: int = 256,
    draws: int = 1000,
    **options: Any,
) -> PosteriorDraws:
    """Fit a Gaussian with a full covariance to the posterior around EM's mode, and draw from it.

    Parameters
    ----------
    batch_size : the most scenes that one step sees
    options : those of `cm.fit`; `init` is how components of your own come in
    """
    require(min(steps, batch_size, draws) > 0, "steps, batch_size and draws must be positive")
    fit_key, own_key = jax.random.split(jax.random.key(0) if key is None else key)
    rng = np.random.default_rng(seed_of(own_key))
    target, batches = prepare(scenes, part_types, priors, fit_key, batch_size, options)
    size = target.size

    # Tilting each batch to the mean gradient at the start removes most of the subsampling's noise.
    gradients = np.array([potential_of(target, batch)(np.zeros(size))[1] for batch in batches])
    tilts = gradients.mean(0) - gradients
    potentials = [potential_of(target, *pair) for pair in zip(batches, tilts, strict=True)]
    frame = laplace(potentials[0], size)

    guide = (jnp.zeros(size), jnp.zeros((size, size)))
    state, taken = _optimiser(steps).init(guide), 0
    for _ in track(range(steps), "SVI", steps):
        noise, found = rng.normal(size=size), _gaussian(guide)
        which = rng.integers(len(batches))
        # Opposite draws cancel each other's noise in the centre's gradient.
        values, both = zip(
            *(potentials[which](frame.at(found.at(sign * noise))) for sign in (1, -1)), strict=True
        )
        if np.isfinite(values).all():
            guide, state = _update(guide, state, noise, np.array(both) @ frame.axes, steps)
            taken += 1
    require(taken > steps / 2, "SVI met a density that is not finite: use NUTS")
    z = frame.at(_gaussian(guide).at(rng.normal(size=(1, draws, size))))
    return draws_at(target, z, scenes, np.zeros((1, draws), bool))


def _optimiser(steps: Any) -> optax.GradientTransformation:
    def rate(step: Any) -> Array:
        return _RATE * (1 + jnp.cos(jnp.pi * step / steps)) / 2

    return optax.chain(optax.clip(10.0), optax.adam(rate, eps=0.1))


def _factor(free: Any) -> Array:
    """Entries off the diagonal are many, so each takes smaller steps."""
    return jnp.tril(free, -1) / len(free) ** 0.5 + jnp.diag(jnp.exp(jnp.diag(free)))


def _gaussian(guide: tuple[Array, Array]) -> Gaussian:
    return Gaussian(np.asarray(guide[0], float), np.asarray(jax.jit(_factor)(guide[1]), float))


@jax.jit
def _update(guide: Any, state: Any, noise: Array, gradients: Array, steps: Array) -> tuple:
    """The path derivative alone, which has no noise where the posterior is Gaussian."""
    factor, pull_back = jax.vjp(_factor, guide[1])
    score = jax.scipy.linalg.solve_triangular(factor.T, noise, lower=False)
    (spread,) = pull_back(jnp.outer((gradients[0] - gradients[1]) / 2 - score, noise))
    change, state = _optimiser(steps).update((gradients.mean(0), spread), state)
    return optax.apply_updates(guide, change), state
