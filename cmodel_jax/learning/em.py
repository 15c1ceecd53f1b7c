"""Expectation maximisation (sections 7.4 and 7.5 of the thesis), as pure steps."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from cmodel_jax.inference.exact import log_evidence, log_weight
from cmodel_jax.inference.potentials import Gaussian, Potentials
from cmodel_jax.inference.xla import einsum, wide_jit
from cmodel_jax.learning.gradient import ascend
from cmodel_jax.model.component import Statistics
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data, PlannedScenes
from cmodel_jax.scenes import Scenes

CHUNK = 32  # the most iterations in one call of `iterate`

Hypotheses = Int[Array, "I F"] | None  # the true ones, where they are known


def e_step(model: Constellation, scenes: Scenes | PlannedScenes) -> Statistics:
    """The expected sufficient statistics of the scenes, each of which holds the object."""
    data = model.plan(scenes).data
    return replace(_statistics(model, data, None), data=data)


@jax.jit
def m_step(model: Constellation, statistics: Statistics) -> Constellation:
    """Update every component that has an M-step. The objective does not fall."""
    updated = tuple(c.m_step(statistics) if c.has_m_step else c for c in model.components)
    return eqx.tree_at(lambda m: m.components, model, updated)


class State(NamedTuple):
    """One run of EM."""

    model: Constellation  # the best so far
    proposal: Constellation
    log_prob: Float[Array, "I"]
    log_prior: Float[Array, ""]
    converged: Bool[Array, ""]


def start(model: Constellation, data: Data) -> State:
    zero = jnp.zeros((), data.log_area.dtype)
    return State(model, model, jnp.zeros_like(data.log_area), zero - jnp.inf, jnp.zeros((), bool))


def step(state: State, data: Data, tol: ArrayLike, hypotheses: Hypotheses = None) -> State:
    """Score the proposal and make the next. Converged means a gain under `tol` per scene."""
    model = state.proposal
    statistics = replace(_statistics(model, data, hypotheses), data=data)
    log_prior = _log_prior(model, data)
    gain = (statistics.log_prob - state.log_prob).sum() + (log_prior - state.log_prior)

    def objective(candidate: Constellation) -> Array:
        log_ratio = _log_ratio(candidate.potentials(data), data, hypotheses)
        log_prob = (log_ratio + candidate.clutter_log_prob(data)) * data.scene_weight
        return log_prob.sum() + _log_prior(candidate, data)

    proposal = ascend(objective, m_step(model, statistics))
    converged = ~(gain >= tol * data.scene_weight.sum())
    new = State(model, proposal, statistics.log_prob, log_prior, converged)
    # At the optimum, rounding can make a step slightly worse. It is not taken.
    return jax.tree.map(
        lambda a, b: jnp.where(gain > 0, a, b), new, state._replace(converged=converged)
    )


def iterate(
    state: State, data: Data, iterations: ArrayLike, tol: ArrayLike, hypotheses: Hypotheses = None
) -> tuple[State, Float[Array, "CHUNK"]]:
    """Step until converged, `iterations` times at most. The objectives end in NaN padding."""

    def body(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, history, i = carry
        state = step(state, data, tol, hypotheses)
        return state, history.at[i].set(state.log_prob.sum() + state.log_prior), i + 1

    history = jnp.full(CHUNK, jnp.nan, state.log_prior.dtype)
    state, history, _ = lax.while_loop(
        lambda carry: (carry[2] < iterations) & ~carry[0].converged,
        body,
        (state, history, jnp.zeros((), int)),
    )
    return state, history


def _log_prior(model: Constellation, data: Data) -> Array:
    return jnp.asarray(sum(c.log_prior(data) for c in model.components), data.log_area.dtype)


def _log_ratio(potentials: Potentials, data: Data, hypotheses: Hypotheses) -> Array:
    if hypotheses is None:
        return log_evidence(potentials, data.plan)
    return log_weight(potentials, hypotheses)


@wide_jit
def _statistics(model: Constellation, data: Data, hypotheses: Hypotheses) -> Statistics:
    """The statistics, less their `data`, read off the gradient of log R."""
    potentials = model.potentials(data)
    log_ratio, pull_back = jax.vjp(lambda p: _log_ratio(p, data, hypotheses), potentials)
    (gradient,) = pull_back(data.scene_weight)
    residual = scatter = None
    if isinstance(potentials.geometry, Gaussian):
        # Fisher's identity, solved for the moments. It accounts for missing parts and translation.
        mean, cov = potentials.geometry.mean, potentials.geometry.cov
        residual = einsum("ab,b->a", cov, gradient.geometry.mean.ravel()).reshape(mean.shape)
        excess = einsum("ab,bc,cd->ad", cov, gradient.geometry.cov, cov)
        scatter = data.scene_weight.sum() * cov + excess + excess.T
    return Statistics(
        log_prob=(log_ratio + model.clutter_log_prob(data)) * data.scene_weight,
        patterns=gradient.patterns.sum(0),
        marginals=gradient.unary if any(c.needs_marginals for c in model.components) else None,
        residual=residual,
        scatter=scatter,
        data=None,  # type: ignore[arg-type]  # returning it would copy it
        part_types=model.part_types,
    )
