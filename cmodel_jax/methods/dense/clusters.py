"""Sort roughly aligned images into kinds, by how well their patches match nearby."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from cmodel_jax.methods.dense.clutter import Clutter, patches
from cmodel_jax.methods.dense.seeds import FAINT
from cmodel_jax.parallel import thread_map
from cmodel_jax.recognizers.search import landmark_stride, window
from cmodel_jax.vision.pyramid import Place, Pyramid

_DIMENSIONS = 128
_NEIGHBOURS = 0.5  # of an even cluster's size


def clusters(
    images: Sequence[Pyramid],
    places: Sequence[Place],
    extent: np.ndarray,
    clutter: Clutter,
    count: int,
) -> Int[np.ndarray, "I"]:
    """A number below `count` for each image, from the box of `extent` cells about its place."""
    from sklearn.cluster import spectral_clustering

    alike = _similarities(images, places, np.ceil(extent / 2).astype(int) * 2, clutter)
    # Some images, such as those on plain ground, resemble all the others.
    usual = np.nanmean(alike, 1) + 1e-9
    alike /= np.sqrt(np.outer(usual, usual))
    alike = np.nan_to_num(alike - np.nanmean(alike, 0), nan=-np.inf)
    nearest = max(int(_NEIGHBOURS * len(images) / count), 1)
    links = alike >= np.sort(alike, 1)[:, -nearest, None]
    return spectral_clustering(0.01 + links + links.T, n_clusters=count, random_state=0)


def _similarities(
    images: Sequence[Pyramid], places: Sequence[Place], size: np.ndarray, clutter: Clutter
) -> Float[np.ndarray, "I I"]:
    """Each patch of one image takes its best match nearby in the other, or in its mirror image."""

    def described(image: Pyramid, place: Place) -> np.ndarray:
        cells = patches(window(image, place, size, clutter.mean).cells, clutter.side)
        white = cells.reshape(*size, -1) @ clutter.whitening[1][:, :_DIMENSIONS]
        return white / np.sqrt((white**2).sum(2, keepdims=True) + FAINT)

    flipped = [place._replace(mirrored=not place.mirrored) for place in places]
    both = np.stack(
        list(
            thread_map(
                lambda pair: described(*pair), zip([*images] * 2, [*places, *flipped], strict=True)
            )
        ),
        2,
    )
    count, reach = len(images), landmark_stride(images[0].features)
    total = np.zeros((2 * count, count))
    for row in range(0, size[0], reach):
        for column in range(0, size[1], reach):
            near = both[max(row - reach, 0) : row + reach + 1]
            near = near[:, max(column - reach, 0) : column + reach + 1]
            total += (near @ both[row, column, :count].T).max((0, 1)).clip(0) ** 2
    better = total.reshape(2, count, count).max(0)
    return np.where(np.eye(count), np.nan, better + better.T)
