"""Harris's corners, at every scale."""

import numpy as np
from scipy import ndimage
from skimage import feature

from cmodel_jax.vision.regions import LEAST_RADIUS, Regions, local_maxima, shrunk_copies, strongest

_RADIUS = 4  # of a region, in the pixels of the copy in which it is a corner
_LEAST_RESPONSE = 1e-5


def harris(image: np.ndarray, count: int = 150) -> Regions:
    """Find up to `count` corners in a gray image that spans [0, 1], each at its strongest scale."""
    found = []
    for copy, pitch in shrunk_copies(image, LEAST_RADIUS / _RADIUS, 3, 2 * _RADIUS):
        # The frame keeps the image's own corners from counting.
        framed = np.pad(ndimage.gaussian_filter(copy, 0.7), _RADIUS, "edge")
        response = feature.corner_harris(framed, k=0.04, sigma=1.2)[
            _RADIUS:-_RADIUS, _RADIUS:-_RADIUS
        ]
        at = local_maxima(response, _LEAST_RESPONSE)
        radii = np.full(len(at[0]), _RADIUS * pitch.mean())
        contrast = response[at] ** 0.25
        found.append(Regions((np.transpose(at) + 0.5) * pitch - 0.5, radii, contrast * radii))
    return strongest(found, count, image.shape)
