"""Find shots that are nearly the same picture."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int
from PIL import Image
from scipy import sparse
from scipy.ndimage import gaussian_filter
from scipy.sparse.csgraph import connected_components

_SIDE = 24
_ROWS = 512  # images that are compared with the rest at a time
_ALIKE = 0.8  # correlation of thumbnails without their shading


def duplicate_groups(images: Sequence[Image.Image]) -> Int[np.ndarray, "I"]:
    """A number for each image, shared with its resized, retouched, shifted or mirrored copies."""
    small = np.array([image.resize((_SIDE, _SIDE), Image.Resampling.BOX) for image in images], "f")
    detail = gaussian_filter(small, (0, 0.7, 0.7)) - gaussian_filter(small, (0, 2, 2))
    detail /= np.linalg.norm(detail, axis=(1, 2), keepdims=True) + 1e-3
    flat, mirrored = (each.reshape(len(images), -1) for each in (detail, detail[..., ::-1]))

    def links(some: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((some @ flat.T > _ALIKE) | (some @ mirrored.T > _ALIKE))

    alike = sparse.vstack([links(flat[i : i + _ROWS]) for i in range(0, len(flat), _ROWS)])
    return connected_components(alike, directed=False)[1]
