"""The sum for a star, whose leaves are independent given its landmark, in O(N^2 F).

Leaves of one type may take the same point here, so the sum is exact only if their types differ.
"""

import math
import string

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from cmodel_jax.errors import InputError
from cmodel_jax.inference.lookahead import over_pairs
from cmodel_jax.inference.plan import round_up
from cmodel_jax.inference.potentials import LOG_PADDING, LOG_ZERO, Gaussian
from cmodel_jax.inference.scenewise import Answer, Problem, SceneWise, Weights
from cmodel_jax.inference.xla import einsum, exp, log_sum_exp

MAX_CELLS = 2**22

_SPACING = 1.6  # of the grid, in standard deviations of the landmark given all the leaves
_MARGIN = 4.5  # around the points, in standard deviations of the broadest leaf
_TOLERANCE = 0.01
_LEAST_MISSING = -60.0  # the log odds of a leaf's being missing, against its best point's


def grid_cells(
    span: Float[np.ndarray, "D"], variance: Float[np.ndarray, "leaves D"]
) -> tuple[int, ...]:
    """The grid that is fine enough for places of the landmark that differ by up to `span`."""
    length = span + 2 * _MARGIN * np.sqrt(variance.max(0))
    cells = np.minimum(length * np.sqrt((1 / variance).sum(0)) / _SPACING, 2 * MAX_CELLS)
    return tuple(round_up(math.ceil(count), 16) for count in cells)


