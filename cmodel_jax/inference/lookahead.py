"""What the parts that a search has not reached can still add: a bound, and a guess."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from cmodel_jax.inference.frames import Frame
from cmodel_jax.inference.potentials import LOG_PADDING, Gaussian
from cmodel_jax.inference.scenewise import Problem
from cmodel_jax.inference.xla import exp, fold, log_sum_exp, stage

_LARGEST_LOG_SCALE = 40.0
_STEP_PAIRS = 2**17  # of points at a time
# Edges of the rings around a candidate, in standard deviations.
_RINGS = (0.0, 0.3, 0.7, 1.2, 2.0, math.inf)


class Normal(NamedTuple):
    """A zero-mean Gaussian in each lane, by its Cholesky factor. Loops over D are unrolled."""

    below: list[list[Array]]  # the factor's rows, left of the diagonal
    inverse: list[Array]  # of the diagonal
    log_scale: Array

    @classmethod
    def of(cls, cov: Float[Array, "D D *lanes"]) -> "Normal":
        below: list[list[Array]] = []
        inverse: list[Array] = []
        for i in range(len(cov)):
            below.append(cls(below, inverse, cov).whiten(cov[i, :i]))
            pivot = cov[i, i] - sum(a * a for a in below[i])
            inverse.append(lax.rsqrt(jnp.maximum(pivot, jnp.finfo(cov.dtype).eps * cov[i, i])))
        return cls(below, inverse, sum(jnp.log(a / math.sqrt(2 * math.pi)) for a in inverse))  # type: ignore[arg-type]

    def whiten(self, x: Iterable[Array]) -> list[Array]:
        z: list[Array] = []
        for row, inverse, value in zip(self.below, self.inverse, x, strict=True):
            z.append((value - sum(a * b for a, b in zip(row, z, strict=True))) * inverse)
        return z

    def log_density(self, x: Iterable[Array]) -> Array:
        return self.log_scale - sum(z * z for z in self.whiten(x)) / 2

    def within(self, frame: Frame | None) -> "Normal":
        """With the Jacobian of the frame's view, if there is one."""
        return self._replace(log_scale=self.log_scale + frame.log_jacobian) if frame else self


@jax.jit
@stage
def weigh(
    normal: Normal,
    x: Float[Array, "D C *pairs"],
    mean: Float[Array, "M *pairs lanes"],
    terms: Float[Array, "C *pairs"],
    log_weight: Float[Array, "*pairs lanes"],
    point: Int[Array, "C *pairs"],
    taken: Int[Array, "k *pairs lanes"] | None,
    frame: Frame | None,
) -> Float[Array, "C *pairs lanes"]:
    """Each lane's log weight with each choice, which may not be a point that it has `taken`.

    Masks are multiplied in, because XLA makes a choice between two values into a branch.
    """
    present = (point >= 0).astype(terms.dtype)[..., None]
    seen = frame.view(x[..., None]) if frame else x[..., None]
    density = normal.log_density([a - mean[d] for d, a in enumerate(seen)])
    if taken is not None:
        density += (
            functools.reduce(jnp.logical_or, [point[..., None] == t for t in taken]) * LOG_PADDING
        )
    return jnp.maximum(log_weight + terms[..., None] + present * density, LOG_PADDING)


def pair_weights(problem: Problem, anchors: Array, parts: Array) -> Float[Array, "C P C"]:
    """For pairs of parts, the log weight of each choice of one given each point of its anchor."""
    terms, _, mean, _ = problem.weights
    covs = jax.vmap(functools.partial(_difference_cov, problem), out_axes=2)(anchors, parts)
    x, offset = problem.x[parts], (mean[parts] - mean[anchors])[..., None]
    origin = problem.x[anchors].swapaxes(0, 1)
    frame = Frame.of(origin) if problem.posed else None
    x, expected = (x, offset.swapaxes(0, 1)) if frame else (x - offset, origin)
    shared = len(set(problem.part_types)) < len(problem.part_types)
    return weigh(
        Normal.of(covs[..., None]).within(frame),
        x.transpose(1, 2, 0),
        expected,
        terms[parts].T,
        jnp.zeros(()),
        problem.point[parts].T,
        problem.point[anchors][None] if shared else None,
        frame,
    )


def over_pairs(reduce: Callable[[Array], Any], problem: Problem, anchors: Any, parts: Any) -> Any:
    """Reduce the first axis of `pair_weights`, a few pairs at a time."""

    def some(anchors: Array, parts: Array) -> Any:
        return reduce(pair_weights(problem, anchors, parts))

    return _in_steps(some, problem.x.shape[2] ** 2, anchors, parts)


