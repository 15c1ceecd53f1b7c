"""Fit a model to unlabelled scenes: EM from several starts."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from cmodel_jax.errors import ConvergenceWarning
from cmodel_jax.learning.alignment import aligned_shapes
from cmodel_jax.learning.checkpoint import Checkpoint
from cmodel_jax.learning.runs import Run, Runner, is_exact
from cmodel_jax.learning.starts import Covariance, Family, draw_shapes, spread
from cmodel_jax.learning.weak_priors import WEAK_PRIORS, WeakPriors
from cmodel_jax.model.choice import Method
from cmodel_jax.model.component import require
from cmodel_jax.model.constellation import Constellation, number_parts
from cmodel_jax.model.data import data_without_plan
from cmodel_jax.model.planning import each_batch
from cmodel_jax.model.shape import Invariance
from cmodel_jax.scenes import Scenes

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

# Restarts see no more of the data than this.
_SAMPLE_SCENES, _SAMPLE_POINTS = 2000, 1_000_000
_FAR_SPREADS = 1000


class Schedule(NamedTuple):
    """After `trial` iterations of each start, the best `finalists` run until they converge."""

    starts: int
    trial: int
    finalists: int


_FEW_PARTS, _MANY_PARTS = Schedule(32, 24, 6), Schedule(4, 6, 1)


class FitResult(NamedTuple):
    """`history` is the objective at each iteration: the log likelihood plus the log prior."""

    model: Constellation
    history: Float[np.ndarray, "iterations"]
    converged: bool
    estimated: bool  # whether the E-steps, and so `history`, were not certified to 0.01 a scene


def fit(
    scenes: Scenes | Iterable[Scenes],
    part_types: Any = None,
    *,
    key: PRNGKeyArray | None = None,
    invariance: Invariance = "translation",
    presence: Literal["independent", "joint"] = "independent",
    covariance: Covariance = "full",
    method: Method = "auto",
    priors: "Priors | None" = None,
    init: Constellation | None = None,
    n_init: int | None = None,
    max_iter: int = 1000,
    tol: float = 1e-4,
    checkpoint: str | os.PathLike | None = None,
) -> FitResult:
    """Learn a model from scenes that each hold the object somewhere.

    Attributes of the points, if they have any, are modelled as Gaussian.

    Parameters
    ----------
    scenes : `Scenes`, or batches of them that can be iterated over again and again
    part_types : (F,) the type of each part, as numbers or names
    key : for drawing the starts; seed 0 if not given
    covariance : "full", "diagonal", or "star" with part 0 as the landmark
    method : as in `log_ratio`, but where "auto" would search, each E-step takes one small sample
    priors : `cm.bayes.Priors`, which make the result the posterior's mode
    init : a model to start from instead, whose part types and components are kept
    n_init : the number of starts: by default 32 if the sum is exact, and otherwise 4
    max_iter : a `ConvergenceWarning` is raised if the best run has not converged by then
    tol : a run has converged when an iteration gains less than this per scene
    checkpoint : a file that keeps the progress; the same call resumes from it
    """
    require((n_init is None or n_init > 0) and max_iter > 0, "n_init and max_iter must be positive")
    require(
        not isinstance(scenes, Iterator),
        "an iterator can be read only once, and EM reads its batches at every step: pass a"
        " sequence, or an object with __iter__",
    )
    seed = np.asarray(jax.random.bits(jax.random.key(0) if key is None else key, (4,), "uint32"))
    rng = np.random.default_rng(seed)
    sample, is_whole = _sample(scenes, rng)
    require(len(sample), "there are no scenes to fit")
    settings = (
        invariance,
        presence,
        covariance,
        method,
        n_init,
        tol,
        min(max_iter, _FEW_PARTS.trial),
        priors and priors.fingerprint(),
    )
    if init is None:
        require(part_types is not None, "give part_types, or a model as init")
        presence = "joint" if priors and priors.need_a_table else presence
        family = Family(
            *number_parts(part_types, sample.type_names), invariance, presence, covariance
        )
        saved = Checkpoint(checkpoint, sample, (family, seed, settings))
        own = to_unit_spread(sample, family)
        models, (starts, trial, finalists) = _starts(own, family, method, n_init, rng)
        if priors:  # they are in the scenes' own units
            own, models = sample, _in_own_units(models, sample, family)
        bound = _bind(priors, models[0], sample)
        models = bound.starts(models)
        runner = Runner.of(models[0], own, method, tol, 100 * starts, saved, bound)
        runs = runner.advance(runner.begin(models), min(trial, max_iter), "trial")
        result = result_of(runner.advance(runs[:finalists], max_iter, "final")[0], warn=is_whole)
        result = result if priors else from_unit_spread(result, sample, family)
        if is_whole:
            return result
        init = result.model
    else:
        same = part_types is None or number_parts(part_types, init.type_names)[0] == init.part_types
        require(same, "part_types differ from those of init")
        saved = Checkpoint(checkpoint, sample, (init.part_types, jax.tree.leaves(init), settings))
    bound = _bind(priors, init, sample)
    runner = Runner.of(init, scenes, method, tol, max_iter, saved, bound)
    return result_of(runner.finish(bound.starts([init]), max_iter))


def result_of(run: Run, warn: bool = True) -> FitResult:
    state, history = run
    require(np.isfinite(history[-1]), "the model gives these scenes no finite likelihood")
    if warn and not state.converged:
        message = f"EM had not converged after {len(history)} iterations: raise max_iter or tol"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return FitResult(
        jax.device_put(state.model), history, bool(state.converged), bool(state.estimated)
    )


def _sample(scenes: Scenes | Iterable[Scenes], rng: np.random.Generator) -> tuple[Scenes, bool]:
    """The scenes for restarts, and whether they are all there is. A stream gives its first."""
    is_whole = True
    if not isinstance(scenes, Scenes):
        held: list[Any] = []
        for batch in each_batch(scenes):
            require(isinstance(batch, Scenes), "fit takes Scenes, not a plan")
            count, points = sum(map(len, held)), sum(len(each.points) for each in held)
            if not (is_whole := count < _SAMPLE_SCENES and points < _SAMPLE_POINTS):
                break
            held.append(batch)
        scenes = Scenes.concatenate(held)
    size = min(_SAMPLE_SCENES, math.ceil(len(scenes) * _SAMPLE_POINTS / max(len(scenes.points), 1)))
    if len(scenes) <= size:
        return scenes, is_whole
    return scenes[np.sort(rng.choice(len(scenes), size, replace=False))], False


def _bind(priors: "Priors | None", model: Constellation, scenes: Scenes) -> WeakPriors:
    return priors.for_em(model, scenes) if priors else WEAK_PRIORS


def _starts(
    scenes: Scenes, family: Family, method: Method, n_init: int | None, rng: np.random.Generator
) -> tuple[list[Constellation], Schedule]:
    data = data_without_plan(scenes, family.part_types)
    size = len(family.part_types) * scenes.dims
    plain = family.start(np.zeros(size).reshape(-1, scenes.dims), np.eye(size), data)  # type: ignore[arg-type]
    few = is_exact(plain, scenes, method, 100 * _FEW_PARTS.starts)
    schedule = _FEW_PARTS if few else _MANY_PARTS
    shapes = (draw_shapes if few else aligned_shapes)(
        scenes, family, n_init or schedule.starts, rng
    )
    models = [
        eqx.tree_at(lambda m: m.shape, plain, family.shape(*pair))
        for pair in zip(*shapes, strict=True)
    ]
    return models, schedule


def _in_own_units(
    models: list[Constellation], scenes: Scenes, family: Family
) -> list[Constellation]:
    """Starts for `to_unit_spread(scenes)`, moved to the scenes' own coordinates."""
    unit, zero = spread(scenes), (family.invariance == "none") * scenes.points.mean(0)
    require(
        np.abs(zero).max() < _FAR_SPREADS * unit,
        "priors are in float32, which blurs absolute positions this far from zero: subtract an"
        " origin from the points",
    )

    def moved(model: Any) -> Constellation:
        mean, second = map(np.asarray, jax.tree.leaves(model.shape))
        leaves = (mean * unit + zero).astype(mean.dtype), second * unit**2
        shape = jax.tree.unflatten(jax.tree.structure(model.shape), leaves)
        return _with_shape(model, shape, scenes.dims * math.log(unit))

    return list(map(moved, models))


