"""Rounds of refinement: find the object and the worst false alarms anew, and descend on those."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from cmodel_jax.methods.dense.refinement import Example, Refiner
from cmodel_jax.methods.dense.views import best_hits
from cmodel_jax.methods.membership import worth_learning
from cmodel_jax.recognizers.search import Hit
from cmodel_jax.vision.pyramid import Pyramid

_HARD_NEGATIVES = 3  # of each background image, in each round


class Survey(NamedTuple):
    images: Sequence[Pyramid]
    hits: list[Hit]  # the best of each
    chance: Float[np.ndarray, "J"]  # log R of images without the object, never trained on

    @property
    def log_ratios(self) -> Float[np.ndarray, "I"]:
        return np.array([hit.log_ratio for hit in self.hits])

    @property
    def deviations(self) -> Float[np.ndarray, "I"]:
        """From chance."""
        return (self.log_ratios - np.median(self.chance)) / (self.chance.std() + 1e-9)

    @property
    def likely(self) -> Bool[np.ndarray, "I"]:
        return worth_learning(self.log_ratios, self.chance)

    def examples(self, kept: Bool[np.ndarray, "I"]) -> list[Example]:
        """Or all, if none is kept."""
        every = list(zip(self.images, self.hits, strict=True))
        return list(compress(every, kept)) or every


class Rounds(NamedTuple):
    """A round may search from a zoom `coarser` times below `top`, if the features are cheap."""

    refiner: Refiner
    top: float
    chance: Sequence[Pyramid]
    rng: np.random.Generator

    def survey(self, images: Sequence[Pyramid], coarser: float = 1) -> Survey:
        return Survey(images, self.hits(images, coarser), self.log_ratios(self.chance, coarser))

    def hits(self, images: Sequence[Pyramid], coarser: float = 1) -> list[Hit]:
        return [own[0] for own in self._search(images, coarser)]

    def log_ratios(self, images: Sequence[Pyramid], coarser: float = 1) -> Float[np.ndarray, "I"]:
        return np.array([hit.log_ratio for hit in self.hits(images, coarser)])

    def descend(
        self,
        examples: Sequence[Example],
        negatives: Sequence[Pyramid],
        rates: np.ndarray,
        coarser: float = 1,
    ) -> None:
        found = zip(negatives, self._search(negatives, coarser, _HARD_NEGATIVES), strict=True)
        alarms = [(image, hit) for image, hits in found for hit in hits]
        self.refiner.run(examples, alarms, rates, self.rng)

    def _search(self, images: Sequence[Pyramid], coarser: float, count: int = 1) -> list[list[Hit]]:
        zoom = self.top / coarser if images[0].features.is_cheap else self.top
        return best_hits(self.refiner.views, self.refiner.clutter, images, zoom, count)
