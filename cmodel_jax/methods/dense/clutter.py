"""The Gaussian that patches of clutter follow."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from cmodel_jax.model.dense import in_blocks
from cmodel_jax.parallel import thread_map
from cmodel_jax.vision.pyramid import Pyramid

_IMAGES = 100
_SAMPLES = 8000  # patches
_PATCH_NUMBERS = 600  # a patch holds about this many at most, unless one cell has more
_RIDGE = 0.2  # of the mean variance


class Clutter(NamedTuple):
    mean: Float[np.ndarray, "C"]
    side: int  # of a patch, in blocks
    whitening: dict[int, Float[np.ndarray, "S*S*C S*S*C"]]  # for each block size


def measure(images: Sequence[Pyramid], finest: float, rng: np.random.Generator) -> Clutter:
    zoom = finest * (0.8 if images[0].features.is_cheap else 1)
    chosen = [images[i] for i in rng.permutation(len(images))[:_IMAGES].tolist()]
    levels, features = (
        list(thread_map(lambda image: image.level(image.zooms(zoom)[0]), chosen)),
        images[0].features,
    )
    mean = np.mean([level.mean((0, 1)) for level in levels], 0)
    mean = (mean + mean[features.mirrored_channels(len(mean))]) / 2
    side = next((s for s in (5, 3) if s * s * len(mean) <= _PATCH_NUMBERS), 1)
    matrices = {}
    for block in (1, 2, 4) if features.cell < 8 else (1, 2):
        maps = [coarse(level - mean, block) for level in levels]
        # Large patches are few in an image, so their covariance is less certain.
        matrices[block] = whitening(maps, side, _RIDGE * (4 if block > 2 else 1), rng)
    return Clutter(mean, side, matrices)


def coarse(cells: np.ndarray, block: int) -> np.ndarray:
    """`in_blocks`, with at least one block."""
    short = [(0, max(block - side, 0)) for side in cells.shape[:2]]
    return in_blocks(np.pad(cells, [*short, (0, 0)]), block)


def patches(cells: np.ndarray, side: int) -> Float[np.ndarray, "H W side side C"]:
    """A view of the patch about each cell."""
    margin = side // 2, (side - 1) // 2
    padded = np.pad(cells, (margin, margin, (0, 0)))
    return sliding_window_view(padded, (side, side), (0, 1)).transpose(0, 1, 3, 4, 2)


def whitening(
    maps: Sequence[np.ndarray], side: int, ridge: float, rng: np.random.Generator
) -> np.ndarray:
    """Its columns are the patches' principal axes, the largest first, each over its deviation."""
    count = -(-_SAMPLES // len(maps))
    drawn = [patches(m, side)[tuple(rng.integers(m.shape[:2], size=(count, 2)).T)] for m in maps]
    samples = np.concatenate(drawn).reshape(count * len(maps), -1)
    variances, axes = np.linalg.eigh((samples.T @ samples).astype(float) / len(samples))
    return (axes / np.sqrt(variances + ridge * variances.mean() + 1e-12))[:, ::-1].astype("f")
