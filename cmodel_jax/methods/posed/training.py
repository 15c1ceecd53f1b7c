"""Grow a model of regions about a landmark, and fit it by EM."""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from cmodel_jax.learning import em
from cmodel_jax.learning.weak_priors import WeakPriors
from cmodel_jax.methods.posed import starts
from cmodel_jax.methods.posed.examples import Examples
from cmodel_jax.methods.posed.starts import SCENES, Anchors, Leaf, Table
from cmodel_jax.model.appearance import Appearance
from cmodel_jax.model.component import PSEUDO_COUNT, as_floats
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.posed import PosedStar, ScaleFreeClutter
from cmodel_jax.model.presence import IndependentPresence
from cmodel_jax.recognizers.regions import Summed
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.region_detector import LOG_RADIUS_SPAN

_LANDMARKS = 6  # tried for each type
_LANDMARK_PRESENCE, _PRESENCE = 0.99, 0.6
_TRIAL_LEAVES = 8

_m_step = jax.jit(lambda priors, *arguments: priors.m_step(*arguments))


class Grower:
    """A sample of both sides, and the background's densities, for stars of any of the types."""

    def __init__(self, examples: Examples, rng: np.random.Generator) -> None:
        positive, negative = examples.positive.train, examples.negative.train
        types, self.regions, self.rng = len(examples.detector.kinds), examples.detector.count, rng
        self._landmarks: dict[int, tuple[float, np.ndarray, Anchors]] = {}
        sides = [
            side[np.resize(rng.permutation(len(side)), SCENES)] for side in (positive, negative)
        ]
        self.sample, self.is_object = Scenes.concatenate(sides), np.arange(2 * SCENES) < SCENES
        counts = (negative.counts(types).sum(0) + PSEUDO_COUNT) / len(negative)
        self.clutter = ScaleFreeClutter(
            counts, area := negative.extent.prod(1).mean(), span=LOG_RADIUS_SPAN
        )
        self.mean, self.std = np.zeros((2, types, negative.attributes.shape[1]))
        self.tables = []
        for t in range(types):
            # Two more points keep the deviation sound for a type that the background lacks.
            values = np.vstack(
                [negative.attributes[negative.types == t], self.mean[t] + [[1], [-1]]]
            )
            self.mean[t], self.std[t] = values.mean(0), values.std(0)
            own = self.sample.of_types([t])
            places = (own.points[:, 2] - own.origin[0, 2]) / LOG_RADIUS_SPAN
            log_rarity = np.log(area / counts[t]) - self.clutter.log_tilt(places)
            z = (own.attributes - self.mean[t]) / self.std[t]
            self.tables.append(Table.of(own, z, log_rarity, self.regions))

    def types_by_landmark(self) -> list[int]:
        """The types that the object's images have points of, that with the best landmark first."""
        used = np.flatnonzero(self.sample[:SCENES].counts(len(self.tables)).any(0)).tolist()
        return sorted(used, key=lambda t: -self._landmark(t)[0])

    def star(self, types: list[int], parts: int) -> Summed:
        """Its type k is `types[k]`, and parts take the types in turn."""
        _, look, anchors = self._landmark(types[0])
        own, tables = [part % len(types) for part in range(parts)], [self.tables[t] for t in types]
        leaves, _ = starts.grow(tables, own[1:], anchors, self.is_object, self.rng)
        zero = np.zeros_like(leaves[0].mean)
        looks, mean, variance = map(np.array, zip(Leaf(look, zero, zero), *leaves, strict=True))
        centre, std = self.mean[types], self.std[types]
        model = Constellation(
            own,
            PosedStar(mean, variance, mean[:, 2:]),
            IndependentPresence(as_floats([_LANDMARK_PRESENCE] + [_PRESENCE] * (parts - 1))),
            eqx.tree_at(lambda c: c.counts, self.clutter, self.clutter.counts[np.array(types)]),
            Appearance(*map(as_floats, (centre[own] + looks * std[own], std[own], centre, std))),
        )
        return Summed(model, self.regions)

    def _landmark(self, t: int) -> tuple[float, np.ndarray, Anchors]:
        """That of this type whose small star best tells the sides apart."""

        def merit(anchors: Anchors) -> float:
            return starts.grow(
                [self.tables[t]], [0] * _TRIAL_LEAVES, anchors, self.is_object, self.rng
            )[1]

        if t not in self._landmarks:
            tried = starts.landmarks(self.tables[t], self.is_object, _LANDMARKS, self.rng)
            scored = [(merit(anchors), look, anchors) for look, anchors in tried]
            self._landmarks[t] = max(scored, key=lambda each: each[0])
        return self._landmarks[t]


def expectation_maximisation(
    summed: Summed, scenes: Scenes, iterations: int, priors: WeakPriors
) -> tuple[Summed, Float[np.ndarray, "iterations"]]:
    """Shape, scale, presence and appearance together. The clutter stays the background's."""
    planned, (model,), history = summed.plan(scenes), priors.starts([summed.model]), []
    for _ in range(iterations):
        statistics = em.sum_statistics(model, [planned])[0]
        history.append(statistics.log_prob.mean())
        model = replace(_m_step(priors, model, statistics), clutter=model.clutter)
    return replace(summed, model=jax.device_get(model)), np.array(history)
