"""The images that the dense method grows from, trains on and is judged by."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from scipy.ndimage import gaussian_gradient_magnitude

from cmodel_jax.errors import require
from cmodel_jax.methods.calibration import NONE_HELD_OUT, hold_out, one_of_each
from cmodel_jax.methods.dense.rounds import Survey
from cmodel_jax.methods.membership import BACKGROUND, TWINS
from cmodel_jax.progress import map_with_bar
from cmodel_jax.vision.collage import collage
from cmodel_jax.vision.dinov2 import Dinov2
from cmodel_jax.vision.duplicates import duplicate_groups
from cmodel_jax.vision.features import Features, OwnFeatures
from cmodel_jax.vision.gradients import Gradients
from cmodel_jax.vision.images import Source, evenly, read_image
from cmodel_jax.vision.pyramid import Pyramid

SMALLEST_SIDE = 16

_FEWEST_NEGATIVES = 10  # with fewer, collages stand in for them
_COLLAGES = 30, 150  # the fewest and the most that are made at a time
_TWINS = 60
_MEASURED, _EDGES, _DULLER = 40, 0.995, 1.3  # images, a quantile of their gradients, and a ratio


class Sets(NamedTuple):
    held: Bool[np.ndarray, "I"]  # of the images of the object
    seen: list[Pyramid]  # the others
    growing: list[Pyramid]  # one of each shot, since copies would agree on everything in it
    tested: Int[np.ndarray, "T"]  # likewise, of those held out
    plain: list[Pyramid]  # clutter to train against
    checked: list[Pyramid]  # and to calibrate on
    chance: list[Pyramid]  # one of each shot among those, or twins upside down
    against: str  # which of those
    has_collages: bool  # as clutter, for want of a background that is hard to tell apart

    @classmethod
    def of(
        cls, positives: list[Pyramid], negatives: list[Pyramid], rng: np.random.Generator
    ) -> "Sets":
        groups = duplicate_groups([each.image for each in positives])
        held = hold_out(groups, rng)
        seen, unseen = _split(positives, held)
        negatives = [each for each in negatives if not _is_blank(each)]
        if is_scarce := len(negatives) < _FEWEST_NEGATIVES:
            plain, checked, against = negatives, list[Pyramid](), TWINS
            chance = [positives[i].upside_down() for i in np.argsort(~held)[:_TWINS]]
        else:
            alike = duplicate_groups([each.image for each in negatives])
            held_negatives = hold_out(alike, rng)
            plain, checked = _split(negatives, held_negatives)
            chance = [negatives[i] for i in one_of_each(alike, held_negatives)] or checked
            against = BACKGROUND
        if unseen is seen or checked is plain:
            warnings.warn(NONE_HELD_OUT, stacklevel=4)
        tested = one_of_each(groups, held & (checked is not plain))
        if has_collages := is_scarce or _is_duller(negatives, positives):
            plain, checked = (
                plain + _collages(seen, None, rng),
                checked + _collages(unseen, None, rng),
            )
        distinct = one_of_each(groups, ~held)
        growing = [positives[i] for i in distinct] if len(distinct) >= 6 else seen
        return cls(held, seen, growing, tested, plain, checked, chance, against, has_collages)

    @property
    def blank(self) -> Pyramid:
        return Pyramid(np.zeros(self.seen[0].shape), self.seen[0].features)

    def negatives(self, survey: Survey, rng: np.random.Generator) -> list[Pyramid]:
        """With collages, these include the images with what the survey found buried."""
        if not self.has_collages:
            return [*self.plain, self.blank]
        boxes = dict(zip(survey.images, (hit.corners for hit in survey.hits), strict=True))
        return [*self.plain, self.blank, *_collages(self.seen, [*map(boxes.get, self.seen)], rng)]


def read_pyramids(images: Sequence[Source], features: Any, max_side: int) -> list[Pyramid]:
    require(max_side >= SMALLEST_SIDE, f"max_side must be at least {SMALLEST_SIDE}")
    extractor = _extractor(features)
    return map_with_bar(
        "Reading", lambda source: Pyramid(read_image(source, max_side).pixels, extractor), images
    )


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


def finest_zoom(images: Sequence[Pyramid]) -> float:
    """Small images are enlarged, and large ones shrunk for features that are costly."""
    shortest, longest = np.median([np.sort(image.shape) for image in images], 0)
    require(
        shortest >= SMALLEST_SIDE,
        f"the images of the object are too small: their sides need {SMALLEST_SIDE} pixels",
    )
    require(2 * sum(map(_is_blank, images)) < len(images), "the images of the object are blank")
    if images[0].features.is_cheap:
        return float(np.clip(160 / longest, 1, 1.5))
    return float(np.clip(280 / longest, 0.875, 2))


def _collages(images: list[Pyramid], boxes: list | None, rng: np.random.Generator) -> list[Pyramid]:
    """A few images serve several times each."""
    chosen = np.resize(rng.permutation(len(images)), np.clip(len(images), *_COLLAGES))
    made = (collage(images[i].image, rng, boxes[i] if boxes else None) for i in chosen)
    return [Pyramid(pixels, images[0].features) for pixels in made]


def _is_duller(negatives: list[Pyramid], positives: list[Pyramid]) -> bool:
    """Whether any strong edge would tell them apart, so that refinement would learn no more."""

    def strong_edges(images: list[Pyramid]) -> list[float]:
        pixels = (np.asarray(each.image, np.float32) for each in evenly(images, _MEASURED))
        return [np.quantile(gaussian_gradient_magnitude(each, 1), _EDGES) for each in pixels]

    usual, boldest = np.median(strong_edges(positives)), np.quantile(strong_edges(negatives), 0.9)
    return bool(usual > _DULLER * boldest)


def _is_blank(image: Pyramid) -> bool:
    return image.image.getbbox() is None


def _split(images: list[Pyramid], held: np.ndarray) -> tuple[list[Pyramid], list[Pyramid]]:
    """Those for training, and those for calibration, which are the same if none is held out."""
    seen, unseen = ([images[i] for i in np.flatnonzero(side)] for side in (~held, held))
    return seen, unseen or seen
