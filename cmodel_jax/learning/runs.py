"""Drive runs of EM: several in one compiled loop, or one at a time over batches and devices."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from cmodel_jax.errors import ConvergenceWarning, require
from cmodel_jax.inference.exact import Exact
from cmodel_jax.inference.pruned import ONE_SAMPLE
from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.learning import em
from cmodel_jax.learning.checkpoint import UNSAVED, Checkpoint
from cmodel_jax.learning.expectation import MixtureData, log_likelihood
from cmodel_jax.learning.gradient import ascend_on_host
from cmodel_jax.learning.weak_priors import WEAK_PRIORS, WeakPriors
from cmodel_jax.model.choice import Method, choose_method, exact_work
from cmodel_jax.model.component import as_floats
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.model.planning import PlannedScenes, each_batch, layout_for_reuse, plan, plan_each
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import bar
from cmodel_jax.scenes import Scenes

_GROUP = 2  # runs under one vmap; groups run on threads
_LOOP_WORK = 1e9  # hypotheses: beyond this, a step is long enough to be driven from the host

_iterate_all = wide_jit(jax.vmap(em.iterate, in_axes=(0, None, None, None, None, None)))
_value_and_grad = wide_jit(jax.value_and_grad(log_likelihood, allow_int=True))
_prior_and_grad = jax.jit(
    jax.value_and_grad(lambda model, priors, scale: priors.log_prior(model, scale), allow_int=True)
)


class Run(NamedTuple):
    state: em.State  # of NumPy arrays
    history: Float[np.ndarray, "iterations"]


class FitResult(NamedTuple):
    """`history` is the objective at each iteration: the log likelihood plus the log prior."""

    model: Any  # a Constellation, a Mixture or Motifs
    history: Float[np.ndarray, "iterations"]
    converged: bool
    estimated: bool  # whether the E-steps, and so `history`, were not certified to 0.01 a scene


def result_of(run: Run, warn: bool = True) -> FitResult:
    state, history = run
    require(np.isfinite(history[-1]), "the model gives these scenes no finite likelihood")
    if warn and not state.converged:
        message = f"EM had not converged after {len(history)} iterations: raise max_iter or tol"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return FitResult(
        jax.device_put(state.model), history, bool(state.converged), bool(state.estimated)
    )


def is_exact(model: Constellation, scenes: Scenes, method: Method, reuse: int) -> bool:
    return isinstance(choose_method(model, scenes, method, None, reuse), Exact)


def plans_for_learning(
    model: Constellation, scenes: Any, method: Method, reuse: int
) -> Iterator[PlannedScenes]:
    return (planned for _, planned in plan_each(model, scenes, method, ONE_SAMPLE, reuse))


def _plans(model: Any, scenes: Any, method: Method, reuse: int) -> Iterator[PlannedScenes]:
    """A mixture's components are planned apart, and cut into the same shares."""
    if not isinstance(model, Mixture):
        yield from plans_for_learning(model, scenes, method, reuse)
        return
    layouts: list[Any] = [None] * len(model.components)
    for batch in each_batch(scenes):
        require(isinstance(batch, Scenes), "fit takes Scenes, not a plan")
        jobs: list[Any] = [
            (own, batch, choose_method(own, batch, method, ONE_SAMPLE, reuse), None, previous)  # type: ignore[arg-type]
            for own, previous in zip(model.components, layouts, strict=True)
        ]
        each = [plan(*job) for job in jobs]
        while len(counts := {len(planned.sizes) for planned in each}) > 1:
            each = [plan(*job, least=max(counts)) for job in jobs]  # type: ignore[misc]
        layouts = [planned.layout for planned in each]
        batches = tuple(map(MixtureData, zip(*(planned.batches for planned in each), strict=True)))
        yield replace(each[0], method=tuple(planned.method for planned in each), batches=batches)  # type: ignore[arg-type]


def _in_one_batch(model: Constellation, scenes: Any, method: Method, reuse: int) -> Data | None:
    """If the sum is exact, and short enough for a compiled loop."""
    if not isinstance(scenes, Scenes) or scenes.mesh is not None:
        return None
    if exact_work(model, scenes).sum() >= _LOOP_WORK:
        return None
    chosen = choose_method(model, scenes, method, None, reuse)
    layout = layout_for_reuse(model, [scenes], chosen, reuse)
    return layout and model.plan(scenes, layout=layout).batches[0]


