"""Round regions, as the scale-invariant detectors find them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from cmodel_jax.vision.images import rescale

LEAST_RADIUS = 6.0  # pixels

# Regions overlap too much if they are nearer than this in radii, and in log radius.
_NEAR, _ALIKE = 0.6, 0.3
_INSIDE = 0.7  # radii, from a centre to the image's border
_SHORTLIST = 12  # candidates for each region that is wanted


class Regions(NamedTuple):
    points: Float[np.ndarray, "n 2"]  # (row, column)
    radii: Float[np.ndarray, "n"]
    strength: Float[np.ndarray, "n"]  # the response times the radius, since large ones are rare


def strongest(found: Sequence[Regions], count: int, shape: tuple[int, ...]) -> Regions:
    """Up to `count` regions, strongest first. Each suppresses the weaker ones that are like it."""
    none = Regions(np.zeros((0, 2)), np.zeros(0), np.zeros(0))
    points, radii, strength = map(np.concatenate, zip(none, *found, strict=True))
    room = np.minimum(points + 0.5, np.subtract(shape, 0.5) - points).min(1)
    order = np.argsort(-strength, kind="stable")
    order = order[(room >= _INSIDE * radii)[order]][: _SHORTLIST * count]
    rows, columns, sizes = np.array([*points[order].T, np.log(radii[order])], np.float32)
    free = np.ones(len(order), bool)
    kept: list[int] = []
    while len(kept) < count and free.any():
        kept.append(best := order[i := free.argmax()])
        distance = (rows - rows[i]) ** 2 + (columns - columns[i]) ** 2
        free &= (distance > np.float32(_NEAR * radii[best]) ** 2) | (abs(sizes - sizes[i]) > _ALIKE)
    return Regions(points[kept], radii[kept], strength[kept])


def local_maxima(values: Float[np.ndarray, "H W"], least: float) -> tuple[np.ndarray, ...]:
    """The rows and columns of the cells that pass `least`, and that no neighbour exceeds."""
    return np.nonzero((values > least) & (values == ndimage.maximum_filter(values, 3)))


def shrunk_copies(
    image: np.ndarray, first: float, steps: int, least_side: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Copies shrunk by `first` and then in `steps` an octave, with their pixels' size by axis."""
    octaves = math.log2(min(image.shape) / first / least_side)
    for level in range(math.floor(octaves * steps) + 1):
        copy = rescale(np.asarray(image, np.float32), 2 ** (-level / steps) / first)
        yield copy, np.divide(image.shape, copy.shape)
