"""The steps of the dense method, in order."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from cmodel_jax.methods.calibration import NONE_HELD_OUT, hold_out, line_after_joining
from cmodel_jax.methods.dense.clutter import measure
from cmodel_jax.methods.dense.growth import portrait
from cmodel_jax.methods.dense.priors import PartPriors
from cmodel_jax.methods.dense.refinement import Example, Refiner
from cmodel_jax.methods.dense.views import best_hits, find_views, top_zoom
from cmodel_jax.model.component import require
from cmodel_jax.progress import map_with_bar
from cmodel_jax.recognizers.dense import DenseRecognizer
from cmodel_jax.recognizers.search import Hit, window_size
from cmodel_jax.vision.collage import collage
from cmodel_jax.vision.dinov2 import Dinov2
from cmodel_jax.vision.duplicates import duplicate_groups
from cmodel_jax.vision.features import Features, OwnFeatures
from cmodel_jax.vision.gradients import Gradients
from cmodel_jax.vision.images import Source, read_image
from cmodel_jax.vision.pyramid import Pyramid

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

MAX_PARTS, MAX_COMPONENTS = 200, 8

_FEWEST_IMAGES, _SMALLEST_SIDE = 3, 16
_SMALLER = 2.0  # detection looks for objects this much smaller than the usual one
_STEPS = 180  # in each of three rounds, for up to 400 images
_FEWEST_NEGATIVES = 10  # with fewer, collages stand in for them
_COLLAGES = 30, 150  # the fewest and the most that are made at a time
_HARD_NEGATIVES = 3  # of each background image, in each round


def learn(
    images: Sequence[Source],
    background: Sequence[Source],
    *,
    seed: int = 0,
    priors: "Priors | None" = None,
    parts: int | None = None,
    components: int | None = None,
    features: str | Path | Features | Callable[[np.ndarray], Any] = "gradients",
    max_side: int = 448,
    steps: int | None = None,
) -> DenseRecognizer:
    """Find a recurring patch, grow stars around it, and refine them against the clutter.

    Parameters
    ----------
    background : may be empty; the clutter is then what surrounds the object
    parts, components : the parts of each view, and the number of views; by default from the data
    features : "gradients", "dinov2", a folder with DINOv2's weights, or a function from a gray
        (H, W) image to descriptors of shape (H / cell, W / cell, channels)
    max_side : images with a longer side shrink to this, here and in detection
    steps : of gradient descent, in each of three rounds
    """
    _check(parts, components, max_side, steps)
    PartPriors.check(priors)
    rng, extractor = np.random.default_rng(seed), _extractor(features)
    every = map_with_bar(
        "Reading",
        lambda s: Pyramid(read_image(s, max_side).pixels, extractor),
        [*images, *background],
    )
    positives, negatives = every[: len(images)], every[len(images) :]
    fewest = _FEWEST_IMAGES * (components or 1)
    require(len(images) >= fewest, f"learning needs at least {fewest} images, not {len(images)}")
    finest = _finest_zoom(positives)
    groups = duplicate_groups([each.image for each in positives])
    held = hold_out(groups, rng)
    seen, unseen = _split(positives, held)
    negatives = [each for each in negatives if not _is_blank(each)]
    lacks_clutter = len(negatives) < _FEWEST_NEGATIVES
    if lacks_clutter:
        made, unseen_negatives = (_collages(some, None, rng) for some in (seen, unseen))
        plain = negatives + made
    else:
        alike = duplicate_groups([each.image for each in negatives])
        plain, unseen_negatives = _split(negatives, hold_out(alike, rng))
    if unseen is seen or unseen_negatives is plain:
        warnings.warn(NONE_HELD_OUT, stacklevel=3)

    # Copies of one shot would agree on everything in it, so views grow from one of each.
    distinct = np.intersect1d(np.unique(groups, return_index=True)[1], np.flatnonzero(~held))
    growing = [positives[i] for i in (distinct if len(distinct) >= 6 else np.flatnonzero(~held))]
    clutter = measure(plain, finest * (0.8 if extractor.is_cheap else 1), rng)
    grown = find_views(growing, plain, clutter, finest, parts, components, rng)
    top = top_zoom(grown, finest, _SMALLER, extractor)
    blank = Pyramid(np.zeros(positives[0].shape), extractor)
    named = PartPriors(
        dict(priors.named if priors else {}), jnp.array(extractor.cell / grown[0].zoom)
    )
    refiner = Refiner(tuple(each.view for each in grown), clutter, named, len(images))
    falling = np.linspace(1, 0.02, steps or round(_STEPS * max(len(images) / 400, 1)))

    def refine(some: list[Pyramid], rates: np.ndarray, coarser: float) -> None:
        """Find the object and the worst false alarms anew, and descend on those."""
        zoom = top / coarser if extractor.is_cheap else top
        found = best_hits(refiner.views, clutter, some, zoom)
        others = [*plain, blank]
        if lacks_clutter:
            others += _collages(seen, [hits[0].corners for hits in found], rng)
        alarms = best_hits(refiner.views, clutter, others, zoom, _HARD_NEGATIVES)
        refiner.run(_examples(some, found), _examples(others, alarms), rates, rng)

    def log_ratios(some: list[Pyramid]) -> np.ndarray:
        return np.array(
            [hits[0].log_ratio for hits in best_hits(refiner.views, clutter, some, top)]
        )

    # The finest level costs as much as several others, and the rounds' levels interleave.
    refine(seen, np.ones_like(falling), 2 ** (2 / 6))
    refine(seen, falling, 2 ** (3 / 6))
    # The held-out images of the object are scored before the last round learns from them too.
    positive, before = log_ratios(unseen), log_ratios(unseen_negatives)
    refine(seen if unseen is seen else seen + unseen, falling / 2, 1)
    slope, intercept = line_after_joining(
        positive, before, log_ratios(unseen_negatives), log_ratios([blank])[0]
    )

    size = window_size(refiner.views, extractor)
    return DenseRecognizer(
        method="dense",
        max_side=max_side,
        slope=slope,
        intercept=intercept,
        history=np.array(refiner.history, np.float32),
        features=extractor,
        views=refiner.views,
        clutter_mean=clutter.mean,
        top_zoom=top,
        portraits=tuple(portrait(growing, each.places, size) for each in grown),
    )


def _check(parts: int | None, components: int | None, max_side: int, steps: int | None) -> None:
    for name, value, most in (
        ("parts", parts, MAX_PARTS),
        ("components", components, MAX_COMPONENTS),
    ):
        fits = value is None or 1 <= value <= most
        require(fits, f"the method dense takes 1 to {most} {name}, not {value}")
    require(max_side >= _SMALLEST_SIDE, f"max_side must be at least {_SMALLEST_SIDE}")
    require(steps is None or steps > 0, "steps must be at least 1")


def _extractor(features: Any) -> Features:
    if isinstance(features, Features):
        return features
    if callable(features):
        return OwnFeatures.of(features)
    named = {"gradients": Gradients, "dinov2": Dinov2}
    if features in named:
        return named[features]()
    require(
        Path(features).is_dir(),
        f"there are no features {str(features)!r}: choose gradients, dinov2 or a folder of weights",
    )
    return Dinov2(str(features))


def _finest_zoom(images: Sequence[Pyramid]) -> float:
    """Small images are enlarged, and large ones shrunk for features that are costly."""
    shortest, longest = np.median([np.sort(image.shape) for image in images], 0)
    require(
        shortest >= _SMALLEST_SIDE,
        f"the images of the object are too small: their sides need {_SMALLEST_SIDE} pixels",
    )
    require(2 * sum(map(_is_blank, images)) < len(images), "the images of the object are blank")
    if images[0].features.is_cheap:
        return float(np.clip(160 / longest, 1, 1.5))
    return float(np.clip(280 / longest, 0.875, 2))


def _split(images: list[Pyramid], held: np.ndarray) -> tuple[list[Pyramid], list[Pyramid]]:
    """Those for training, and those for calibration, which are the same if none is held out."""
    seen, unseen = ([images[i] for i in np.flatnonzero(side)] for side in (~held, held))
    return seen, unseen or seen


def _collages(
    images: list[Pyramid], boxes: list[np.ndarray] | None, rng: np.random.Generator
) -> list[Pyramid]:
    """A few images serve several times each."""
    chosen = np.resize(rng.permutation(len(images)), np.clip(len(images), *_COLLAGES))
    made = (collage(images[i].image, rng, boxes[i] if boxes else None) for i in chosen)
    return [Pyramid(pixels, images[0].features) for pixels in made]


def _is_blank(image: Pyramid) -> bool:
    return image.image.getbbox() is None


def _examples(images: Sequence[Pyramid], found: list[list[Hit]]) -> list[Example]:
    return [(image, hit) for image, hits in zip(images, found, strict=True) for hit in hits]
