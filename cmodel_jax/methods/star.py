"""The heterogeneous star model of Fergus, Perona and Zisserman (2005)."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from cmodel_jax.methods.posed.examples import gather
from cmodel_jax.methods.posed.recipe import DIMENSIONS, MAX_SIDE, REGIONS, STEPS, Recipe, Trained
from cmodel_jax.methods.posed.training import Grower
from cmodel_jax.model.component import require
from cmodel_jax.progress import track
from cmodel_jax.recognizers.regions import RegionRecognizer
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
) -> RegionRecognizer:
    """A star about a landmark that is always seen, on the regions of several detectors.

    Each combination of `detectors` is trained, and the best on held-out images is kept. The other
    options are those of `cmodel_jax.methods.scale_invariant.learn`.
    """
    recipe = Recipe("star", steps, priors, np.random.default_rng(seed))
    recipe.check(parts, MAX_PARTS, components)
    kinds = (detectors,) if isinstance(detectors, str) else tuple(dict.fromkeys(detectors))
    require(
        kinds and OPERATORS.keys() >= set(kinds), f"detectors must be among {', '.join(OPERATORS)}"
    )
    examples = gather(
        images, background, kinds, recipe.rng, regions, dimensions, oriented, max_side
    )
    grower = Grower(examples, recipe.rng)
    ranked = grower.types_by_landmark()

    def trial(types: Sequence[int]) -> Trained:
        return recipe.train(grower.star(list(types), parts), examples.of_types(types))

    sizes = range(1, min(len(ranked), parts) + 1)
    choices = [types for size in sizes for types in itertools.combinations(ranked, size)]
    trials = sorted(map(trial, track(choices, "Detectors", len(choices))), key=lambda t: t.loss)
    table = tuple((each.examples.detector.kinds, each.loss) for each in trials)
    return recipe.finish(trials[0], max_side, table)
