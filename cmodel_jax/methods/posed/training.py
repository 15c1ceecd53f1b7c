"""Grow a model of regions about a landmark, and fit it by EM."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from cmodel_jax.learning import em
from cmodel_jax.methods.posed import starts
from cmodel_jax.methods.posed.starts import SCENES, Anchors, Leaves, Table
from cmodel_jax.model.appearance import Appearance
from cmodel_jax.model.component import PSEUDO_COUNT
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.posed import PosedStar, ScaleFreeClutter
from cmodel_jax.model.presence import IndependentPresence
from cmodel_jax.recognizers.regions import Summed
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.region_detector import LOG_RADIUS_SPAN

_LANDMARKS = 4  # tried for each type
_PRESENCE = 0.6


class Fitted(NamedTuple):
    summed: Summed
    history: Float[np.ndarray, "iterations"]


class Grower:
    """A sample of both sides, and the background's densities, for stars of any of the types."""

    def __init__(
        self, positive: Scenes, negative: Scenes, types: int, regions: int, rng: np.random.Generator
    ) -> None:
        self.rng, self.regions = rng, regions
        sides = [side[np.resize(rng.permutation(len(side)), SCENES)] for side in (positive, negative)]
        self.sample, self.is_object = Scenes.concatenate(sides), np.arange(2 * SCENES) < SCENES
        counts = (negative.counts(types).sum(0) + PSEUDO_COUNT) / len(negative)
        self.clutter = ScaleFreeClutter(counts, area := negative.extent.prod(1).mean(), span=LOG_RADIUS_SPAN)
        self.mean, self.std = np.zeros((2, types, negative.attributes.shape[1]))
        self.tables = []
        for t in range(types):
            # Two more points keep the deviation sound for a type that the background lacks.
            values = np.vstack([negative.attributes[negative.types == t], self.mean[t] + [[1], [-1]]])
            self.mean[t], self.std[t] = values.mean(0), values.std(0)
            own = self.sample.of_types([t])
            places = (own.points[:, 2] - own.origin[0, 2]) / LOG_RADIUS_SPAN
            log_rarity = np.log(area / counts[t]) - self.clutter.log_tilt(places)
            z = (own.attributes - self.mean[t]) / self.std[t]
            self.tables.append(Table.of(own, z, log_rarity, regions))

    def landmarks(self, landmark_type: int) -> list[tuple[np.ndarray, Anchors]]:
        return starts.landmarks(self.tables[landmark_type], self.is_object, _LANDMARKS, self.rng)

    def leaves(self, anchors: Anchors, types: list[int]) -> list[Leaves]:
        return [starts.leaves(self.tables[t], anchors, self.rng) for t in types]

    def star(
        self, look: np.ndarray, options: list[Leaves], types: list[int], parts: int
    ) -> tuple[Summed, float]:
        """Its type k is `types[k]`, and parts take them in turn. Also gives its separation."""
        own = [part % len(types) for part in range(parts)]
        chosen = starts.choose(options, own[1:], self.is_object)
        picks = [(options[t], m) for t, m in zip(own[1:], chosen, strict=True)]
        looks = np.array([look, *(leaves.look[m] for leaves, m in picks)])
        mean = np.array([0 * options[0].mean[0], *(leaves.mean[m] for leaves, m in picks)])
        variance = np.array([mean[0], *(leaves.variance[m] for leaves, m in picks)])
        centre, std = self.mean[types], self.std[types]
        model = Constellation(
            own,
            PosedStar(mean, variance, mean[:, 2:]),
            IndependentPresence([0.99] + [_PRESENCE] * (parts - 1)),
            eqx.tree_at(lambda c: c.counts, self.clutter, self.clutter.counts[np.array(types)]),
            Appearance(centre[own] + looks * std[own], std[own], centre, std),
        )
        total = np.sum([leaves.gains[:, m] for leaves, m in picks], 0)
        return Summed(model, self.regions), float(starts.separation(total, self.is_object))

    def realigned(self, summed: Summed, types: list[int]) -> tuple[np.ndarray, Anchors]:
        """The landmark's look, and where the whole model puts it."""
        scenes = self.sample.of_types(types)
        log_ratio, (_, positions) = summed.log_ratio(scenes), summed.locate(scenes)
        weight = self.is_object & (log_ratio >= np.quantile(log_ratio[self.is_object], 0.15))
        look = np.asarray(summed.model.attributes.part_mean[0]) - self.mean[types[0]]  # type: ignore[union-attr]
        anchors = np.nan_to_num(positions[:, 0]).astype("f4")
        return look / self.std[types[0]], Anchors(anchors, weight.astype("f4"))


def expectation_maximisation(summed: Summed, scenes: Scenes, iterations: int) -> Fitted:
    """Shape, scale, presence and appearance together. The clutter stays the background's."""
    planned, model, history = summed.plan(scenes), summed.model, []
    for _ in range(iterations):
        statistics = em.sum_statistics(model, [planned])[0]
        history.append(statistics.log_prob.mean())
        model = replace(em.m_step(model, statistics), clutter=model.clutter)
    return Fitted(replace(summed, model=jax.device_get(model)), np.array(history))
