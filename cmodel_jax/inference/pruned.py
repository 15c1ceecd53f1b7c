"""Pruned search (sections 4.4 and 4.5 of the thesis), with a bound on what it leaves out."""

import math
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cmodel_jax.errors import InputError
from cmodel_jax.inference.beam import OVERFLOW, Found, Policy, Walk, choose, merge
from cmodel_jax.inference.lookahead import bounds, guesses
from cmodel_jax.inference.potentials import LOG_PADDING
from cmodel_jax.inference.scenewise import Answer, Problem, SceneWise

_MAX_WALKS = 6  # that try to certify


class _Progress(NamedTuple):
    walks: Int[Array, ""]
    sampling: Bool[Array, ""]  # whether the next walk is a sample
    floor: Float[Array, ""]
    found: Found  # by the certified walk, or by the samples together
    samples: Int[Array, ""]
    squares: Float[Array, ""]  # the log sum of the samples' squared totals
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    certified: Bool[Array, ""]


class Search(SceneWise):
    """Pruned search. Pass one as `method` to change what `"pruned"` does.

    One sample of the hypotheses gives the size of a scene's sum. Walks then drop only the prefixes
    whose bound is far below that, and widen until all they drop is within the tolerance. If that
    takes more than `budget`, the answer is the mean of `samples` unbiased estimates.

    Parameters
    ----------
    tolerance : on the difference between the bounds on log R
    budget : the most prefixes in one walk over one scene; 0 goes straight to sampling
    samples : the standard error comes from their spread, and is NaN if there is only one
    lanes : the prefixes in one vector, and at each depth of one sample
    seed : of the samples
    """

    tolerance: float = eqx.field(static=True, default=0.01)
    budget: int = eqx.field(static=True, default=2**21)
    samples: int = eqx.field(static=True, default=32)
    lanes: int = eqx.field(static=True, default=256)
    seed: int = eqx.field(static=True, default=0)

    def __check_init__(self) -> None:
        if not (self.tolerance > 0 and self.budget >= 0 and self.samples > 0):
            raise InputError("tolerance and samples must be positive, and budget not negative")
        if not 8 <= self.lanes <= 4096:
            raise InputError(f"lanes must be from 8 to 4096, not {self.lanes}")

    def solve(self, problem: Problem, gradient: bool = False, best: bool = False) -> Answer:
        walk, zero = Walk(problem, self.lanes, gradient, best), jnp.zeros((), problem.x.dtype)
        shape = (1 + _MAX_WALKS + self.samples, len(problem.x))
        uniforms = jnp.asarray(np.random.default_rng(self.seed).random(shape, np.float32))
        ahead = bounds(problem), guesses(problem)

        def advance(now: _Progress) -> _Progress:
            policy = Policy(
                now.sampling if self.budget else None,
                now.floor,
                zero + self.budget / self.lanes,
                uniforms[now.walks],
                *ahead,
            )
            return self._advance(now, walk(policy), problem.known, len(problem.x))

        low, count = zero + LOG_PADDING, jnp.int32(0)
        start = _Progress(count, count == 0, low, walk.nothing(), count, low, low, -low, count > 0)
        end = lax.while_loop(
            lambda now: ~now.certified & (~now.sampling | (now.samples < self.samples)),
            advance,
            start,
        )
        found, samples = end.found, jnp.maximum(end.samples, 1).astype(zero.dtype)
        variance = (samples * jnp.exp(end.squares - 2 * found.total) - 1) / (samples - 1)
        error = jnp.where(self.samples > 1, jnp.sqrt(jnp.maximum(variance, 0)), jnp.nan)
        return Answer(
            jnp.where(end.certified, found.total, found.total - jnp.log(samples)),
            end.lower,
            end.upper,
            end.certified,
            jnp.where(end.certified, 0, error),
            found.gradient,
            found.best and found.best.choices,
        )

    def _advance(self, now: _Progress, found: Found, known: Array, parts: int) -> _Progress:
        upper = jnp.logaddexp(found.lower, found.dropped)
        share = math.log(math.expm1(self.tolerance))
        excess = found.dropped - jnp.logaddexp(known, found.lower) - share
        certified = (excess <= 0) & (found.total <= upper + self.tolerance / 100)
        first = now.walks == 0
        widen = ~now.sampling & (found.dropped < OVERFLOW) & (now.walks < _MAX_WALKS)
        # The first sample sets the floor, so an estimate that used it too would not be unbiased.
        counts = now.sampling & ~(first & (self.budget > 0))
        together = choose(
            counts, merge(now.found, found), now.found._replace(best=merge(now.found, found).best)
        )
        return _Progress(
            walks=now.walks + 1,
            sampling=counts | ~(first | widen),
            floor=jnp.where(
                first,
                jnp.logaddexp(known, found.total) + share - _margin(parts),
                now.floor - 1.3 * excess - 0.7,
            ),
            found=choose(certified, found._replace(best=together.best), together),
            samples=now.samples + counts,
            squares=jnp.where(counts, jnp.logaddexp(now.squares, 2 * found.total), now.squares),
            lower=jnp.maximum(now.lower, found.lower),
            upper=jnp.minimum(now.upper, upper),
            certified=certified,
        )


def _margin(parts: int) -> float:
    """The log of how many prefixes a walk usually drops just under its floor."""
    return 2.5 + 0.55 * parts


# For sums over many scenes, in which the errors of one unbiased sample each average out.
ONE_SAMPLE = Search(budget=0, samples=1, lanes=64)
