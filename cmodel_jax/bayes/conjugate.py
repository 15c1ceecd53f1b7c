"""What the E-step's statistics give in closed form: conjugate updates, and their objective."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from cmodel_jax.bayes.covariance import (
    RoundDistribution,
    observed_basis,
    project,
    trace_and_log_det,
)
from cmodel_jax.bayes.named import (
    is_built_in,
)
from cmodel_jax.bayes.parameterisation import (
    Parameterisation,
    base_of,
)
from cmodel_jax.inference.potentials import safe_log
from cmodel_jax.inference.xla import einsum, whiten
from cmodel_jax.model.clutter import unclaimed
from cmodel_jax.model.component import Statistics

_EDGE = 1e-5  # a mode on the boundary is kept this far inside


def covariance_step(
    sites: Parameterisation,
    model: Any,
    name: str,
    scatter: Array,
    mean: Array,
    statistics: Statistics,
) -> Array:
    prior, scenes, basis = (
        sites.priors[name],
        statistics.scenes,
        observed_basis(model.shape),
    )
    if name == "cov":
        variances = jnp.diag(scatter).reshape(model.shape.mean.shape)
        total, unit = (
            variances[getattr(model.shape, "leaves", slice(None))].ravel(),
            jnp.ones(()),
        )
    else:
        total, unit = project(basis, scatter), jnp.eye(len(basis))
    if isinstance(prior, RoundDistribution):
        scale = prior.expected_scale(sites.values(model)[name])
        total += unit * (scale + statistics.scale.least_variance)
        return total / (scenes + prior.dof - 1)
    total, weight = total + prior.scale_matrix, scenes + prior.concentration + len(basis) + 1
    if (tied := sites.priors.get("offsets")) is not None:
        away = einsum("pa,a->p", basis, mean) - tied.mean
        total, weight = total + tied.weight * jnp.outer(away, away), weight + 1
    return total / weight


def normal_moments(prior: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    prior = base_of(prior)
    if isinstance(prior, dist.MultivariateNormal):
        return prior.loc.ravel(), prior.covariance_matrix.reshape(prior.event_shape * 2)
    centre, std = (jnp.broadcast_to(a, shape).ravel() for a in (prior.loc, prior.scale))
    return centre, jnp.diag(std**2)


def regress(cross: Array, cov: Array, basis: np.ndarray, seen: Array) -> Array:
    """The mean of a Gaussian, given the projection of another with which it has `cross`."""
    whitening, _ = whiten(project(basis, cov), jnp.asarray(basis))
    return einsum("ab,pb,pc,c->a", cross, whitening, whitening, seen)


def presence_step(prior: Any, statistics: Statistics) -> Array:
    if isinstance(prior, dist.Dirichlet):
        assert statistics.patterns is not None
        counts = jnp.maximum(statistics.patterns + jnp.asarray(prior.concentration) - 1, _EDGE)
        return counts / counts.sum()
    seen = jnp.maximum(statistics.seen + prior.concentration1 - 1, 0)
    missed = jnp.maximum(statistics.scenes - statistics.seen + prior.concentration0 - 1, 0)
    return ((seen + _EDGE**2) / (seen + missed + 2 * _EDGE**2)).clip(_EDGE, 1 - _EDGE)


def clutter_step(prior: Any, statistics: Statistics) -> Array:
    left, exposure = unclaimed(statistics, statistics.totals[2])
    return jnp.maximum(left + prior.concentration - 1, _EDGE) / (exposure + prior.rate)


def expected_log_likelihood(model: Any, old: Any, statistics: Statistics) -> Array:
    """Of the built-in components, up to a constant. The statistics are those of `old`."""
    scenes, total = statistics.scenes, jnp.zeros(())
    if is_built_in(model.shape) and len(basis := observed_basis(model.shape)):
        assert statistics.residual is not None and statistics.scatter is not None
        move = (model.shape.mean - old.shape.mean).ravel()
        cross = jnp.outer(move, 2 * statistics.residual.ravel() - scenes * move)
        scatter = project(basis, statistics.scatter - cross)
        trace, log_det = trace_and_log_det(project(basis, model.shape.cov), scatter)
        _, old_log_det = trace_and_log_det(project(basis, old.shape.cov))
        total -= (trace - scenes * len(basis) + scenes * (log_det - old_log_det)) / 2
    if is_built_in(model.presence):
        terms, table = model.presence.log_terms(len(model.part_types))
        total += (terms * jnp.stack([scenes - statistics.seen, statistics.seen], 1)).sum()
        total += 0 if table is None else (table * statistics.patterns).sum()
    if is_built_in(model.clutter):
        (left, exposure), counts = unclaimed(statistics, statistics.totals[2]), model.clutter.counts
        gains = left * safe_log(counts / old.clutter.counts)
        total += (gains - exposure * (counts - old.clutter.counts)).sum()
    if model.attributes is not None and is_built_in(model.attributes):
        (mean, std), (old_mean, old_std) = model.attributes.rows(), old.attributes.rows()
        (count, first, second), centre = statistics.totals[3], (mean - old_mean) / old_std
        square, ratio = second - 2 * centre * first + count * centre**2, std / old_std
        total -= (count * jnp.log(ratio) + (square / ratio**2 - count) / 2).sum()
    return total
