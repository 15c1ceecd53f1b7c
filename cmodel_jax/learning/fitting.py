"""Fit a model to unlabelled scenes: EM from several starts."""

import math
import warnings
from functools import partial
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from cmodel_jax.errors import ConvergenceWarning
from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.learning import em
from cmodel_jax.learning.starts import Family, draw_shapes, spread
from cmodel_jax.model.component import as_floats, require
from cmodel_jax.model.constellation import Constellation, number_parts
from cmodel_jax.model.data import Data, lay_out, pack
from cmodel_jax.model.shape import GaussianShape, Invariance
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import bar
from cmodel_jax.scenes import Scenes

_GROUP = 2  # restarts under one vmap; groups run on threads
_FINALISTS = 6
_TRIAL_ITERATIONS = 24


class FitResult(NamedTuple):
    """`history` is the objective at each iteration: the log likelihood plus a weak log prior."""

    model: Constellation
    history: Float[np.ndarray, "iterations"]
    converged: bool


class _Runs(NamedTuple):
    """Runs of EM, stacked on the host."""

    states: em.State
    histories: list[list[float]]


def fit(
    scenes: Scenes,
    part_types: Any = None,
    *,
    key: PRNGKeyArray | None = None,
    invariance: Invariance = "translation",
    presence: Literal["independent", "joint"] = "independent",
    covariance: Literal["full", "diagonal"] = "full",
    init: Constellation | None = None,
    n_init: int = 32,
    max_iter: int = 1000,
    tol: float = 1e-4,
) -> FitResult:
    """Learn a model from scenes that each hold the object somewhere.

    Attributes of the points, if they have any, are modelled as Gaussian.

    Parameters
    ----------
    part_types : (F,) the type of each part, as numbers or names
    key : for drawing the starts; seed 0 if not given
    init : a model to start from instead, whose part types and components are kept
    n_init : the number of starts; after a short trial, the best six run until they converge
    max_iter : a `ConvergenceWarning` is raised if the best run has not converged by then
    tol : a run has converged when an iteration gains less than this per scene
    """
    require(n_init > 0 and max_iter > 0, "n_init and max_iter must be positive")
    if init is not None:
        require(len(scenes), "there are no scenes to fit")
        if part_types is not None:
            same = number_parts(part_types, init.type_names)[0] == init.part_types
            require(same, "part_types differ from those of init")
        return run_from(init, init.plan(scenes).data, max_iter, tol)

    require(part_types is not None, "give part_types, or a model as init")
    family = Family(*number_parts(part_types, scenes.type_names), invariance, presence, covariance)
    scaled = to_unit_spread(scenes, family)
    layout = lay_out([scaled], family.part_types, reuse=n_init * 100)
    data = jax.device_put(pack(scaled, family.part_types, scenes.n_types, layout))
    seed = np.asarray(jax.random.bits(jax.random.key(0) if key is None else key, (4,), "uint32"))
    count = _GROUP * math.ceil(n_init / _GROUP)
    shapes = draw_shapes(scaled, family, n_init, np.random.default_rng(seed))
    states = _start_all(family, *(np.resize(a, (count, *a.shape[1:])) for a in shapes), data)

    trial = min(_TRIAL_ITERATIONS, max_iter)
    with bar("EM", 2 * count) as advance:
        runs = _run(_Runs(jax.device_get(states), [[]] * count), data, trial, tol, advance)
        runs = _best(runs, min(_FINALISTS, count))
        share = count / len(runs.histories)
        runs = _run(runs, data, max_iter - trial, tol, lambda done: advance(done * share))
    return from_unit_spread(_result(runs), scenes)


def run_from(
    model: Constellation, data: Data, max_iter: int, tol: float, hypotheses: em.Hypotheses = None
) -> FitResult:
    """One run of EM."""
    model = jax.tree.map(lambda a: as_floats(a) if eqx.is_inexact_array(a) else a, model)
    states = jax.tree.map(lambda leaf: np.asarray(leaf)[None], em.start(model, data))
    with bar("EM", None) as advance:
        return _result(_run(_Runs(states, [[]]), data, max_iter, tol, advance, hypotheses))


def to_unit_spread(scenes: Scenes, family: Family) -> Scenes:
    """Centre and rescale the scenes, so that a fit does the same arithmetic in any unit."""
    require(len(scenes), "there are no scenes to fit")
    for t in family.part_types:
        name = family.type_names[t] if family.type_names else t
        require((scenes.types == t).any(), f"no scene has a point of type {name!r}")
    return scenes.measured_in(spread(scenes), scenes.points.mean(0))


def from_unit_spread(result: FitResult, scenes: Scenes) -> FitResult:
    """Express a fit to `to_unit_spread(scenes)` in the scenes' own coordinates."""
    fitted: Any = result.model
    unit, invariance = spread(scenes), fitted.shape.invariance
    mean, cov = (np.asarray(a, float) for a in (fitted.shape.mean, fitted.shape.cov))
    mean = mean * unit + (invariance == "none") * scenes.points.mean(0)
    shape = GaussianShape(
        mean, (np.diag(cov) if fitted.shape.diagonal else cov) * unit**2, invariance
    )
    log_area = fitted.clutter.log_area + scenes.dims * math.log(unit)
    return result._replace(
        model=eqx.tree_at(lambda m: (m.shape, m.clutter.log_area), fitted, (shape, log_area)),
        history=result.history - scenes.points.size * math.log(unit),
    )


@partial(jax.jit, static_argnums=0)
def _start_all(family: Family, means: Array, covs: Array, data: Data) -> em.State:
    return jax.vmap(lambda mean, cov: em.start(family.start(mean, cov, data), data))(means, covs)


_iterate_all = wide_jit(jax.vmap(em.iterate, in_axes=(0, None, None, None, None)))


def _run(
    runs: _Runs,
    data: Data,
    iterations: int,
    tol: float,
    advance: Any,
    hypotheses: em.Hypotheses = None,
) -> _Runs:
    def run_group(first: int) -> _Runs:
        states = jax.tree.map(lambda leaf: leaf[first : first + _GROUP], runs.states)
        histories = runs.histories[first : first + _GROUP]
        for done in range(0, iterations, em.CHUNK):
            if states.converged.all():
                break
            chunk = min(em.CHUNK, iterations - done)
            states, values = jax.device_get(_iterate_all(states, data, chunk, tol, hypotheses))
            histories = [[*h, *v[~np.isnan(v)]] for h, v in zip(histories, values, strict=True)]
        advance(len(histories))
        return _Runs(states, histories)

    groups = list(thread_map(run_group, range(0, len(runs.histories), _GROUP)))
    states = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(g.states for g in groups))
    return _Runs(states, [history for group in groups for history in group.histories])


def _best(runs: _Runs, count: int) -> _Runs:
    order = np.argsort([-history[-1] for history in runs.histories], kind="stable")[:count]
    states = jax.tree.map(lambda leaf: leaf[order], runs.states)
    return _Runs(states, [runs.histories[i] for i in order])


def _result(runs: _Runs) -> FitResult:
    states, (history,) = _best(runs, 1)
    require(np.isfinite(history[-1]), "the model gives these scenes no finite likelihood")
    if not states.converged[0]:
        message = f"EM had not converged after {len(history)} iterations: raise max_iter or tol"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    model = jax.device_put(jax.tree.map(lambda leaf: leaf[0], states.model))
    return FitResult(model, np.array(history, float), bool(states.converged[0]))
