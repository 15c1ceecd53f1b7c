"""The dominant local orientation, which lighting changes less than gray levels (9.7.2)."""

import numpy as np
from jaxtyping import Float
from skimage import feature

_SIGMA = 0.8
_NOISE = 0.01  # of the tensor, in an image that spans [0, 1]


def orientation_field(image: np.ndarray, noise: float = _NOISE) -> Float[np.ndarray, "H W 2"]:
    """The cosine and sine of twice the angle, fading to zero where no orientation dominates."""
    framed = np.pad(np.asarray(image, np.float32), 1, "edge")
    tensor = feature.structure_tensor(framed, _SIGMA, mode="nearest")
    down, mixed, across = (a[1:-1, 1:-1] for a in tensor)
    return np.stack([down - across, 2 * mixed], 2) / (down + across + noise)[..., None]


def orientation_filters(templates: Float[np.ndarray, "V s s"]) -> Float[np.ndarray, "V s s 2"]:
    """Their product with a field is a weighted mean cosine of twice the difference in angle."""
    fields = np.array([orientation_field(each, 4 * each.var() + 1e-12) for each in templates])
    return fields / (
        np.linalg.norm(fields, axis=3, keepdims=True).sum((1, 2), keepdims=True) + 1e-9
    )
