"""Fit and score many choices of parts together, with one compiled program."""

import copy
import itertools
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.spatial.distance import pdist
from scipy.special import expit

from cmodel_jax.errors import require
from cmodel_jax.inference.exact import Exact, log_evidence
from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.learning import em
from cmodel_jax.learning.criteria import draw_both_classes, error_from_samples
from cmodel_jax.learning.starts import Family, likely_offset, spread
from cmodel_jax.learning.weak_priors import WEAK_PRIORS, GivenPriors, WeakPriors
from cmodel_jax.model.attributes import Attributes, GaussianAttributes
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data, Layout, data_without_plan, lay_out, pack
from cmodel_jax.parallel import thread_map
from cmodel_jax.scenes import Scenes

Criterion = Literal["auc", "e_opt"]

_BATCH = 4  # choices under one vmap; batches run on threads
_ITERATIONS = 10
_SAMPLES = 1000  # for E_opt
_AUC_WIDTH = 3.0  # in log ratio
_AUC_SIDE = 500  # more scores than this are stood in for by their quantiles


class Trial(NamedTuple):
    """A choice of types, with a model whose part f has type f and stands for `types[f]`."""

    types: tuple[int, ...]
    model: Any  # a Constellation of NumPy arrays
    score: float
    history: Float[np.ndarray, "iterations"]
    positive: Float[np.ndarray, "I"]  # log ratios of the validation scenes
    negative: Float[np.ndarray, "J"]  # and of the background


class Trials:
    """Evaluates choices of up to `parts` types.

    A smaller choice is filled up with parts that have no points, so all share one program.
    """

    def __init__(
        self,
        train: Scenes,
        validation: Scenes,
        background: Scenes,
        parts: int,
        criterion: Criterion,
        min_distance: float,
        key: PRNGKeyArray,
        priors: GivenPriors | None = None,
    ) -> None:
        require(parts > 0, "a model needs at least one part")
        require(criterion in ("auc", "e_opt"), f"criterion is {criterion!r}, not 'auc' or 'e_opt'")
        self.train, self.n_positive = train, len(validation)
        self.test = Scenes.concatenate([validation, background])
        self.family, self.width = Family(tuple(range(parts))), spread(train)
        self.criterion, self.min_distance, self.key = criterion, min_distance, key
        self.priors: WeakPriors = WEAK_PRIORS
        if priors:
            self.priors = bind_to_parts(priors, parts, train)
        self.layouts: dict[str, Layout] = {}
        self.lock = threading.Lock()
        for role, scenes in (("train", self.train), ("test", self.test)):
            ceiling = [_most_crowded(scenes, parts)]
            self.layouts[role] = lay_out(ceiling, self.family.part_types, reuse=5000)

    def __call__(
        self,
        choices: Sequence[tuple[int, ...]],
        parent: Trial | None = None,
        iterations: int = _ITERATIONS,
    ) -> list[Trial]:
        """Fit each choice, starting the parts that it shares with `parent` where they were."""
        batches = itertools.batched(choices, _BATCH, strict=False)

        def evaluate(batch: Sequence[tuple[int, ...]]) -> list[Trial]:
            return self._evaluate(batch, parent, iterations)

        return [trial for batch in thread_map(evaluate, batches) for trial in batch]

    def among(self, train: np.ndarray, validation: np.ndarray) -> "Trials":
        """On these of the scenes with the object, and with the same compiled code."""
        some = copy.copy(self)
        some.train, some.n_positive = self.train[train], len(validation)
        some.test = self.test[np.append(validation, np.arange(self.n_positive, len(self.test)))]
        return some

    def _evaluate(
        self, choices: Sequence[tuple[int, ...]], parent: Trial | None, iterations: int
    ) -> list[Trial]:
        scenes = [self.train.of_types(choice) for choice in choices]
        means, covs = _stacked(
            [self._start(*pair, parent) for pair in zip(choices, scenes, strict=True)]
        )
        train = self._stack("train", scenes)
        test = self._stack("test", [self.test.of_types(choice) for choice in choices])
        models, histories, log_ratios = jax.device_get(
            _fit_and_test(
                self.family, self.priors, means, covs, train, test, self.n_positive, iterations
            )
        )
        each = [jax.tree.map(lambda leaf, i=i: leaf[i], models) for i in range(len(choices))]
        positive, negative = np.split(log_ratios[:, : len(self.test)], [self.n_positive], 1)
        if self.criterion == "auc":
            scores = list(map(smooth_auc, positive, negative, strict=True))
        else:
            extent = np.median(self.train.extent, 0)
            drawn = [draw_both_classes(model, self.key, extent, _SAMPLES) for model in each]
            sampled = np.asarray(_log_ratios(models, self._stack("sampled", drawn)))
            scores = [1 - error_from_samples(row[:_SAMPLES]) for row in sampled]
        trials = []
        for i, (choice, model) in enumerate(zip(choices, each, strict=True)):
            # Detectors that fire on one spot are not independent, which the model assumes.
            overlap = (pdist(model.shape.mean[: len(choice)]) < self.min_distance).any()
            score, history = float(scores[i] - overlap), histories[i][~np.isnan(histories[i])]
            trials.append(Trial(choice, model, score, history, positive[i], negative[i]))
        return trials

    def _start(
        self, choice: tuple[int, ...], scenes: Scenes, parent: Trial | None
    ) -> tuple[np.ndarray, np.ndarray]:
        parts, dims = len(self.family.part_types), scenes.dims
        mean, cov = np.zeros((parts, dims)), np.eye(parts * dims) * (self.width / 4) ** 2
        kept = [f for f, t in enumerate(choice) if parent and t in parent.types]
        anchor = 0
        if parent and kept:
            old = [parent.types.index(choice[f]) for f in kept]
            new_axes, old_axes = (
                np.arange(mean.size).reshape(mean.shape)[i].ravel() for i in (kept, old)
            )
            shape, presence = jax.device_get((parent.model.shape, parent.model.presence))
            mean[kept] = shape.mean[old]
            cov[np.ix_(new_axes, new_axes)] = shape.cov[np.ix_(old_axes, old_axes)]
            anchor = kept[presence.probs[old].argmax()]
        for f in set(range(len(choice))) - {anchor, *kept}:
            offset, radius = likely_offset(scenes, anchor, f)
            mean[f] = mean[anchor] + offset
            axes = np.arange(f * dims, (f + 1) * dims)
            cov[axes, axes] = np.clip(radius, self.width / 1000, self.width) ** 2
        return mean, cov

    def _stack(self, role: str, sets: list[Scenes]) -> Data:
        """Pack the sets alike. The layout changes, and code is compiled, only if one is too big."""
        types = self.family.part_types
        with self.lock:
            layout = self.layouts[role] = lay_out(sets, types, self.layouts.get(role), reuse=5000)
        return _stacked([pack(scenes, types, len(types), layout) for scenes in sets])


