"""Weber's method: a vocabulary of patches, correlation, and a search for the best few parts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import numpy as np
from scipy.special import logsumexp

from cmodel_jax.errors import require
from cmodel_jax.learning.em import CHUNK
from cmodel_jax.learning.selection import Strategy, refitted_together, search
from cmodel_jax.learning.trials import Criterion, Trial, Trials
from cmodel_jax.methods.calibration import line_after_joining, set_aside
from cmodel_jax.methods.kinds import kinds
from cmodel_jax.methods.membership import Attempt, learn_from_members
from cmodel_jax.methods.shape_space import in_shape_space
from cmodel_jax.progress import map_with_bar
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.mixed import merge
from cmodel_jax.recognizers.poses import check_scales
from cmodel_jax.recognizers.soft import Approach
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
) -> Recognizer:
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
    require(1 <= parts <= MAX_PARTS, f"the method weber takes 1 to {MAX_PARTS} parts, not {parts}")
    require(min(patch_sizes, default=0) >= 3, "patch_sizes must be at least 3")
    check_scales(scales)
    require(1 <= levels <= _MAX_LEVELS, f"levels must be from 1 to {_MAX_LEVELS}")
    require(matching in ("gray", "orientation"), "matching is 'gray' or 'orientation'")
    require(approach in (None, *get_args(Approach)), "approach is 'A1', 'A2' or 'A3'")
    require(not approach or parts >= 3, "a shape in shape space needs at least 3 parts")
    rng = np.random.default_rng(seed)
    gray = map_with_bar("Reading", lambda s: read_image(s, max_side).pixels, [*images, *background])
    positives, others = gray[: len(images)], gray[len(images) :]
    (held, tested), (held_others, checked) = (set_aside(each, rng) for each in (positives, others))
    seen, negatives = list(compress(positives, ~held)), list(compress(others, ~held_others))

    by_level = [
        _vocabulary([at_level(image, level) for image in seen], patch_sizes, high_pass, seed)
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
    trials = smaller = Trials(*sets, parts, *settings, priors)
    if parts > _SEARCHED_PARTS:
        smaller = Trials(*sets, _SEARCHED_PARTS, *settings, priors and priors.for_any_size())

    def chosen(own: np.ndarray) -> Trial:
        some = np.flatnonzero(own & ~held if (own & ~held).any() else own)
        rows = some, np.append(some, some + len(positives))
        return search(smaller.among(*rows), strategy, _SHORTLIST, trials.among(*rows))

    def assembled(best: list[Trial], among: Any) -> list[SparseRecognizer]:
        """Their scores are log R."""
        if len(best) > 1:
            best = refitted_together(best, sets[0][among], sets[2], priors)
        common = "weber", max_side, 1.0, 0.0
        return [
            SparseRecognizer(
                *common,
                b.history,
                replace(detector, chosen=b.types),
                jax.device_put(b.model),
                tuple(scales),
            )
            for b in best
        ]

    unseen = [others[i] for i in checked] or others

    def attempt(groups: np.ndarray) -> Attempt[tuple]:
        best = list(map(chosen, groups))
        members = assembled(best, groups.any(0) & ~held)
        own = [np.array([each.score(side) for each in members]) for side in (positives, unseen)]
        scores, clutter = (logsumexp(side, 0) for side in own)
        return Attempt((groups, best, own), scores, clutter[: len(checked)])

    first_groups = kinds(images, background, components, seed)
    (groups, best, before), told = learn_from_members(attempt, first_groups, tested)

    # Once they are scored, EM learns from the held-out images of the object too.
    best = [
        trials.among(*[np.flatnonzero(own)] * 2)([b.types], b, CHUNK)[0]
        for b, own in zip(best, groups, strict=True)
    ]
    finished: list[Recognizer] = []
    for member, own, *scores in zip(assembled(best, groups.any(0)), groups, *before, strict=True):
        judged = scores[0][own & held if (own & held).any() else own]
        blank = float(member.model.presence.log_table()[0])
        slope, intercept = line_after_joining(judged, scores[1], member.score(unseen), blank)
        member = replace(member, slope=slope, intercept=intercept)
        own_images = list(compress(positives, own))
        finished.append(
            in_shape_space(member, approach, own_images, others) if approach else member
        )
    return replace(merge(finished) if len(finished) > 1 else finished[0], report=told)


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
