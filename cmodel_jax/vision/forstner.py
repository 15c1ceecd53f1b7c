"""Förstner's interest operator: corners and the centres of circular patterns."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage
from skimage.feature import corner_foerstner

_COUNT, _SIGMA = 150, 1.5
_MIN_ROUNDNESS = 0.3
_MIN_STRENGTH = 1e-3  # for an image that spans [0, 1]


class InterestPoints(NamedTuple):
    points: Float[np.ndarray, "n 2"]  # (row, column), strongest first
    is_circle: Bool[np.ndarray, "n"]


def forstner_points(image: np.ndarray) -> InterestPoints:
    """Find the strongest points in a gray image that spans [0, 1].

    In each window with a small, round error ellipse, a corner is the point nearest to all the edge
    lines, and a circle's centre the point nearest to all the gradient lines. The better fit wins.
    """
    radius = round(2 * _SIGMA)
    if min(image.shape) <= 2 * radius + 2:
        return InterestPoints(np.zeros((0, 2)), np.zeros(0, bool))
    image = np.asarray(image, float)
    strength, roundness = corner_foerstner(image, _SIGMA)
    strength *= (roundness > _MIN_ROUNDNESS) & (strength > _MIN_STRENGTH)
    # A slight ramp breaks ties, so that a plateau gives one point.
    strength *= 1 + 1e-9 * np.linspace(1, 0, strength.size).reshape(strength.shape)
    is_peak = (strength > 0) & (strength == ndimage.maximum_filter(strength, 5))
    border = radius + 2  # beyond it, the filters see no padding
    centres = np.argwhere(is_peak[border:-border, border:-border]) + border
    centres = centres[np.argsort(-strength[tuple(centres.T)], kind="stable")[:_COUNT]]

    offsets = np.indices((2 * radius + 1,) * 2).reshape(2, -1).T - radius
    rows, columns = np.moveaxis(centres[:, None] + offsets, 2, 0)
    gradient = np.stack([ndimage.sobel(image, axis)[rows, columns] for axis in (0, 1)], 2)
    corner, corner_misfit = _nearest_to_lines(offsets, gradient)
    circle, circle_misfit = _nearest_to_lines(offsets, gradient[..., ::-1] * [1, -1])
    is_circle = circle_misfit < corner_misfit
    shift = np.where(is_circle[:, None], circle, corner).clip(-radius, radius)
    return InterestPoints(centres + shift, is_circle)


def _nearest_to_lines(
    through: Float[np.ndarray, "k 2"], normals: Float[np.ndarray, "n k 2"]
) -> tuple[Float[np.ndarray, "n 2"], Float[np.ndarray, "n"]]:
    """The least-squares meeting point of each set of lines, and its squared misfit."""
    distances = (normals * through).sum(2, keepdims=True)
    point = np.linalg.solve(normals.mT @ normals + 1e-9 * np.eye(2), normals.mT @ distances)
    return point[..., 0], ((normals @ point - distances) ** 2).sum((1, 2))