def to_unit_spread(scenes: Scenes, family: Family) -> Scenes:
    """Centre and rescale the scenes, so that a fit does the same arithmetic in any unit."""
    require(len(scenes), "there are no scenes to fit")
    for t in family.part_types:
        name = family.type_names[t] if family.type_names else t
        require((scenes.types == t).any(), f"no scene has a point of type {name!r}")
    return scenes.measured_in(spread(scenes), scenes.points.mean(0))


def from_unit_spread(result: FitResult, scenes: Scenes, family: Family) -> FitResult:
    """Express a fit to `to_unit_spread(scenes)` in the scenes' own coordinates."""
    fitted: Any = result.model
    unit = spread(scenes)
    mean, cov = (np.asarray(a, float) for a in (fitted.shape.mean, fitted.shape.cov))
    shape = family.shape(
        mean * unit + (family.invariance == "none") * scenes.points.mean(0), cov * unit**2
    )
    return result._replace(
        model=_with_shape(fitted, shape, scenes.dims * math.log(unit)),
        history=result.history - scenes.points.size * math.log(unit),
    )


def _with_shape(model: Any, shape: Any, log_unit_area: float) -> Constellation:
    log_area = model.clutter.log_area + log_unit_area
    return eqx.tree_at(lambda m: (m.shape, m.clutter.log_area), model, (shape, log_area))
