"""Normalised correlation with a whole vocabulary at once, and the peaks of its maps."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy import ndimage

from cmodel_jax.inference.xla import einsum, stage, wide_jit
from cmodel_jax.vision.orientation import orientation_field, orientation_filters

# Patches with less contrast than this, in an image that spans [0, 1], correlate weakly.
CONTRAST_FLOOR = 0.01

_CELL = 4  # a cell of this many pixels a side holds one peak at most
_BUCKET = 72  # maps are padded to multiples of this, so that few sizes are compiled
_BLOCK = 3 * _BUCKET  # wider maps are made in pieces, which stay in the cache
_STRIP = 24
_RESOLUTION = 2**20


class Peaks(NamedTuple):
    """The strongest peaks of each template, best first. Unused places have a response of -1."""

    points: Int[np.ndarray, "V count 2"]
    response: Float[np.ndarray, "V count"]


def high_pass(image: np.ndarray, sigma: float | None) -> np.ndarray:
    """A difference of Gaussians, which removes shading broader than `sigma` pixels, if given."""
    if not sigma:
        return image
    return ndimage.gaussian_filter(image, sigma / 8) - ndimage.gaussian_filter(image, sigma)


def normalize(patches: Float[np.ndarray, "n h w"]) -> Float[np.ndarray, "n h w"]:
    """Give each patch zero mean and unit norm. A flat patch becomes zero."""
    centred = patches - patches.mean((1, 2), keepdims=True)
    return centred / np.maximum(np.sqrt((centred**2).sum((1, 2), keepdims=True)), 1e-5)


def correlate(
    image: np.ndarray,
    templates: Float[np.ndarray, "V s s"],
    floor: float = CONTRAST_FLOOR,
    by_orientation: bool = False,
) -> Float[np.ndarray, "H-s+1 W-s+1 V"]:
    """The correlation, in [-1, 1], of each template with the patch at each top-left corner.

    `floor` is a standard deviation that is added in quadrature to each patch's own.
    `by_orientation` compares the dominant local orientations instead of the gray levels.
    """
    padded, filters, (height, width) = _prepare(image, templates, by_orientation)
    if height <= _BLOCK and width <= _BLOCK:
        return np.asarray(_correlate(padded, filters, floor))[:height, :width]
    maps, side = np.empty((height, width, len(templates)), np.float32), templates.shape[1]
    for top, left in itertools.product(range(0, height, _BUCKET), range(0, width, _BLOCK)):
        block = padded[top : top + _BUCKET + side - 1, left : left + _BLOCK + side - 1]
        own = maps[top : top + _BUCKET, left : left + _BLOCK]
        own[:] = np.asarray(_correlate(block, filters, floor))[: len(own), : own.shape[1]]
    return maps


def find_peaks(
    image: np.ndarray,
    templates: Float[np.ndarray, "V s s"],
    count: int,
    separation: float,
    by_orientation: bool = False,
) -> Peaks:
    """Centres of each template's best positive local maxima, at least `separation` apart."""
    padded, filters, valid = _prepare(image, templates, by_orientation)
    corners, response = _find_peaks(padded, filters, valid, separation, count=count)
    return Peaks(np.asarray(corners) + templates.shape[1] // 2, np.asarray(response))


def _prepare(
    image: np.ndarray, templates: np.ndarray, by_orientation: bool
) -> tuple[np.ndarray, ...]:
    """The padded image, the filters for it, and the shape of the true part of its maps."""
    size, (height, width) = templates.shape[1], image.shape
    valid = np.maximum(np.array(image.shape) - size + 1, 0)
    values = orientation_field(image) if by_orientation else image
    sides = np.maximum(-(-valid // _BUCKET), 1) * _BUCKET + size - 1
    padded = np.zeros((*sides, *values.shape[2:]), np.float32)
    padded[:height, :width] = values
    return padded, (orientation_filters if by_orientation else normalize)(templates), valid


def _by_strips(function: Callable[[Array, Array], Array], image: Array, overlap: int) -> Array:
    """Join `function(rows, first row)` over strips, each small enough to stay in the cache."""

    def one(top: Array) -> Array:
        return function(jax.lax.dynamic_slice_in_dim(image, top, _STRIP + overlap), top)

    strips = jax.lax.map(one, jnp.arange(0, len(image) - overlap, _STRIP))
    return strips.reshape(-1, *strips.shape[2:])


def _correlate_strip(image: Array, templates: Array, floor: float) -> Float[Array, "H W V"]:
    size = templates.shape[1]
    height, width = (side - size + 1 for side in image.shape[:2])

    @stage
    def unfold(image: Array) -> Float[Array, "s*s H W"]:
        return jnp.stack([image[:, c : c + width] for c in range(size)])

    @stage
    def centre(columns: Array) -> Float[Array, "s s H W"]:
        # Running sums of squares would lose float32's digits, so each patch is centred first.
        row_means = columns.mean(0)
        mean = sum(row_means[r : r + height] for r in range(size)) / size
        return jnp.stack([columns[:, r : r + height] for r in range(size)]) - mean

    if image.ndim == 3:  # orientations, which need no normalising
        columns = unfold(image).transpose(0, 3, 1, 2)
        fields = stage(lambda a: jnp.stack([a[:, :, r : r + height] for r in range(size)]))(columns)
        filters = templates.reshape(len(templates), -1)
        return einsum("pn,vp->nv", fields.reshape(-1, height * width), filters).reshape(
            height, width, -1
        )
    patches = centre(unfold(image)).reshape(size * size, -1)
    scale = jax.lax.rsqrt((patches**2).sum(0) + (size * floor) ** 2 + 1e-10)
    products = einsum("pn,vp->nv", patches, templates.reshape(len(templates), -1))
    return jnp.clip(products * scale[:, None], -1, 1).reshape(height, width, -1)


@wide_jit
def _correlate(image: Array, templates: Array, floor: float) -> Float[Array, "H W V"]:
    overlap = templates.shape[1] - 1
    return _by_strips(lambda rows, _: _correlate_strip(rows, templates, floor), image, overlap)


@functools.partial(wide_jit, static_argnames="count")
def _find_peaks(
    image: Array, templates: Array, valid: Array, separation: Array, *, count: int
) -> tuple[Array, Array]:
    def strip_maxima(rows: Array, top: Array) -> Array:
        maps = _correlate_strip(rows, templates, CONTRAST_FLOOR)
        return _cell_maxima(_quantize(maps, top, valid))

    # A frame of one pixel gives every position its eight neighbours.
    framed = jnp.pad(image, [(1, 1), (1, 1), (0, 0)][: image.ndim])
    keys = _by_strips(strip_maxima, framed, templates.shape[1] + 1)
    cell_row, cell_column = jnp.indices(keys.shape[:2]).reshape(2, -1, 1)
    level, place = jnp.divmod(keys.reshape(-1, len(templates)), _CELL**2)
    row, column = cell_row * _CELL + place // _CELL, cell_column * _CELL + place % _CELL

    def take_best(level: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = level.argmax(0), jnp.arange(len(templates))
        near = (row - row[best]) ** 2 + (column - column[best]) ** 2 <= separation**2
        response = jnp.where(level[best] > 0, level[best] / _RESOLUTION, -1)
        return jnp.where(near, 0, level), (jnp.stack([row[best], column[best]], 1), response)

    corners, response = jax.lax.scan(take_best, level, length=count)[1]
    return corners.swapaxes(0, 1), response.T


@stage
def _quantize(maps: Array, top: Array, valid: Array) -> Int[Array, "H+2 W+2 V"]:
    """Integer levels of a framed strip, with zeros outside the true maps."""
    row, column = jnp.indices(maps.shape[:2], sparse=True)
    inside = (row + top > 0) & (row + top <= valid[0]) & (column > 0) & (column <= valid[1])
    return jnp.where(inside[..., None], maps * _RESOLUTION, 0).astype(jnp.int32)


def _cell_maxima(levels: Int[Array, "H+2 W+2 V"]) -> Int[Array, "rows columns V"]:
    """Each cell's highest local maximum, with its place in the cell as the lowest digit."""
    height, width = levels.shape[0] - 2, levels.shape[1] - 2

    @stage
    def local_maxima(levels: Array) -> Array:
        centre = levels[1:-1, 1:-1]
        is_peak = centre > 0
        for r, c in itertools.product(range(3), repeat=2):
            # Ties go to the first in reading order, so that a plateau gives one peak.
            neighbour = levels[r : r + height, c : c + width]
            is_peak &= centre > neighbour if (r, c) < (1, 1) else centre >= neighbour
        return jnp.where(is_peak, centre, 0)

    cells = local_maxima(levels).reshape(height // _CELL, _CELL, width // _CELL, _CELL, -1)
    places = itertools.product(range(_CELL), repeat=2)
    keys = (cells[:, r, :, c] * _CELL**2 + (r * _CELL + c) for r, c in places)
    return functools.reduce(jnp.maximum, keys)
