"""Try many starts briefly, and run the best to the end: for one constellation, or for several."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from cmodel_jax.learning.alignment import aligned_shapes
from cmodel_jax.learning.checkpoint import Checkpoint
from cmodel_jax.learning.mixture_priors import MixturePriors
from cmodel_jax.learning.runs import Run, Runner, is_exact
from cmodel_jax.learning.starts import Family, draw_shapes
from cmodel_jax.learning.units import in_own_units, to_unit_spread
from cmodel_jax.learning.weak_priors import WEAK_PRIORS, GivenPriors, WeakPriors
from cmodel_jax.model.choice import Method
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import data_without_plan
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.scenes import Scenes

TRIAL_ITERATIONS = 24

_FIRST_SHARE = 0.5
_FEWEST_SCENES = 10  # that starts are drawn from


class Schedule(NamedTuple):
    """After `trial` iterations of each start, the best `finalists` run until they converge."""

    starts: int
    trial: int
    finalists: int


_FEW_PARTS, _MANY_PARTS = Schedule(32, TRIAL_ITERATIONS, 6), Schedule(4, 6, 1)


def bind(priors: GivenPriors | None, model: Any, scenes: Scenes, learns_share: bool) -> WeakPriors:
    if isinstance(model, Mixture):
        return MixturePriors.of(model, scenes, priors, learns_share)
    return priors.for_em(model, scenes) if priors else WEAK_PRIORS


@dataclass(frozen=True)
class Restarts:
    """Runs are on `to_unit_spread(scenes)`, unless priors hold them to the scenes' units."""

    scenes: Scenes
    method: Method
    priors: GivenPriors | None
    n_init: int | None
    max_iter: int
    tol: float
    saved: Checkpoint
    rng: np.random.Generator

    def one(self, family: Family) -> Run:
        scenes, models, (starts, trial, finalists) = self._draw(family, None)
        runner, runs = self._begin(models, scenes, self.priors, False, 100 * starts)
        runs = runner.advance(runs, min(trial, self.max_iter), "trial")
        return runner.advance(runs[:finalists], self.max_iter, "final")[0]

    def mixture(self, families: Sequence[Family], share: float | None, may_stop: bool) -> Run:
        """With a component of each family or, if it `may_stop`, of as many as BIC favours.

        Each start is tried alone, with a share of its own. The next ones are drawn from the scenes
        that those chosen so far explain worst. A `share` of None is learned.
        """
        alone = self.priors and self.priors.replace(weights=None, share=None)
        pools: dict[Family, list[Run]] = {family: [] for family in families}
        chosen: list[Run] = []
        among, best, record = None, None, -np.inf
        for count, family in enumerate(families, 1):
            scenes, models, (starts, trial, _) = self._draw(family, among)
            mixtures = [Mixture([model], share=_FIRST_SHARE) for model in models]
            runner, runs = self._begin(mixtures, scenes, alone, True, 100 * starts)
            pools[family] += runner.advance(runs, min(trial, self.max_iter), f"trial {count}")
            chosen = _cover([pools[each] for each in families[:count]], chosen)
            clutter = models[0].clutter_log_prob(data_without_plan(scenes, family.part_types))
            gains = np.max([run.state.log_prob for run in chosen], 0)[: len(scenes)] - clutter
            among = np.argsort(gains)[: max(len(scenes) // 2, _FEWEST_SCENES)]
            if not may_stop and count < len(families):
                continue
            start = _joined([run.state.model for run in chosen], share)
            runner, runs = self._begin([start], scenes, self.priors, share is None, self.max_iter)
            (run,) = runner.advance(runs, self.max_iter, f"final {count}")
            numbers = sum(each.parameter_count(scenes) + 1 for each in families[:count])
            merit = float(run.state.log_prob.sum()) - numbers * math.log(len(scenes)) / 2
            if best and merit <= record:
                break
            best, record = run, merit
        assert best is not None
        return best

    def _draw(
        self, family: Family, among: np.ndarray | None
    ) -> tuple[Scenes, list[Constellation], Schedule]:
        """The scenes to fit, and starts from those `among` them, or all."""
        scaled = to_unit_spread(self.scenes, family)
        data = data_without_plan(scaled, family.part_types)
        size = len(family.part_types) * scaled.dims
        plain = family.start(np.zeros(size).reshape(-1, scaled.dims), np.eye(size), data)  # type: ignore[arg-type]
        few = is_exact(plain, scaled, self.method, 100 * _FEW_PARTS.starts)
        schedule, source = _FEW_PARTS if few else _MANY_PARTS, scaled
        if among is not None and np.isin(family.part_types, scaled[among].types).all():
            source = scaled[among]
        draw = draw_shapes if few else aligned_shapes
        models = [
            eqx.tree_at(lambda m: m.shape, plain, family.shape(*pair))
            for pair in zip(
                *draw(source, family, self.n_init or schedule.starts, self.rng), strict=True
            )
        ]
        if self.priors:
            return self.scenes, in_own_units(models, self.scenes, family), schedule
        return scaled, models, schedule

    def _begin(
        self,
        models: list,
        scenes: Scenes,
        priors: GivenPriors | None,
        learns_share: bool,
        reuse: int,
    ) -> tuple[Runner, list[Run]]:
        bound = bind(priors, models[0], scenes, learns_share)
        models = bound.starts(models)
        runner = Runner.of(models[0], scenes, self.method, self.tol, reuse, self.saved, bound)
        return runner, runner.begin(models)


def _cover(pools: list[list[Run]], earlier: list[Run]) -> list[Run]:
    """One run from each pool, so that each scene's best fit is good. The last pool is new."""

    def best_beside(others: list[Run], pool: list[Run]) -> Run:
        def total(run: Run) -> float:
            fits = np.max([each.state.log_prob for each in (run, *others)], 0)
            return np.nan_to_num(fits.sum(dtype=float), nan=-np.inf)

        return max(pool, key=total)

    chosen = [*earlier, best_beside(earlier, pools[-1])]
    for k, pool in enumerate(pools):
        chosen[k] = best_beside(chosen[:k] + chosen[k + 1 :], pool)
    return chosen


def _joined(alone: list[Any], share: float | None) -> Mixture:
    shares = np.array([each.share for each in alone], float)
    merged = Mixture.merge([each.components[0] for each in alone], shares / shares.sum())
    return Mixture(merged.components, merged.weights, share or min(shares.sum(), 0.9))
