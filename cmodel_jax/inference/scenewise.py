"""What the sums that take one scene at a time share: their input, and their derivative."""

import abc
import functools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cmodel_jax.errors import InputError
from cmodel_jax.inference.plan import round_up
from cmodel_jax.inference.potentials import (
    LOG_PADDING,
    Evidence,
    Gaussian,
    PosedGaussian,
    Potentials,
)
from cmodel_jax.ragged import ranks

MAX_PARTS = 64
MAX_CANDIDATES = 4000
WORD = 32  # choices are packed into words of at most this many bits


class Choices(eqx.Module):
    """The points that each part may take. Choice 0 is to be missing; it and padding are -1."""

    point: Int[Array, "I F C"]
    scenes: Int[Array, ""]  # the others are padding
    part_types: tuple[int, ...] = eqx.field(static=True)


def check_choices(counts: Int[np.ndarray, "I F"]) -> None:
    if (parts := counts.shape[1]) > MAX_PARTS:
        raise InputError(f"{parts} parts are more than the limit of {MAX_PARTS}")
    if (most := counts.max(initial=0)) > MAX_CANDIDATES:
        scene = counts.max(1).argmax()
        raise InputError(
            f"scene {scene} has {most:,} points of one type, over the limit of {MAX_CANDIDATES:,}"
        )


def choice_width(most: int) -> int:
    """Room for this many candidates and the missing choice, in words of equal size."""
    width = round_up(most + 1, 8)
    words = math.ceil(width / WORD)
    return words * math.ceil(width / words)


def list_choices(
    types: Int[np.ndarray, "N"],
    part_types: tuple[int, ...],
    counts: Int[np.ndarray, "I F"],
    scenes: int,
    width: int,
) -> Choices:
    """With room for `scenes` scenes. Points must be in order of scene."""
    point = np.full((scenes, len(part_types), width), -1, np.int32)
    for f, (t, count) in enumerate(zip(part_types, counts.T, strict=True)):
        scene = np.repeat(np.arange(len(count)), count)
        point[scene, f, 1 + ranks(count)] = np.flatnonzero(types == t)
    return Choices(point, np.array(len(counts), np.int32), part_types)  # type: ignore[arg-type]


class Weights(NamedTuple):
    """What a scene's sum is differentiable in."""

    terms: Float[Array, "F C"]  # of each choice
    patterns: Float[Array, "2**F"] | None
    mean: Float[Array, "F D"]
    cov: Float[Array, "F*D F*D"]


class Problem(eqx.Module):
    """One scene's sum over the hypotheses that have some part, without their placement."""

    weights: Weights
    x: Float[Array, "F D C"]
    point: Int[Array, "F C"]
    known: Float[Array, ""]  # the log weight of having no part, on the same footing
    part_types: tuple[int, ...] = eqx.field(static=True)
    relative: bool = eqx.field(static=True)
    posed: bool = eqx.field(static=True, default=False)  # whether the first point gives a `Frame`


class Answer(NamedTuple):
    """Logs of a `Problem`'s sum."""

    total: Float[Array, ""]
    lower: Float[Array, ""]
    upper: Float[Array, ""]
    certified: Bool[Array, ""]
    relative_error: Float[Array, ""]
    gradient: Weights | None = None
    best: Int[Array, "F"] | None = None  # choices


