"""Grow a template from a seed: align its matches, and add what recurs around them."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from cmodel_jax.inference.local.field import Field
from cmodel_jax.inference.local.matching import FLOOR, claims, exclusive, likeliest_count, search
from cmodel_jax.inference.local.template import Matches, Template
from cmodel_jax.learning.motifs.peaks import JITTER, Histogram, excess
from cmodel_jax.learning.motifs.seeds import Seed, find_seeds, seed_reaches
from cmodel_jax.learning.motifs.tuples import Tuples
from cmodel_jax.parallel import thread_map

MAX_PARTS = 48  # that are chosen from the data

_ITERATIONS = 4
_PRESENCE, _LEAST_PRESENCE, _MOST_PRESENCE = 0.6, 0.15, 0.9
_POOLED = 5  # instances' worth of the other parts' variance
_WIDTHS = 3.0, 6.0, 12.0  # of the cells in which parts are sought, in deviations
_APART = 3.5  # deviations between parts of one type
_CLEAR_PEAK, _PART_COST = 3.5, 15.0  # in deviations, and in log likelihood
_BATCH, _FINALISTS = 6, 2  # of seeds
_PROMISING = 50.0  # the merit of a seed that is worth finishing
_DECISIVE = 4.0  # the mean log odds of the instances, past which no more seeds are tried
_SEED_POSES = 30_000
_LAVISH = 1e12  # instances: at such a rate, no match is dropped
_FINEST = 1e-4  # of the reach: the least deviation


class Grown(NamedTuple):
    template: Template
    matches: Matches

    @property
    def merit(self) -> float:
        """The log likelihood ratio to clutter, less the cost of the parts."""
        gain = (np.logaddexp(0, self.matches.scores) - self.matches.weights).sum()
        return float(gain - _PART_COST * (len(self.template.types) - 1))

    @property
    def is_decisive(self) -> bool:
        return bool(self.merit > _DECISIVE * self.matches.weights.sum() + 10 * _PART_COST)


class Grower(NamedTuple):
    field: Field
    reach: float  # no two parts are further apart
    rotates: bool
    quota: Counter | None  # the parts of each type, unless the data choose them
    repeats: bool = True  # whether a new part may have the type of another

    def best(self, rng: np.random.Generator) -> Grown | None:
        """None if no points lie within reach of each other."""
        size = 3 if self.rotates and (not self.quota or self.quota.total() > 2) else 2
        if len(self.field.points) < size:
            return None
        near = seed_reaches(self.field, self.reach, size)[-1]
        sprouts, finished = list[Grown](), list[Grown]()
        for batch in self._sprouts(size, near, rng):
            sprouts += batch
            finished += self._finalists([g for g in batch if g.merit > _PROMISING], near, rng)
            if finished and max(finished, key=_merit).is_decisive:
                break
        return max(finished or self._finalists(sprouts, near, rng), key=_merit, default=None)

    def _sprouts(self, size: int, near: float, rng: np.random.Generator) -> Iterator[list[Grown]]:
        """Seeds of `size` points with up to two more parts, a few at a time."""
        own = self.field
        if self.quota:
            own = own.where(np.isin(own.types, list(self.quota)))
        if len(own.points) < size:
            return
        # Any seed could grow by its neuron's own doublets.
        is_varied = not (self.quota or self.rotates) and len(np.unique(own.types)) > size + 2
        young = self._replace(repeats=not is_varied)

        def sprouted(job: tuple[Seed, np.random.Generator]) -> Grown:
            planted = self._planted(job[0])
            grown = young._extended(planted, size + 2, near, job[1])
            return self._improved(planted) if grown is planted else grown

        for reach in seed_reaches(own, self.reach, size):
            seeds = find_seeds(Tuples(own, reach, size, self.rotates, self.quota), rng)
            jobs = list(zip(seeds, rng.spawn(len(seeds)), strict=True))
            for first in range(0, len(jobs), _BATCH):
                yield list(thread_map(sprouted, jobs[first : first + _BATCH], alone=0))

    def _finalists(
        self, sprouts: list[Grown], near: float, rng: np.random.Generator
    ) -> list[Grown]:
        def finished(job: tuple[Grown, np.random.Generator]) -> Grown:
            return self._finished(job[0].template, near, job[1])

        ranked = sorted(sprouts, key=_merit, reverse=True)
        return list(thread_map(finished, zip(ranked, rng.spawn(_FINALISTS), strict=False), alone=0))

    def _planted(self, seed: Seed) -> Grown:
        """With a rate at which a good match has even odds."""
        field, size = self.field, len(seed.types)
        mean, rate = seed.points - seed.points.mean(0), _LAVISH / field.volume
        std, presence = np.full(size, seed.std), np.full(size, _MOST_PRESENCE)
        template = Template(seed.types, mean, std, presence, field.intensities, rate, self.rotates)
        template = self._dispersed(template)
        matches = search(template, field, _SEED_POSES + len(field.points))
        good = np.quantile(matches.scores, 0.9) if len(matches.scores) else np.log(_LAVISH)
        template = template._replace(rate=rate * np.exp(-good))
        return Grown(template, matches._replace(scores=matches.scores - good))

    def _finished(self, template: Template, near: float, rng: np.random.Generator) -> Grown:
        """Each search adds the instances that lack the parts known before."""
        while True:
            before, most = len(template.types), self.quota.total() if self.quota else MAX_PARTS
            grown = self._extended(self.searched(template), min(2 * before, most), near, rng)
            template = grown.template
            if len(template.types) == before:
                break
        kept = template.presence > _LEAST_PRESENCE
        if not self.quota and template.anchors < kept.sum() < len(kept):
            return self.searched(template.of_parts(kept))
        return grown

    def searched(self, template: Template) -> Grown:
        template = self._dispersed(template)
        most = 10 * (_SEED_POSES + len(self.field.points))
        return self._improved(Grown(template, search(template, self.field, most)))

    def _dispersed(self, template: Template) -> Template:
        return template._replace(dispersion=self.field.dispersion(template.radius))

    def _extended(self, grown: Grown, most: int, near: float, rng: np.random.Generator) -> Grown:
        """One part at a time, since a symmetric seed also shows mirror images of the others."""
        most = min(most, self.quota.total()) if self.quota else most
        while len(grown.template.types) < most and len(grown.matches.scores):
            tried: list[Grown] = []
            for template in self._with_part(grown, near, rng):
                centres = grown.matches.placed(grown.template.mean[:1] - template.mean[:1])[:, 0]
                matches = template.looked_up(self.field, grown.matches._replace(centres=centres))
                tried.append(self._improved(Grown(template, matches)))
                if tried[-1].merit > grown.merit:
                    break
            larger = max(tried, key=_merit, default=None)
            if larger is None or (larger.merit <= grown.merit and not self.quota):
                break
            grown = larger
        return grown

    def _with_part(self, grown: Grown, near: float, rng: np.random.Generator) -> list[Template]:
        """With a part at the clearest peak of each resolution, the finest first."""
        template, matches = grown
        std = float(np.median(template.std))
        within = self.reach if self.quota else min(self.reach, near + template.radius)
        # Weights are scaled so that their sums vary as counts do.
        weights = matches.weights * matches.weights.sum() / ((matches.weights**2).sum() + 1e-30)
        match, kinds, offsets = self._around(matches, within + JITTER * _WIDTHS[1] * std)
        is_open = np.linalg.norm(offsets, axis=1) < within
        for kind, place, own in zip(*template[:3], strict=True):
            gaps = np.linalg.norm(offsets - place, axis=1)
            is_open &= (gaps < self.reach) & (
                (kinds != kind) | self.repeats & (gaps > _APART * own)
            )
        if self.quota:
            is_open &= np.isin(kinds, list(self.quota - Counter(template.types.tolist())))
        if not is_open.any():
            return []
        peaks, weights = [], weights[match]
        for width in np.multiply(_WIDTHS, std):
            histogram = Histogram(width, len(kinds), rng)
            noise = rng.uniform(-JITTER * width, JITTER * width, offsets.shape)
            slots, *shaken = (histogram.slots([kinds], offsets + e) for e in (0, noise, -noise))
            chance = [histogram.counts(each, weights) for each in shaken]
            strength = excess(histogram.counts(slots, weights * is_open), chance)[slots]
            best = np.where(is_open, strength, -np.inf).argmax()
            cell = (kinds == kinds[best]) & (slots == slots[best])
            place = np.average(offsets[cell], 0, weights[cell] + 1e-30)
            part = kinds[best], place, max(width / 3, std), _PRESENCE
            peaks.append((strength[best], template.with_part(*part)))
        least = min(_CLEAR_PEAK, max(peak[0] for peak in peaks) if self.quota else np.inf)
        return [larger for strength, larger in peaks if strength >= least]

    def _around(self, matches: Matches, radius: float) -> tuple[np.ndarray, ...]:
        """For each point near a match and not its own: the match, type, and place in its frame."""
        field = self.field
        near = KDTree(matches.centres).sparse_distance_matrix(
            field.tree, radius, output_type="ndarray"
        )
        own = np.where(claims(matches), matches.rows, -1)
        near = near[(own[near["i"]] != near["j"][:, None]).all(1)]
        match, rows = near["i"], near["j"]
        offsets = field.points[rows] - matches.centres[match]
        return match, field.types[rows], np.einsum("nd,nde->ne", offsets, matches.turns[match])

    def _improved(self, grown: Grown) -> Grown:
        """EM on the matches at hand."""
        template, matches = grown
        for _ in range(_ITERATIONS):
            matches = matches.at(matches.scores > 2 * FLOOR)
            if not len(matches.scores):
                return Grown(template, matches)
            matches = template.refitted(self.field, matches)
            template = self._updated(template, matches)
        matches = template.refitted(self.field, matches.at(np.isfinite(matches.scores)))
        return Grown(template, exclusive(template, matches, len(self.field.points)))

    def _updated(self, template: Template, matches: Matches) -> Template:
        count = likeliest_count(matches.scores - np.log(template.rate * self.field.volume))
        weights = expit(matches.scores + np.log(count / self.field.volume / template.rate))
        owned = weights[:, None] * matches.shares
        seen, dims = owned.sum(0), self.field.dims
        misses = matches.in_frame(self.field.points[matches.rows]) - template.mean
        shift = np.einsum("mf,mfd->fd", owned, misses) / (seen[:, None] + 1)
        # The pose was fitted to the points, and has taken up some of their scatter.
        freedom = (dims + 1) / 2 if self.rotates else 1
        taken = freedom / (matches.shares @ template.std**-2 + 1e-3 / template.std.max() ** 2)
        squares = (owned * (((misses - shift) ** 2).mean(2) + taken[:, None])).sum(0)
        pooled = (squares.sum() + (template.std**2).mean()) / (seen.sum() + 1)
        std = np.sqrt((squares + _POOLED * pooled) / (seen + _POOLED))
        return template._replace(
            mean=template.mean + shift - shift.mean(0),
            std=std.clip(_FINEST * self.reach, self.reach / 4),
            presence=((seen + 0.5) / (weights.sum() + 1)).clip(0.02, _MOST_PRESENCE),
            rate=count / self.field.volume,
        )


def _merit(grown: Grown) -> float:
    return grown.merit