def smooth_auc(positive: np.ndarray, negative: np.ndarray) -> float:
    """The area under the ROC curve, with pairs that are close in log ratio counted in part.

    The plain area soon reaches 1 on a small validation set, and could then rank nothing.
    """
    positive, negative = (
        np.quantile(side, (np.arange(_AUC_SIDE) + 0.5) / _AUC_SIDE)
        if len(side) > _AUC_SIDE
        else side
        for side in (positive, negative)
    )
    return float(expit((positive[:, None] - negative) / _AUC_WIDTH).mean())


def bind_to_parts(priors: GivenPriors, parts: int, scenes: Scenes) -> WeakPriors:
    """For the models of a trial, whose part f has type f."""
    family, one_type = Family(tuple(range(parts))), replace(scenes, types=scenes.types * 0)
    data = data_without_plan(one_type[:1], family.part_types, parts)
    mean = jnp.zeros((parts, scenes.dims))
    held = priors.named.get("presence")
    require(not priors.need_a_table, "parts are chosen with independent presence, not a table")
    require(
        not isinstance(held, jax.Array) or (held < 1).all(),
        "a detector can miss a part: hold presence below 1",
    )
    return priors.for_em(family.start(mean, jnp.eye(mean.size), data), one_type)


def clutter_of(model: Constellation, background: Data) -> tuple[PoissonClutter, Attributes | None]:
    """The model's clutter and attributes, with the clutter's side fitted to the background."""
    attributes = model.attributes
    if isinstance(attributes, GaussianAttributes):
        plain = GaussianAttributes.of_types(background, np.array(model.part_types))
        attributes = replace(plain, part_mean=attributes.part_mean, part_std=attributes.part_std)
    return PoissonClutter.of_all_points(background), attributes


def _most_crowded(scenes: Scenes, parts: int) -> Scenes:
    """Stand-in scenes with as many points of each type as most choices have at most."""
    counts = np.sort(scenes.counts(scenes.n_types), 1)[:, -max(parts, scenes.n_types // 10) :]
    counts = np.rint(counts.mean(1, keepdims=True)).astype(int).repeat(parts, 1)
    types = np.repeat(np.tile(np.arange(parts), len(scenes)), counts.ravel())
    blank = np.zeros((len(types), scenes.dims))
    return Scenes(blank, types, blank, counts.sum(1), scenes.extent, scenes.origin)


def _stacked(items: list) -> Any:
    """Stack pytrees into a full batch."""
    items = items + items[-1:] * (_BATCH - len(items))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)


@partial(wide_jit, static_argnums=0)
def _fit_and_test(
    family: Family,
    priors: WeakPriors,
    means: Array,
    covs: Array,
    train: Data,
    test: Data,
    positives: int,
    iterations: int,
) -> tuple[Constellation, Array, Array]:
    """Fit a batch of models, and score `test`, whose scenes after the positives are background."""

    def fit(mean: Array, cov: Array, train: Data, test: Data) -> tuple[Constellation, Array]:
        (start,) = priors.starts([family.start(mean, cov, train)])
        state = em.start(start, len(train.counts))
        state, history = em.iterate(state, train, iterations, 1e-3, Exact(), priors)
        weight = test.scene_weight * (jnp.arange(len(test.counts)) >= positives)
        background = replace(
            test,
            scene_weight=weight,
            counts=test.counts * weight[:, None],
            point_weight=test.point_weight * weight[test.scene],
        )
        clutter, attributes = clutter_of(state.model, background)
        model = replace(state.model, clutter=clutter, attributes=attributes)
        return priors.with_background(model, background), history

    models, histories = jax.vmap(fit)(means, covs, train, test)
    return models, histories, _log_ratios(models, test)


@wide_jit
def _log_ratios(models: Constellation, data: Data) -> Float[Array, "batch I"]:
    return jax.vmap(lambda model, one: log_evidence(model.potentials(one), one.plan))(models, data)