def guesses(problem: Problem) -> Float[Array, "F F*C"]:
    """After each part, roughly the log weight of the later ones, given the first present point.

    They are taken to be independent given that point, as in a star.
    """
    parts, _, width = problem.x.shape
    table = jnp.zeros((parts, parts, width), problem.x.dtype)
    if problem.relative and parts > 1:
        anchors, later = np.triu_indices(parts, 1)
        table = table.at[later, anchors].set(over_pairs(log_sum_exp, problem, anchors, later))
    return _after_each(table.reshape(parts, -1))


def bounds(problem: Problem) -> Float[Array, "F"]:
    """After each part, the most that the later ones can add to a prefix that has some part.

    A part's conditional covariance is smallest when all earlier parts are present, which bounds
    the density's peak, and largest when only one is, which bounds its reach.
    """
    (parts, dims, width), (terms, _, mean, cov) = problem.x.shape, problem.weights
    whitening, _ = Gaussian(mean, cov, problem.relative).whitening(jnp.ones(parts, bool))
    diagonal = jnp.diag(whitening).at[:dims].set(1).reshape(parts, dims)  # part 0 is never later
    peak = jnp.log(diagonal / math.sqrt(2 * math.pi)).sum(1)
    if problem.posed:  # a large frame brings all points together, and a small one raises the peak
        smallest = problem.x[:, 2].min(initial=_LARGEST_LOG_SCALE, where=problem.point >= 0)
        crowding = log_sum_exp(terms.T.at[0].set(LOG_PADDING))
        return _after_each(jnp.logaddexp(terms[:, 0], peak - 2 * smallest + crowding))

    def reach(part: Array) -> Array:
        if problem.relative:
            covs = jax.vmap(functools.partial(_difference_cov, problem, part))(jnp.arange(parts))
        else:
            covs = cov.reshape(parts, dims, parts, dims)[part, :, part][None]
        return jnp.abs(covs).sum(2).max()  # Gershgorin's bound on the largest variance

    variance = jax.vmap(reach)(jnp.arange(parts)) + jnp.finfo(cov.dtype).tiny
    x = problem.x * lax.rsqrt(variance)[:, None, None]
    crowding = _in_steps(_crowding, len(_RINGS) * width**2, x, terms.at[:, 0].set(LOG_PADDING))
    return _after_each(jnp.logaddexp(terms[:, 0], peak + crowding))


def _crowding(x: Float[Array, "P D C"], terms: Float[Array, "P C"]) -> Float[Array, "P"]:
    """At least the log of the sum over j of exp(terms[j] - |x[j] - y|^2 / 2), whatever y is.

    If y is in a ring around its nearest point, every point is at least the inner radius from it,
    and at least that point's distance from the nearest one less the outer radius.
    """
    distance = stage(lambda x, y: jnp.sqrt(sum((y[..., None] - x[:, None]) ** 2)))(
        x.swapaxes(0, 1), x.transpose(1, 2, 0)
    )
    inner, outer = (jnp.array(e, x.dtype)[:, None, None] for e in (_RINGS[:-1], _RINGS[1:]))
    peak = terms.max(1)

    @stage
    def reached(distance: Array, terms: Array) -> Array:
        return exp(terms[:, None, :, None] - jnp.maximum(inner, distance[:, None] - outer) ** 2 / 2)

    sums = fold(jnp.add, reached(distance, terms.T - peak))
    return jnp.log(jnp.where(terms > LOG_PADDING / 2, sums, 1).max((0, 2))) + peak


def _difference_cov(problem: Problem, a: Array | int, b: Array) -> Float[Array, "D D"]:
    blocks = problem.weights.cov.reshape(2 * problem.weights.mean.shape)
    return blocks[a, :, a] + blocks[b, :, b] - blocks[a, :, b] - blocks[b, :, a]


def _after_each(terms: Array) -> Array:
    """Sums of the later rows."""
    return lax.cumsum(jnp.concatenate([terms[1:], jnp.zeros_like(terms[:1])]), reverse=True)


def _in_steps(function: Callable[..., Any], size: int, *items: Any) -> Any:
    """Apply `function` to equal slices that stay in the cache, if one item makes `size` values."""
    count = len(items[0])
    steps = math.ceil(count / max(_STEP_PAIRS // size, 1))
    grid = np.resize(np.arange(count), (steps, math.ceil(count / steps)))
    results = lax.map(lambda step: function(*step), [jnp.asarray(a)[grid] for a in items])
    return jax.tree.map(lambda a: a.reshape(grid.size, *a.shape[2:])[:count], results)