class StarSum(SceneWise):
    """A hidden landmark couples the leaves, and is summed over a grid of `cells` by axis.

    Among posed points it is never hidden: those hypotheses are left out.
    """

    landmark: int = eqx.field(static=True, default=0)
    cells: tuple[int, ...] = eqx.field(static=True, default=())

    def solve(self, problem: Problem, gradient: bool = False, best: bool = False) -> Answer:
        if problem.weights.patterns is not None:
            raise InputError("the star's sum needs independent presence and Poisson clutter")

        def total(weights: Weights) -> tuple[Array, tuple]:
            own = eqx.tree_at(lambda p: p.weights, problem, weights)
            seen = log_sum_exp(self._seen(own))
            if problem.posed:
                return seen, (seen, None, jnp.zeros_like(seen))
            hidden, place, error = self._hidden(own)
            return jnp.logaddexp(seen, hidden), (hidden, place, error)

        slopes = None
        if gradient:
            (value, rest), slopes = jax.value_and_grad(total, has_aux=True)(problem.weights)
        else:
            value, rest = total(problem.weights)
        hidden, place, error = rest
        error *= jnp.exp(hidden - value)
        lower = value + jnp.log1p(-jnp.minimum(error, 1 - 1e-6))
        leaf_types = np.delete(problem.part_types, self.landmark)
        if len(set(leaf_types)) < len(leaf_types) or leaf_types.tolist().count(
            problem.part_types[self.landmark]
        ):
            lower = jnp.full_like(lower, LOG_PADDING)
        upper = value + jnp.log1p(error)
        if problem.posed:
            may_hide = problem.weights.terms[self.landmark, 0] > LOG_ZERO / 2
            upper = jnp.where(may_hide, -LOG_PADDING, upper)
        width = jnp.logaddexp(problem.known, upper) - jnp.logaddexp(problem.known, lower)
        choices = self._best(problem, place) if best else None
        return Answer(
            value, lower, upper, width <= _TOLERANCE, jnp.zeros_like(value), slopes, choices
        )

    def _leaves(self, problem: Problem) -> Int[np.ndarray, "leaves"]:
        return np.delete(np.arange(len(problem.x)), self.landmark)

    def _seen(self, problem: Problem) -> Float[Array, "C"]:
        """The log sum with the landmark at each of its points."""
        leaves = self._leaves(problem)
        sums = over_pairs(log_sum_exp, problem, np.full_like(leaves, self.landmark), leaves).sum(0)  # type: ignore[arg-type]
        return (problem.weights.terms[self.landmark] + sums).at[0].set(LOG_PADDING)

    def _votes(self, problem: Problem) -> tuple[Array, Array, Array]:
        """Where the leaves' points put the landmark, their variances, and the points' peaks."""
        (terms, _, mean, cov), leaves = problem.weights, self._leaves(problem)
        votes = problem.x[leaves, :, 1:] - (mean[leaves] - mean[self.landmark])[..., None]
        variance = jnp.diag(cov).reshape(mean.shape)[leaves]
        return (
            votes,
            variance,
            terms[leaves, 1:] - jnp.log(2 * math.pi * variance).sum(1)[:, None] / 2,
        )

    def _hidden(self, problem: Problem) -> tuple[Array, Float[Array, "D"], Array]:
        """The log sum without the landmark, its likeliest place, and the grid's relative error."""
        terms, (votes, variance, peaks) = problem.weights.terms, self._votes(problem)
        real = (peaks > LOG_PADDING / 2)[:, None]
        axes, spacing = self._grid(lax.stop_gradient(votes), real, lax.stop_gradient(variance))
        top = lax.stop_gradient(peaks.max(1))
        missing = jnp.maximum(terms[self._leaves(problem), 0], top + _LEAST_MISSING)
        letters = string.ascii_uppercase[: len(axes)]
        product = ",".join(f"n{letter}" for letter in letters) + "->" + letters

        @jax.checkpoint
        def add_leaf(gain: Array, leaf: tuple) -> tuple[Array, None]:
            votes, variance, log_odds = leaf
            # A Gaussian factors over the axes, which makes the sum over points a matrix product.
            factors = [
                exp(-((vote[:, None] - axis) ** 2) / (2 * v))
                for vote, axis, v in zip(votes, axes, variance, strict=True)
            ]
            factors[0] *= jnp.exp(log_odds)[:, None]
            return gain + jnp.log(1 + einsum(product, *factors)), None

        zeros = jnp.zeros(self.cells, terms.dtype)
        gain, _ = lax.scan(add_leaf, zeros, (votes, variance, peaks - missing[:, None]))
        # The integrand is exp(gain) - 1, which leaves out the hypothesis that has no part.
        most = lax.stop_gradient(gain.max())
        integral = jnp.maximum((exp(gain - most) - exp(-most)).sum(), 1e-30)
        log_sum = jnp.log(integral) + most + jnp.log(spacing).sum() + missing.sum()
        cell = jnp.unravel_index(gain.argmax(), self.cells)
        # The trapezoid rule's error on the narrowest Gaussian that the leaves can make.
        ripple = jnp.exp(-2 * math.pi**2 / ((1 / variance).sum(0) * spacing**2))
        return (
            jnp.where(real.any(), log_sum + terms[self.landmark, 0], LOG_PADDING),
            jnp.stack([axis[i] for axis, i in zip(axes, cell, strict=True)]),
            (1 + 2 * ripple / jnp.maximum(1 - ripple, 1e-6)).prod() - 1 + 1e-4,
        )

    def _grid(self, votes: Array, real: Array, variance: Array) -> tuple[list[Array], Array]:
        margin = _MARGIN * jnp.sqrt(variance.max(0))
        low = jnp.where(real.any(), votes.min((0, 2), initial=jnp.inf, where=real), 0) - margin
        high = jnp.where(real.any(), votes.max((0, 2), initial=-jnp.inf, where=real), 0) + margin
        spacing = (high - low) / np.array(self.cells)
        return [
            low[d] + (jnp.arange(n) + 0.5) * spacing[d] for d, n in enumerate(self.cells)
        ], spacing

    def _best(self, problem: Problem, place: Array) -> Int[Array, "F"]:
        """The better of the best hypotheses with the landmark seen, and hidden at `place`."""
        (terms, _, mean, cov), leaves = problem.weights, self._leaves(problem)
        pairs = over_pairs(_best_rows, problem, np.full_like(leaves, self.landmark), leaves)
        anchor = (terms[self.landmark] + pairs[0].sum(0)).at[0].set(LOG_PADDING).argmax()
        seen = jnp.insert(pairs[1][:, anchor], self.landmark, anchor)
        if problem.posed:
            return seen
        votes, variance, peaks = self._votes(problem)
        weights = peaks - ((votes - place[:, None]) ** 2 / (2 * variance[..., None])).sum(1)
        hidden = jnp.insert(jnp.hstack([terms[leaves, :1], weights]).argmax(1), self.landmark, 0)

        def log_weight(choices: Array) -> Array:
            parts = jnp.arange(len(choices))
            density = Gaussian(mean, cov, True).log_density(
                problem.x[parts, :, choices], choices > 0
            )
            return jnp.where(choices.any(), density + terms[parts, choices].sum(), LOG_PADDING)

        both = jnp.stack([seen, hidden])
        return both[jax.vmap(log_weight)(both).argmax()]


def _best_rows(weights: Array) -> tuple[Array, Array]:
    return weights.max(0), weights.argmax(0)
