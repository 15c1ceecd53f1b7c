"""The steps of the dense method, in order."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from cmodel_jax.errors import require
from cmodel_jax.methods.calibration import line_after_joining
from cmodel_jax.methods.dense.clutter import measure
from cmodel_jax.methods.dense.crops import boxed_as_cropped
from cmodel_jax.methods.dense.growth import Grown, portrait
from cmodel_jax.methods.dense.priors import PartPriors
from cmodel_jax.methods.dense.refinement import Example, Refiner
from cmodel_jax.methods.dense.rounds import Rounds, Survey
from cmodel_jax.methods.dense.sets import Sets, finest_zoom, read_pyramids
from cmodel_jax.methods.dense.views import ViewFinder, top_zoom
from cmodel_jax.methods.membership import report
from cmodel_jax.recognizers.dense import DenseRecognizer
from cmodel_jax.recognizers.search import window_size
from cmodel_jax.vision.features import Features
from cmodel_jax.vision.images import Source
from cmodel_jax.vision.pyramid import Pyramid

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

MAX_PARTS, MAX_SIDE = 200, 448


_FEWEST_IMAGES = 3
_SMALLER = 2.0  # detection looks for objects this much smaller than the usual one
_COARSER = 2 ** (2 / 6), 2 ** (3 / 6)  # in the first two rounds
_FEW_DOUBTED, _RAISED = 0.1, 0.3  # shares of the images, and of the held-out doubted ones
_ABOVE_CLUTTER = 0.9  # a quantile
_GAIN = 1.0  # in deviations of the clutter
_STEPS = 180  # in each of three rounds, for up to 400 images


def learn(
    images: Sequence[Source],
    background: Sequence[Source],
    *,
    seed: int = 0,
    priors: "Priors | None" = None,
    parts: int | None = None,
    components: int | None = None,
    features: str | Path | Features | Callable[[np.ndarray], Any] = "gradients",
    max_side: int = MAX_SIDE,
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
    fits = parts is None or 1 <= parts <= MAX_PARTS
    require(fits, f"the method dense takes 1 to {MAX_PARTS} parts, not {parts}")
    require(steps is None or steps > 0, "steps must be at least 1")
    PartPriors.check(priors)
    rng = np.random.default_rng(seed)
    every = read_pyramids([*images, *background], features, max_side)
    positives, extractor = every[: len(images)], every[0].features
    fewest = _FEWEST_IMAGES * (components or 1)
    require(len(images) >= fewest, f"learning needs at least {fewest} images, not {len(images)}")
    finest = finest_zoom(positives)
    sets = Sets.of(positives, every[len(images) :], rng)

    clutter = measure(sets.plain, finest, rng)
    grown = ViewFinder(sets.growing, sets.plain, clutter, finest, parts, rng).views(components)
    pitch = jnp.array(extractor.cell / grown[0].zoom)
    named = PartPriors(dict(priors.named if priors else {}), pitch)
    rivals = (components or 1) > 1
    refiner = Refiner(tuple(each.view for each in grown), clutter, named, len(images), rivals)
    rounds = Rounds(refiner, top_zoom(grown, finest, _SMALLER, extractor), sets.chance, rng)
    falling = np.linspace(1, 0.02, steps or round(_STEPS * max(len(images) / 400, 1)))

    def refine(survey: Survey, kept: np.ndarray, rates: np.ndarray, coarser: float = 1) -> None:
        examples = survey.examples(kept)
        if rivals and not refiner.history:
            examples = _as_grown(examples, grown, sets.growing)
        rounds.descend(examples, sets.negatives(survey, rng), rates, coarser)

    # The finest level costs as much as several others, and the rounds' levels interleave.
    first, steady = rounds.survey(positives, _COARSER[0]), np.ones_like(falling)
    # What the first views miss may be hard and not absent. If learning from such images raises
    # their held-out like above clutter, they hold the object.
    doubted = ~first.likely
    on_trial, witnesses, acquitted = doubted.mean() > _FEW_DOUBTED, doubted & sets.held, False
    refine(first, ~sets.held & (on_trial | ~doubted), steady, _COARSER[0])
    if on_trial and witnesses.sum() > 1:
        trial = rounds.survey(list(compress(positives, witnesses)))
        raised = np.mean(trial.log_ratios > np.quantile(trial.chance, _ABOVE_CLUTTER))
        gain = np.mean(trial.deviations - first.deviations[witnesses])
        if not (acquitted := bool(raised >= _RAISED or gain > _GAIN)):
            refiner.reset()
            refine(first, ~sets.held & ~doubted, steady, _COARSER[0])
    second = rounds.survey(sets.seen, _COARSER[1])
    refine(second, second.likely | acquitted, falling, _COARSER[1])
    # The held-out images of the object are scored before the last round learns from them too.
    last = rounds.survey(positives)
    before = last.chance if sets.chance == sets.checked else rounds.log_ratios(sets.checked)
    is_object = last.likely | acquitted
    refine(last, is_object, falling / 2)
    judged = is_object & sets.held if (is_object & sets.held).any() else is_object
    after, blank = rounds.log_ratios(sets.checked), rounds.log_ratios([sets.blank])[0]
    slope, intercept = line_after_joining(last.log_ratios[judged], before, after, blank)

    found = last.examples(is_object)
    grown = [
        boxed_as_cropped(each._replace(view=view), [e for e in found if e[1].view == k])
        for k, (each, view) in enumerate(zip(grown, refiner.views, strict=True))
    ]
    views = tuple(each.view for each in grown)
    size = window_size(views, extractor)
    return DenseRecognizer(
        method="dense",
        max_side=max_side,
        slope=slope,
        intercept=intercept,
        history=np.array(refiner.history, np.float32),
        report=report(last.log_ratios, sets.tested, last.chance, sets.against),
        features=extractor,
        views=views,
        clutter_mean=clutter.mean,
        top_zoom=rounds.top,
        portraits=tuple(portrait(sets.growing, each.places, size) for each in grown),
    )


def _as_grown(examples: list[Example], grown: list[Grown], images: list[Pyramid]) -> list[Example]:
    """With the view and place that growth gave each image: rivals cannot yet choose their own."""
    hits = dict(examples)
    return [
        (images[i], hits[images[i]]._replace(view=k, place=place))
        for k, each in enumerate(grown)
        for i, place in each.places.items()
        if images[i] in hits
    ] or examples