class SceneWise(eqx.Module):
    """A way to sum a Gaussian shape's hypotheses with no table of presence patterns."""

    @abc.abstractmethod
    def solve(self, problem: Problem, gradient: bool = False, best: bool = False) -> Answer: ...

    def evidence(self, potentials: Potentials, plan: Choices) -> Evidence:
        problems, empty = _problems(potentials, plan)
        total, (lower, upper, certified, error) = _totals(self, problems, plan.scenes)
        real = jnp.arange(len(empty)) < plan.scenes
        value, lower, upper = (
            jnp.where(real, jnp.logaddexp(empty, potentials.placement + log_sum), 0)
            for log_sum in (total, lower, upper)
        )
        error *= jnp.exp(jnp.minimum(potentials.placement + total - value, 0))
        return Evidence(value, *lax.stop_gradient((lower, upper, certified | ~real, error)))

    def best(self, potentials: Potentials, plan: Choices) -> Int[Array, "I F"]:
        return self.ratio_and_best(potentials, plan)[1]

    def ratio_and_best(
        self, potentials: Potentials, plan: Choices, handicap: float = 0.0
    ) -> tuple[Float[Array, "I"], Int[Array, "I F"]]:
        """Both from one sum. To be the best, the empty hypothesis must lead by `handicap`."""
        problems, empty = _problems(potentials, plan)
        found = _each(functools.partial(self.solve, best=True), problems, plan.scenes)
        best = jnp.take_along_axis(plan.point, found.best[..., None], 2)[..., 0]
        best = jnp.where((potentials.log_weight(best) > empty - handicap)[:, None], best, -1)
        return jnp.logaddexp(empty, potentials.placement + found.total), best


def _problems(potentials: Potentials, plan: Choices) -> tuple[Problem, Float[Array, "I"]]:
    """The scenes' problems, stacked, and the log weight of each one's empty hypothesis."""
    gaussian, (scenes, parts, _) = potentials.geometry, plan.point.shape
    assert isinstance(gaussian, Gaussian)
    missing, present = potentials.presence.T
    terms = potentials.unary[jnp.arange(parts)[:, None], plan.point] + present[:, None]
    terms = jnp.where(plan.point < 0, LOG_PADDING, terms).at[..., 0].set(missing)
    x, mean = potentials.points[plan.point].swapaxes(2, 3), gaussian.mean
    if isinstance(gaussian, PosedGaussian):
        x, mean = x - gaussian.offsets[..., None], mean - gaussian.offsets
    shift = lax.stop_gradient(mean.mean(0)) if gaussian.relative else potentials.centres
    mean = jnp.broadcast_to(mean - shift[..., None, :], (scenes, *mean.shape))
    cov = jnp.broadcast_to((gaussian.cov + gaussian.cov.T) / 2, (scenes, *gaussian.cov.shape))
    empty = jnp.full(scenes, missing.sum())
    if potentials.patterns is not None:
        empty += potentials.patterns[:, 0]
    problems = Problem(
        Weights(terms, potentials.patterns, mean, cov),
        x,
        plan.point,
        empty - potentials.placement,
        plan.part_types,
        gaussian.relative,
        isinstance(gaussian, PosedGaussian),
    )
    return problems, empty


def _each(solve: Any, problems: Problem, count: Array) -> Any:
    """Stack the answers to the first `count` problems. The others' are zeros."""
    solve = jax.jit(solve)  # traced once, for its shapes and for the loop

    def one(i: Any) -> Problem:
        return jax.tree.map(lambda leaf: leaf[i], problems)

    def store(i: Array, answers: Answer) -> Answer:
        return jax.tree.map(lambda stack, leaf: stack.at[i].set(leaf), answers, solve(one(i)))

    shapes = solve.eval_shape(one(0))
    zeros = jax.tree.map(lambda s: jnp.zeros((len(problems.x), *s.shape), s.dtype), shapes)
    return lax.fori_loop(0, count, store, zeros)


@jax.custom_jvp
def _totals(method: SceneWise, problems: Problem, count: Array) -> tuple[Array, tuple]:
    answers = _each(lambda problem: method.solve(problem), problems, count)
    return answers.total, tuple(answers[1:5])


@_totals.defjvp
def _totals_jvp(primals: tuple, tangents: tuple) -> tuple:
    method, problems, count = primals
    answers = _each(lambda problem: method.solve(problem, gradient=True), problems, count)
    products = jax.tree.map(
        lambda slope, change: (slope * change).reshape(len(slope), -1).sum(1),
        answers.gradient,
        tangents[1].weights,
    )
    rest = tuple(answers[1:5])
    zeros = tuple(
        np.zeros(a.shape, jax.dtypes.float0 if a.dtype == bool else a.dtype) for a in rest
    )
    return (answers.total, rest), (sum(jax.tree.leaves(products)), zeros)
