"""The heterogeneous star model of Fergus, Perona and Zisserman (2005)."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cmodel_jax.errors import require
from cmodel_jax.methods.kinds import kinds
from cmodel_jax.methods.posed.examples import Examples, gather
from cmodel_jax.methods.posed.recipe import DIMENSIONS, MAX_SIDE, REGIONS, STEPS, Recipe, Trained
from cmodel_jax.methods.posed.training import Grower
from cmodel_jax.progress import track
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.vision.images import Source
from cmodel_jax.vision.region_detector import OPERATORS

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

MAX_PARTS = 48


def learn(
    images: Sequence[Source],
    background: Sequence[Source],
    *,
    seed: int = 0,
    priors: "Priors | None" = None,
    parts: int = 18,
    components: int = 1,
    detectors: Sequence[str] = tuple(OPERATORS),
    regions: int = REGIONS,
    dimensions: int = DIMENSIONS,
    oriented: bool = False,
    max_side: int = MAX_SIDE,
    steps: int = STEPS,
) -> Recognizer:
    """A star about a landmark that is always seen, on the regions of several detectors.

    Each combination of `detectors` is trained, and the best on held-out images is kept. The other
    options are those of `cmodel_jax.methods.scale_invariant.learn`.
    """
    recipe = Recipe("star", steps, priors, np.random.default_rng(seed))
    recipe.check(parts, MAX_PARTS)
    names = (detectors,) if isinstance(detectors, str) else tuple(dict.fromkeys(detectors))
    require(
        names and OPERATORS.keys() >= set(names), f"detectors must be among {', '.join(OPERATORS)}"
    )
    settings = regions, dimensions, oriented, max_side
    examples = gather(images, background, names, recipe.rng, *settings)

    def trials(own: Examples) -> Iterator[Trained]:
        grower = Grower(own, recipe.rng)
        ranked = grower.types_by_landmark()
        sizes = range(1, min(len(ranked), parts) + 1)
        choices = [types for size in sizes for types in itertools.combinations(ranked, size)]
        for types in track(choices, "Detectors", len(choices)):
            yield recipe.train(grower.star(list(types), parts), own.of_types(types))

    return recipe.recognizer(
        examples, kinds(images, background, components, seed), trials, max_side
    )
