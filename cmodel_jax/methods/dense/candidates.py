"""Groups of unlabelled images that share an object, found one after another.

With no background at hand, clutter is the images' twins upside down: all their textures and sizes,
and no upright object. A third of the images is held out to bear each group out.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from cmodel_jax.methods.calibration import one_of_each
from cmodel_jax.methods.dense.clutter import measure
from cmodel_jax.methods.dense.growth import Grown
from cmodel_jax.methods.dense.priors import PartPriors
from cmodel_jax.methods.dense.refinement import Refiner
from cmodel_jax.methods.dense.rounds import Rounds
from cmodel_jax.methods.dense.sets import finest_zoom
from cmodel_jax.methods.dense.views import SMALLER, ViewFinder, top_zoom
from cmodel_jax.vision.duplicates import duplicate_groups
from cmodel_jax.vision.pyramid import Pyramid

FEWEST_WITNESSES = 7  # held-out images above every twin, which has a chance of 1 in 2^7

_SHARES = (0.25, 0.12, 0.5)  # of the images that a seed is sought in: one try for each
_FOLD = 120  # images, at most
_NEGATIVES = 80
_FEWEST_MEMBERS = 5
_FALSE_MEMBERS = 0.1
_CLEAR = 0.4  # of the way from the usual twin to the usual member
_GAP = 0.25  # likewise: so wide a gap in the scores lies between two objects
_RATES = np.linspace(1, 0.1, 70)


class Candidate(NamedTuple):
    log_ratios: Float[np.ndarray, "I"]
    members: Bool[np.ndarray, "I"]
    witnesses: int  # distinct held-out members, which all outrank every held-out twin
    chance: float  # the usual log R of those twins

    @property
    def lead(self) -> float:
        """Of the usual member over chance."""
        return float(np.median(self.log_ratios[self.members])) - self.chance

    def is_apart_from(self, other: "Candidate") -> bool:
        """Whether a gap lies between its members' scores and those of the other's."""
        own, theirs = self.log_ratios[self.members], self.log_ratios[other.members]
        return bool(own.min() - theirs.max() > _GAP * self.lead)


class Prospector:
    def __init__(self, images: Sequence[Pyramid], rng: np.random.Generator) -> None:
        self.images, self.rng = images, rng
        self.twins = [image.upside_down() for image in images]
        groups = duplicate_groups([each.image for each in images])
        distinct = rng.permutation(one_of_each(groups, np.ones(len(images), bool)))
        self.folds = [distinct[k::3] for k in range(3)]  # the last is held out
        self.plain = _some(self.twins, np.concatenate(self.folds[:2]))
        finest = finest_zoom(images)
        self.clutter = measure(self.plain, finest, rng)
        self.finder = ViewFinder(images, self.plain, self.clutter, finest, None, rng)

    def candidates(self) -> Iterator[Candidate]:
        left = np.ones(len(self.images), bool)
        while True:
            halves = [fold[left[fold]][:_FOLD] for fold in self.folds[:2]]
            if min(map(len, halves)) < _FEWEST_MEMBERS:
                return
            held = self.folds[2][np.argsort(~left[self.folds[2]], kind="stable")][:_FOLD]
            for share in _SHARES:
                grown = self._grown(halves[0], halves[1], share)
                found = grown and self._tested(grown, np.concatenate(halves), held)
                if found and (found.members & left).sum() >= _FEWEST_MEMBERS:
                    break
                halves.reverse()
            else:
                return
            yield found
            left &= ~found.members

    def _grown(self, first: np.ndarray, second: np.ndarray, share: float) -> Grown | None:
        """Each half chooses the members of the other, so that none is chosen for its own noise."""
        finder = self.finder
        seed = finder.best(finder.seeds.find(self.images, first, share))
        grown = finder.grown(seed.places)
        for half in second, first, second:
            own, turned = (finder.sweep([grown], _some(s, half)) for s in (self.images, self.twins))
            members = _clear_gains(*(np.array([h.log_ratio for h in s]) for s in (own, turned)))
            if len(members) < _FEWEST_MEMBERS:
                return None
            grown = finder.grown({half[j]: own[j].place for j in members}, grown)
        return grown

    def _tested(self, grown: Grown, seen: np.ndarray, held: np.ndarray) -> Candidate | None:
        refiner = Refiner((grown.view,), self.clutter, PartPriors({}, jnp.array(1.0)), len(seen))
        top = top_zoom([grown], self.finder.finest, SMALLER, self.images[0].features)
        rounds = Rounds(refiner, top, _some(self.twins, held), self.rng)
        members = np.array(list(grown.places))
        hits = rounds.hits(_some(self.images, members))
        for is_last in False, True:
            negatives = _some(self.plain, self.rng.permutation(len(self.plain))[:_NEGATIVES])
            examples = list(zip(_some(self.images, members), hits, strict=True))
            rounds.descend(examples, negatives, _RATES)
            among = np.arange(len(self.images)) if is_last else seen
            survey = rounds.survey(_some(self.images, among))
            ratios, chance = survey.log_ratios, float(np.median(survey.chance))
            # Any upright photograph beats its twin a little. An object does so by far.
            trained = np.isin(among, members)
            lead = np.median(ratios[trained]) - chance
            is_member = ratios > max(chance + _CLEAR * lead, survey.chance.max())
            is_member = _above_any_gap(ratios, is_member, trained, lead)
            members, hits = among[is_member], [survey.hits[j] for j in np.flatnonzero(is_member)]
            if len(members) < _FEWEST_MEMBERS:
                return None
        witnesses = int(is_member[held].sum())
        found = Candidate(ratios, is_member, witnesses, chance)
        return found if witnesses >= FEWEST_WITNESSES else None


def _above_any_gap(
    ratios: np.ndarray, is_member: np.ndarray, trained: np.ndarray, lead: float
) -> np.ndarray:
    """Another object may well beat the twins too. A gap counts if untrained images are above it."""
    ranked = np.sort(ratios[is_member])
    if np.diff(ranked).max(initial=-np.inf) <= _GAP * lead:
        return is_member
    above = ratios > ranked[np.diff(ranked).argmax()]
    is_real = (above & ~trained).sum() >= _FEWEST_MEMBERS and above[trained].mean() > 0.5
    return above if is_real else is_member


def _clear_gains(ratios: np.ndarray, twins: np.ndarray) -> np.ndarray:
    """The largest over the twins, down to where losses as large show that too many are chance.

    Other objects gain too, by a poor twin, so the images must also fit half as well as the best.
    """
    gains = ratios - twins
    order = np.argsort(-np.abs(gains))
    wins = gains[order] > 0
    is_clear = np.cumsum(~wins) <= _FALSE_MEMBERS * np.cumsum(wins)
    count = np.flatnonzero(is_clear).max(initial=-1) + 1
    chosen = order[:count][wins[:count]]
    measures = np.array([gains, ratios - np.median(twins)])[:, chosen]
    best = np.sort(measures)[:, -_FEWEST_MEMBERS:].sum(1, keepdims=True) / _FEWEST_MEMBERS
    return chosen[(measures > best / 2).all(0)]


def _some(images: Sequence[Pyramid], indices: np.ndarray) -> list[Pyramid]:
    return [images[i] for i in indices]
