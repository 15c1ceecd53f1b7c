"""Pieces of outline: chains of Canny's edges, cut so that none turns by more than a right angle."""

import numpy as np
from scipy import ndimage
from skimage import feature

from cmodel_jax.vision.regions import LEAST_RADIUS, Regions, shrunk_copies, strongest

_SIGMA = 1.2
_RADII = (3, 12)  # in the pixels of one copy: other curves belong to another
_SECTORS = 8  # of direction, each overlapping half of the next
_IN_ONE_SECTOR = np.pad(np.ones((1, 3, 3)), ((1, 1), (0, 0), (0, 0)))


def curves(image: np.ndarray, count: int = 150) -> Regions:
    """Find up to `count` curves in a gray image that spans [0, 1].

    A curve's region is centred on its centroid, and reaches about to its ends.
    """
    found = []
    for copy, pitch in shrunk_copies(image, LEAST_RADIUS / _RADII[0], 2, 4 * _RADII[0]):
        edges = feature.canny(copy, _SIGMA, 0.04, 0.1, mode="nearest")
        down, across = (ndimage.gaussian_filter(copy, _SIGMA, order) for order in ((1, 0), (0, 1)))
        turns = np.arctan2(down, across) * _SECTORS / (2 * np.pi)
        inside = edges & ((turns - np.arange(_SECTORS)[:, None, None]) % _SECTORS < 2)
        labels = ndimage.label(inside, _IN_ONE_SECTOR)[0]
        chain, at = labels[inside] - 1, np.nonzero(inside)[1:]
        length = np.bincount(chain)
        row, column, square, contrast = (
            np.bincount(chain, values) / length
            for values in (*at, at[0] ** 2 + at[1] ** 2, np.hypot(down, across)[at])
        )
        radii = np.sqrt(3 * (square - row**2 - column**2).clip(0))  # exact for a straight line
        fits = (radii >= _RADII[0]) & (radii < _RADII[1])
        centres, radii = (np.stack([row, column], 1) + 0.5) * pitch - 0.5, radii * pitch.mean()
        found.append(Regions(centres[fits], radii[fits], (contrast * radii)[fits]))
    return strongest(found, count, image.shape)
