"""Categories from images with no labels and no background set (sections 7.9 and 10.2.2)."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from cmodel_jax.errors import require
from cmodel_jax.methods import dense
from cmodel_jax.methods.dense.candidates import FEWEST_WITNESSES, Candidate, Prospector
from cmodel_jax.methods.dense.recipe import MAX_SIDE
from cmodel_jax.methods.dense.sets import read_pyramids
from cmodel_jax.methods.outlines import with_outlines
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.report import Report
from cmodel_jax.vision.images import Source, list_images
from cmodel_jax.vision.pyramid import Pyramid

FEWEST_IMAGES = 3 * FEWEST_WITNESSES

_MOST_CANDIDATES = 20
_KINSHIP = 0.3  # of the way from other images to a candidate's own
_FEWEST_OTHERS = 10
_MOST_IMAGES, _MOST_OTHERS, _TWINS = 400, 120, 60  # that a category's model is trained on


class Category(NamedTuple):
    recognizer: Recognizer
    images: list[Source]  # the clearest first
    indices: Int[np.ndarray, "M"]  # of those among the images given
    p_value: float


class Discovery(NamedTuple):
    categories: list[Category]  # the largest first
    left_out: list[Source]
    labels: Int[np.ndarray, "I"]  # each image's category, or -1

    @property
    def verdict(self) -> str:
        count, total = len(self.categories), len(self.labels)
        if not count:
            return f"Nothing was learned: held-out images bear out no category in these {total}."
        kind = "category holds" if count == 1 else "categories hold"
        return f"{count} {kind} {total - len(self.left_out)} of the {total} images."


def discover(
    images: Any, *, seed: int = 0, features: Any = "gradients", max_side: int = MAX_SIDE
) -> Discovery:
    """Find the objects that recur in some of the images, and learn a dense model of each.

    `images` and the options are as in `cm.learn`. An image goes to one category at most.
    """
    sources, rng = list_images(images), np.random.default_rng(seed)
    enough = len(sources) >= FEWEST_IMAGES
    require(enough, f"discovery needs at least {FEWEST_IMAGES} images, not {len(sources)}")
    pyramids = read_pyramids(sources, features, max_side)
    found = list(itertools.islice(Prospector(pyramids, rng).candidates(), _MOST_CANDIDATES))
    families = _families(found)
    recognizers = [_model(pyramids, own, found, rng, max_side) for own in families]

    # A last row of even odds takes the images that no model claims.
    scores = np.array([*(each.score(sources) for each in recognizers), np.zeros(len(sources))])
    winners, labels = scores.argmax(0), np.full(len(sources), -1)
    categories: list[Category] = []
    for k in sorted(set(winners) - {len(families)}, key=lambda k: -np.sum(winners == k)):
        indices = np.array(sorted(np.flatnonzero(winners == k), key=lambda i: -scores[k, i]))
        own, witnesses = [sources[i] for i in indices], max(c.witnesses for c in families[k])
        holds = softmax(scores, 0)[k].astype(np.float32)
        report = Report(holds, 0.5**witnesses, witnesses, "any of them turned upside down")
        recognizer = with_outlines(replace(recognizers[k], report=report), own)
        labels[indices] = len(categories)
        categories.append(Category(recognizer, own, indices, 0.5**witnesses))
    return Discovery(categories, [sources[i] for i in np.flatnonzero(labels < 0)], labels)


def _families(found: list[Candidate]) -> list[list[Candidate]]:
    """Candidates that think well of each other's members are views of one object."""

    def regard(one: Candidate, other: Candidate) -> float:
        if one.is_apart_from(other) and other.is_apart_from(one):
            return 0.0
        theirs = np.median(one.log_ratios[other.members])
        return (theirs - _usual_of_others(one, one.members | other.members)) / one.lead

    table = np.reshape(
        [regard(*pair) for pair in itertools.product(found, found)], [len(found)] * 2
    )
    count, numbers = connected_components((table + table.T) / 2 > _KINSHIP)
    return [list(itertools.compress(found, numbers == k)) for k in range(count)]


def _usual_of_others(candidate: Candidate, members: Bool[np.ndarray, "I"]) -> float:
    others = candidate.log_ratios[~members]
    return float(np.median(others)) if len(others) >= _FEWEST_OTHERS else candidate.chance


def _model(
    images: list[Pyramid],
    family: list[Candidate],
    found: list[Candidate],
    rng: np.random.Generator,
    max_side: int,
) -> Recognizer:
    """Trained against twins, other categories, and the images that are clearly not its own."""
    members, claimed = (np.any([each.members for each in some], 0) for some in (family, found))
    likeness = np.max(
        [(c.log_ratios - c.chance) / c.lead for c in family],
        0,
    )
    others = ~members & (claimed | (likeness < _KINSHIP))

    def sample(among: np.ndarray, most: int) -> list[Pyramid]:
        return [images[i] for i in rng.permutation(np.flatnonzero(among))[:most]]

    twins = [image.upside_down() for image in sample(np.ones(len(images)), _TWINS)]
    sides = sample(members, _MOST_IMAGES), sample(others, _MOST_OTHERS) + twins
    pixels = ([np.asarray(each.image) for each in side] for side in sides)
    return dense.learn(
        *pixels, seed=int(rng.integers(2**31)), features=images[0].features, max_side=max_side
    )
