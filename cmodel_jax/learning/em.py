"""Expectation maximisation (sections 7.4 and 7.5 of the thesis), as pure steps."""

import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from cmodel_jax.inference.exact import Exact
from cmodel_jax.inference.potentials import Evidence, Potentials
from cmodel_jax.inference.xla import is_traced
from cmodel_jax.learning.expectation import batch_statistics, log_likelihood
from cmodel_jax.learning.gradient import ascend
from cmodel_jax.learning.weak_priors import WEAK_PRIORS, WeakPriors
from cmodel_jax.model.choice import Method
from cmodel_jax.model.component import Statistics
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data
from cmodel_jax.model.planning import AnyScenes, PlannedScenes, plan_each
from cmodel_jax.model.queries import may_estimate, warn_of_estimates

CHUNK = 32  # the most iterations in one call of `iterate`

_PATIENCE = 3  # an estimated objective is noisy, so it must stall this many times in a row


class Known(eqx.Module):
    """Stands in for a sum over hypotheses, where the true ones are known."""

    hypotheses: Int[Array, "I F"]

    def evidence(self, potentials: Potentials, plan: Any) -> Evidence:
        return Evidence.exactly(potentials.log_weight(self.hypotheses))


def e_step(model: Constellation, scenes: AnyScenes, method: Method = "auto") -> Statistics:
    """The expected sufficient statistics of the scenes, each of which holds the object."""
    total, doubtful = sum_statistics(model, (pair[1] for pair in plan_each(model, scenes, method)))
    if doubtful:
        warn_of_estimates(total.estimated)
    return total


@jax.jit
def m_step(model: Constellation, statistics: Statistics) -> Constellation:
    """Update every component that has an M-step. The objective does not fall."""
    return WEAK_PRIORS.m_step(model, statistics)


def sum_statistics(model: Constellation, plans: Iterable[PlannedScenes]) -> tuple[Statistics, bool]:
    """Over all batches and devices, with the first's scale, and whether it may be an estimate."""
    sums: Any = None
    log_probs, scales, doubtful = [], [], False
    for planned in plans:
        shares = planned.map(batch_statistics, model)
        log_probs.append(planned.join([share.log_prob for share in shares]))
        scales.append(shares[0].scale)
        doubtful |= may_estimate(planned)
        for share in shares:
            own = jax.tree.map(_widen, replace(share, log_prob=None, scale=None))
            sums = own if sums is None else jax.tree.map(operator.add, sums, own)
    xp: Any = jnp if is_traced(log_probs[0]) else np
    sums = jax.tree.map(lambda leaf: xp.asarray(leaf, log_probs[0].dtype), sums)
    return replace(sums, log_prob=xp.concatenate(log_probs), scale=scales[0]), doubtful


def _widen(leaf: Any) -> Any:
    """Sums over many batches are kept in float64."""
    return leaf if is_traced(leaf) else np.asarray(leaf, float)


class State(NamedTuple):
    """One run of EM."""

    model: Constellation  # the best so far
    proposal: Constellation
    log_prob: Float[Array, "I"]
    log_prior: Float[Array, ""]
    stalls: Int[Array, ""]  # steps in a row that gained too little
    estimated: Bool[Array, ""]
    converged: Bool[Array, ""]


def start(model: Constellation, scenes: int) -> State:
    zero, no = jnp.zeros((), float), jnp.zeros((), bool)
    return State(model, model, jnp.zeros(scenes), zero - jnp.inf, jnp.int32(0), no, no)


@jax.jit
def step(state: State, statistics: Statistics, tol: ArrayLike, priors: WeakPriors) -> State:
    """Score the proposal by its statistics, and make the next by the M-steps.

    Converged means a gain under `tol` per scene.
    """
    model, estimated = state.proposal, statistics.estimated > 0
    prior = priors.log_prior(model, statistics.scale)
    gain = (statistics.log_prob - state.log_prob).sum() + (prior - state.log_prior)
    stalls = jnp.where(gain >= tol * statistics.scenes, 0, state.stalls + 1)
    # At the optimum, rounding can make a step slightly worse. It is not taken.
    best, log_prob, prior = jax.tree.map(
        lambda new, old: jnp.where(gain > 0, new, old),
        (model, statistics.log_prob, prior),
        (state.model, state.log_prob, state.log_prior),
    )
    converged = stalls >= jnp.where(estimated, _PATIENCE, 1)
    proposal = priors.m_step(model, statistics)
    return State(best, proposal, log_prob, prior, stalls, estimated, converged)


def iterate(
    state: State,
    data: Data,
    iterations: ArrayLike,
    tol: ArrayLike,
    method: Exact | Known,
    priors: WeakPriors,
) -> tuple[State, Float[Array, "CHUNK"]]:
    """Step until converged, `iterations` times at most. The objectives end in NaN padding."""

    def objective(model: Constellation) -> Array:
        return log_likelihood(model, method, data) + priors.log_prior(model, data.scale)

    def body(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, history, i = carry
        state = step(state, batch_statistics(state.proposal, method, data), tol, priors)
        state = state._replace(proposal=ascend(objective, priors.loose(state.proposal)))
        return state, history.at[i].set(state.log_prob.sum() + state.log_prior), i + 1

    history = jnp.full(CHUNK, jnp.nan, state.log_prior.dtype)
    state, history, _ = lax.while_loop(
        lambda carry: (carry[2] < iterations) & ~carry[0].converged,
        body,
        (state, history, jnp.zeros((), int)),
    )
    return state, history
