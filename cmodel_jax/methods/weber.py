"""Weber's method: a vocabulary of patches, correlation, and a search for the best few parts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, get_args

import jax
import numpy as np
from sklearn.linear_model import LogisticRegression

from cmodel_jax.learning.selection import Strategy, search
from cmodel_jax.learning.trials import Criterion, Trial, Trials
from cmodel_jax.methods.shape_space import in_shape_space
from cmodel_jax.model.component import require
from cmodel_jax.progress import map_with_bar
from cmodel_jax.recognizers.poses import check_scales
from cmodel_jax.recognizers.soft import Approach, SoftRecognizer
from cmodel_jax.recognizers.sparse import SparseRecognizer
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision import correlation
from cmodel_jax.vision.detector import TemplateDetector, at_level
from cmodel_jax.vision.forstner import forstner_points
from cmodel_jax.vision.images import Source, read_image, rescale
from cmodel_jax.vision.vocabulary import cluster_patches, patches_at

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

MAX_PARTS = 7

_SEARCHED_PARTS = 5  # the others are added one at a time
_MAX_LEVELS = 6
_CLUSTERS = 150
_MIN_MEMBERS = 0.2  # of a cluster, per training image
_CANDIDATES = 4  # the most points of one type in an image
_CLUTTER_RATE = 3.5  # and their mean in a background image
_SHORTLIST = 64
_MIN_DISTANCE = 2 / 3  # between parts, in widths of the largest template
_TRAINING_SCALES = (0.92, 1.08)
_VALIDATION_SCALES = (0.85, 1.15)


def learn(
    images: Sequence[Source],
    background: Sequence[Source],
    *,
    seed: int = 0,
    priors: "Priors | None" = None,
    parts: int = MAX_PARTS,
    components: int = 1,
    patch_sizes: Sequence[int] = (11, 15),
    high_pass: float | None = None,
    max_side: int = 223,
    scales: Sequence[float] = (0.8, 1.0, 1.25),
    strategy: Strategy = "add-one-take-one",
    criterion: Criterion = "auc",
    levels: int = 1,
    matching: Literal["gray", "orientation"] = "gray",
    soft: bool = True,
    approach: Approach | None = None,
) -> SparseRecognizer | SoftRecognizer:
    """Chapters 6 and 7 of the thesis, keeping the detector's response as in section 9.7.

    EM sees each image at a slightly random size, and choices are validated on the originals and on
    other sizes. That favours parts and shapes that do not depend on one object's exact pixels.

    Parameters
    ----------
    patch_sizes : the widths of the templates, in pixels after shrinking
    high_pass : the width in pixels of a filter that removes shading, if wanted
    max_side : images with a longer side shrink to this, here and in detection
    scales : detection searches copies of an image resized by these factors (3.3.2)
    strategy, criterion : as in `cm.select_parts`
    levels : parts come from so many levels of a pyramid, half an octave apart (9.4)
    matching : what is correlated: the gray levels, or the dominant orientation (9.7.2)
    soft : whether the model sees the responses, or only which of them pass a threshold
    approach : "A1", "A2" or "A3" detects in shape space instead, as in 9.7.1
    """
    require(background, "the method weber needs background images")
    require(components == 1, "the method weber has no mixtures: components must be 1")
    require(1 <= parts <= MAX_PARTS, f"the method weber takes 1 to {MAX_PARTS} parts, not {parts}")
    require(min(patch_sizes, default=0) >= 3, "patch_sizes must be at least 3")
    check_scales(scales)
    require(1 <= levels <= _MAX_LEVELS, f"levels must be from 1 to {_MAX_LEVELS}")
    require(matching in ("gray", "orientation"), "matching is 'gray' or 'orientation'")
    require(approach in (None, *get_args(Approach)), "approach is 'A1', 'A2' or 'A3'")
    require(not approach or parts >= 3, "a shape in shape space needs at least 3 parts")
    rng = np.random.default_rng(seed)
    gray = map_with_bar("Reading", lambda s: read_image(s, max_side).pixels, [*images, *background])
    positives, negatives = gray[: len(images)], gray[len(images) :]

    by_level = [
        _vocabulary([at_level(image, level) for image in positives], patch_sizes, high_pass, seed)
        for level in range(levels)
    ]
    vocabulary = tuple(template for own in by_level for template in own)
    require(
        len(vocabulary) >= parts,
        f"the images of the object have {len(vocabulary)} recurring patterns, too few for {parts}"
        f" parts: they are blank, or too small for patches of {min(patch_sizes)} pixels",
    )
    every = tuple(range(len(vocabulary)))
    detector = TemplateDetector(
        vocabulary,
        np.zeros(len(every)),
        every,
        _CANDIDATES,
        high_pass,
        tuple(level for level, own in enumerate(by_level) for _ in own),
        matching == "orientation",
        soft,
    )
    clutter = map_with_bar("Correlating the background", detector.peaks, negatives)
    detector = detector.with_thresholds(clutter, _CLUTTER_RATE)

    def detect(sizes: tuple[float, float]) -> Scenes:
        jobs = list(zip(positives, rng.uniform(*sizes, len(positives)), strict=True))
        return Scenes.concatenate(
            map_with_bar("Correlating", lambda job: detector(rescale(*job)), jobs)
        )

    sets = (
        detect(_TRAINING_SCALES),
        Scenes.concatenate([detect((1, 1)), detect(_VALIDATION_SCALES)]),
        detector.to_scenes(clutter, [image.shape for image in negatives]),
    )
    settings = criterion, _MIN_DISTANCE * max(patch_sizes), jax.random.key(seed)
    trials = Trials(*sets, parts, *settings, priors)
    if parts <= _SEARCHED_PARTS:
        best = search(trials, strategy, _SHORTLIST)
    else:
        smaller = Trials(*sets, _SEARCHED_PARTS, *settings, priors and priors.for_any_size())
        best = search(smaller, strategy, _SHORTLIST, trials)
    detector = replace(detector, chosen=best.types)
    recognizer = SparseRecognizer(
        "weber", max_side, *_calibrate(best), best.history, detector, best.model, tuple(scales)
    )
    return in_shape_space(recognizer, approach, positives, negatives) if approach else recognizer


def _vocabulary(
    images: list[np.ndarray], sizes: Sequence[int], high_pass: float | None, seed: int
) -> list[np.ndarray]:
    filtered = [correlation.high_pass(image, high_pass) for image in images]
    found = map_with_bar("Interest points", lambda image: forstner_points(image).points, images)
    templates: list[np.ndarray] = []
    for size in sizes:
        patches = np.concatenate(
            [patches_at(image, at, size) for image, at in zip(filtered, found, strict=True)]
        )
        least = round(_MIN_MEMBERS * len(images))
        templates.extend(cluster_patches(patches, _CLUSTERS, min_members=least, seed=seed))
    return templates


def _calibrate(trial: Trial) -> tuple[float, float]:
    """The line from log R to log odds, by logistic regression on the validation scenes."""
    log_ratios = np.append(trial.positive, trial.negative).astype(float)
    labels = np.arange(len(log_ratios)) < len(trial.positive)
    line = LogisticRegression(class_weight="balanced").fit(log_ratios[:, None], labels)
    # Even if nothing was learned, more evidence must rank higher, and none must not pass.
    slope = max(float(line.coef_[0, 0]), 1e-3)
    no_points = float(trial.model.presence.log_table()[0])
    return slope, min(float(line.intercept_[0]), -slope * no_points - 1)