@dataclass(frozen=True)
class Runner:
    """`iterate` takes a group of runs some iterations further, but no more than it is told."""

    iterate: Callable[[list[Run], int], list[Run]]
    scenes: int
    is_compiled_loop: bool
    saved: Checkpoint

    @classmethod
    def of(
        cls,
        model: Constellation | Mixture,
        scenes: Scenes | Iterable[Scenes],
        method: Method,
        tol: float,
        reuse: int,
        saved: Checkpoint,
        priors: WeakPriors,
    ) -> "Runner":
        """For models like this one, and about `reuse` steps in all."""
        if isinstance(model, Mixture):
            each: Any = tuple(_in_one_batch(c, scenes, method, reuse) for c in model.components)
            if all(data is not None for data in each):
                sums = (Exact(),) * len(each)
                return cls.in_one_program(MixtureData(each), tol, sums, saved, priors)
        elif (data := _in_one_batch(model, scenes, method, reuse)) is not None:
            return cls.in_one_program(data, tol, Exact(), saved, priors)

        plans = functools.partial(_plans, scenes=scenes, method=method, reuse=reuse)

        def iterate(runs: list[Run], _: int) -> list[Run]:
            return [_step_on_host(run, plans, tol, priors) for run in runs]

        return cls(iterate, 1, False, saved)

    @classmethod
    def in_one_program(
        cls,
        data: Data | MixtureData,
        tol: float,
        method: Exact | em.Known | tuple[Exact, ...],
        saved: Checkpoint = UNSAVED,
        priors: WeakPriors = WEAK_PRIORS,
    ) -> "Runner":
        def iterate(runs: list[Run], most: int) -> list[Run]:
            states = jax.tree.map(lambda *leaves: np.stack(leaves), *(run.state for run in runs))
            states, values = jax.device_get(
                _iterate_all(states, data, min(most, em.CHUNK), tol, method, priors)
            )
            return [
                Run(
                    jax.tree.map(lambda leaf, i=i: leaf[i], states),
                    np.append(run.history, row[~np.isnan(row)]),
                )
                for i, (run, row) in enumerate(zip(runs, values, strict=True))
            ]

        return cls(iterate, len(data.counts), True, saved)

    def begin(self, models: Sequence[Any]) -> list[Run]:
        models = jax.tree.map(lambda a: as_floats(a) if eqx.is_inexact_array(a) else a, models)
        return [Run(jax.device_get(em.start(model, self.scenes)), np.zeros(0)) for model in models]

    def finish(self, models: Sequence[Any], max_iter: int) -> Run:
        return self.advance(self.begin(models), max_iter, "all")[0]

    def advance(self, runs: list[Run], length: int, name: str) -> list[Run]:
        """Continue each run until it converges or has this many iterations. The best is first."""
        size = _GROUP if self.is_compiled_loop else 1

        def advance_group(first: int) -> list[Run]:
            group, label = runs[first : first + size], f"{name} {first}"
            group = self.saved.get(label, group)
            while active := [
                len(r.history) for r in group if not r.state.converged and len(r.history) < length
            ]:
                before = sum(len(run.history) for run in group)
                group = self.iterate(group, length - max(active))
                tick(sum(len(run.history) for run in group) - before)
                self.saved.put(label, group)
            return group

        with bar(f"EM from {len(runs)} starts" if len(runs) > 1 else "EM", None) as tick:
            # Steps over batches use the threads themselves, and devices must meet in one order.
            each = thread_map if self.is_compiled_loop else map
            runs = [
                run for group in each(advance_group, range(0, len(runs), size)) for run in group
            ]
        self.saved.write()
        return sorted(runs, key=lambda run: -run.history[-1])


def _step_on_host(
    run: Run,
    plans: Callable[[Constellation], Iterator[PlannedScenes]],
    tol: float,
    priors: WeakPriors,
) -> Run:
    state, model = run.state, run.state.proposal
    statistics, _ = em.sum_statistics(model, plans(model))
    if not len(run.history):
        state = state._replace(log_prob=jnp.zeros_like(statistics.log_prob))
    require(
        state.log_prob.shape == statistics.log_prob.shape,
        f"the batches held {len(state.log_prob)} scenes before, and {len(statistics.log_prob)} now",
    )
    state = jax.device_get(em.step(state, statistics, tol, priors))

    def value_and_grad(candidate: Constellation) -> tuple[Any, Constellation]:
        total = _prior_and_grad(candidate, priors, statistics.scale)
        for planned in plans(candidate):
            total = jax.tree.map(_add, total, *planned.map(_value_and_grad, candidate))
        return total

    proposal = ascend_on_host(value_and_grad, priors.loose(state.proposal))
    state = state._replace(proposal=jax.device_get(proposal))
    return Run(state, np.append(run.history, state.log_prob.sum(dtype=float) + state.log_prior))


def _add(*gradients: Any) -> Any:
    """A component's integer arrays have gradients that cannot be added."""
    return gradients[0] if gradients[0].dtype == jax.dtypes.float0 else sum(gradients)
