"""Carry Weber's parts and shape over to soft detection in shape space (section 9.7.1)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from cmodel_jax.errors import require
from cmodel_jax.methods.calibration import log_odds_line
from cmodel_jax.model.offset_normal import OffsetNormalShape
from cmodel_jax.progress import map_with_bar
from cmodel_jax.recognizers.soft import Approach, SoftRecognizer
from cmodel_jax.recognizers.sparse import SparseRecognizer

_WEIGHTS = (0.003, 1.0)  # the least and the greatest
_FIRST_WEIGHT = 0.05
_SIZES = (0.65, 1.5)


def in_shape_space(
    recognizer: SparseRecognizer,
    approach: Approach,
    images: Sequence[np.ndarray],
    background: Sequence[np.ndarray],
) -> SoftRecognizer:
    """The images are gray and span [0, 1]. The weight is Fisher's, on what A1 finds in them."""
    figure: Any = recognizer.model.shape
    shape = OffsetNormalShape(figure.mean, figure.cov, _SIZES)
    common = recognizer.method, recognizer.max_side, 1, 0, recognizer.history, recognizer.detector
    soft = SoftRecognizer(*common, shape, _FIRST_WEIGHT, "A1")
    found = [map_with_bar("Weighing", soft.match, side) for side in (images, background)]
    terms = [np.array([match[1:] for match in side if match]) for side in found]
    require(min(map(len, terms)) > 1, "the parts respond in too few images to be weighed")
    soft = replace(soft, weight=float(np.clip(fisher_weight(*terms), *_WEIGHTS)), approach=approach)
    found = [map_with_bar("Calibrating", soft.match, side) for side in (images, background)]
    slope, intercept = log_odds_line(*(np.array([*map(soft.goodness, side)]) for side in found))
    return replace(soft, slope=slope, intercept=min(intercept, -1))  # a blank must not pass


def fisher_weight(positive: Float[np.ndarray, "n 2"], negative: Float[np.ndarray, "m 2"]) -> float:
    """The shape's weight on Fisher's discriminant, from rows of (responses, shape)."""
    scatter = np.cov(positive.T) + np.cov(negative.T)
    responses, shape = np.linalg.lstsq(scatter, positive.mean(0) - negative.mean(0))[0]
    return float(shape / responses) if responses > 0 else np.inf
