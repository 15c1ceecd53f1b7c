"""Where a mixture of the sparse methods starts: the images, sorted by the dense method's views."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from cmodel_jax.errors import require
from cmodel_jax.methods import dense
from cmodel_jax.vision.images import Source

_STEPS = 40
_FEWEST = 5


def kinds(
    images: Sequence[Source], background: Sequence[Source], count: int, seed: int
) -> Bool[np.ndarray, "K I"]:
    """Each kind has its clearest few images, even if they are more like another."""
    if count == 1:
        return np.ones((1, len(images)), bool)
    enough = len(images) >= _FEWEST * count
    require(enough, f"{count} components need at least {_FEWEST * count} images")
    sorter = dense.learn(images, background, seed=seed, components=count, steps=_STEPS)
    shares = sorter.assign(images).responsibilities.T
    return (shares == shares.max(0)) | (shares >= np.sort(shares, 1)[:, -_FEWEST, None])
