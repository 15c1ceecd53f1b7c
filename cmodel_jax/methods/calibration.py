"""Hold images out of training, and turn log R on them into log odds."""

import warnings
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int
from PIL import Image

from cmodel_jax.vision.duplicates import duplicate_groups

_HELD_OUT = 0.2
_FEWEST_GROUPS = 4
NONE_HELD_OUT = "too few distinct images to hold any out: probabilities may be too sure"
_CLUTTER_REACH = 3.5  # deviations


def hold_out(groups: Int[np.ndarray, "I"], rng: np.random.Generator) -> Bool[np.ndarray, "I"]:
    """About a fifth of the images, in whole groups. None, if there are too few groups."""
    sizes = np.bincount(groups)
    held, count, wanted = np.zeros(len(sizes), bool), 0, max(_HELD_OUT * len(groups), 2)
    for group in rng.permutation(len(sizes)) if len(sizes) >= _FEWEST_GROUPS else ():
        if count < wanted and count + sizes[group] <= 1.5 * wanted:
            held[group], count = True, count + int(sizes[group])
    return held[groups]


def set_aside(
    images: Sequence[np.ndarray], rng: np.random.Generator
) -> tuple[Bool[np.ndarray, "I"], Int[np.ndarray, "T"]]:
    """`hold_out` for gray images, with a warning if it can't, and one of each held-out shot."""
    groups = duplicate_groups([Image.fromarray(image) for image in images])
    held = hold_out(groups, rng)
    if not held.any():
        warnings.warn(NONE_HELD_OUT, stacklevel=2)
    return held, one_of_each(groups, held)


def one_of_each(groups: Int[np.ndarray, "I"], among: Bool[np.ndarray, "I"]) -> Int[np.ndarray, "G"]:
    """The first image of each group that lies `among` these."""
    return np.intersect1d(np.unique(groups, return_index=True)[1], np.flatnonzero(among))


def log_odds_line(positive: np.ndarray, negative: np.ndarray) -> tuple[float, float]:
    """The slope and intercept for even prior odds."""
    from sklearn.linear_model import LogisticRegression

    ratios = np.append(positive, negative)
    spread = np.sqrt((positive.var() + negative.var()) / 2) + 0.05 * ratios.std() + 1e-3
    labels = np.arange(len(ratios)) < len(positive)
    line = LogisticRegression(alpha=1 / 3, class_weight="balanced").fit(
        ratios[:, None] / spread, labels
    )
    # Even if nothing was learned, more evidence must rank higher.
    slope = max(float(line.coef_[0, 0]), 1e-3) / spread
    # New images of the object stray further than clutter does, so a wide gap is not split evenly.
    deviation = max(negative.std(), 0.1 * (positive.mean() - negative.mean()))
    past_clutter = max(negative.max(), negative.mean() + _CLUTTER_REACH * deviation)
    return float(slope), float(max(line.intercept_[0], -slope * past_clutter))


def line_after_joining(
    positive: np.ndarray, before: np.ndarray, after: np.ndarray, blank: float
) -> tuple[float, float]:
    """For a model that went on to learn from the held-out `positive` images, once they were scored.

    The held-out clutter is scored `before` and `after` that. `blank` is log R of an empty image.
    """
    drift = max((after - before).mean(), 0)  # what raised the clutter raised the object too
    slope, intercept = log_odds_line(positive + drift, after)
    return slope, float(min(intercept, -slope * blank - 1))
