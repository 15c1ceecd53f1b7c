"""Histograms of gradient direction, normalised by the contrast around them."""

import functools
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import correlate1d

from cmodel_jax.inference.xla import einsum, stage, wide_jit
from cmodel_jax.vision.features import Features

_CELL = 4
DIRECTIONS = 12
_LINES = DIRECTIONS // 2
_NOISE = 0.02  # fainter gradients are not amplified
_MIDDLE_CONTRAST = 0.15
_NEIGHBOURHOOD = 1, 3, 5, 3, 1  # weights of the cells over which contrast is measured
_TENT = np.array([1, 3, 5, 7, 7, 5, 3, 1], np.float32) / 32  # of the pixels that a cell pools
_TILE = 16 * _CELL
_MANY, _FEW = 16, 4  # tiles a call: whatever the sizes of the images, two programs are compiled


@dataclass(frozen=True)
class Gradients(Features):
    """21 channels: 12 directions, 6 without their sign, light and dark spots, and the contrast."""

    cell: ClassVar[int] = _CELL  # type: ignore[misc]
    is_cheap: ClassVar[bool] = True

    def __call__(self, image: np.ndarray) -> np.ndarray:
        padding = [(_CELL, _CELL + -side % _TILE) for side in image.shape]
        windows = sliding_window_view(np.pad(image, padding, "edge"), (_TILE + 2 * _CELL,) * 2)
        maps = _joined(windows[::_TILE, ::_TILE])
        return _normalised(maps[:, : image.shape[0] // _CELL, : image.shape[1] // _CELL])

    def mirrored_channels(self, count: int) -> np.ndarray:
        directions = (_LINES - np.arange(DIRECTIONS)) % DIRECTIONS
        lines = DIRECTIONS + -np.arange(_LINES) % _LINES
        return np.concatenate([directions, lines, np.arange(DIRECTIONS + _LINES, count)])


def turn_channels(
    cells: Float[np.ndarray, "n k 21"], angles: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "n k 21"]:
    """The cells, with directions measured from axes that are turned anticlockwise by `angles`."""
    mixing = np.tile(np.eye(cells.shape[2], dtype=np.float32), (len(angles), 1, 1))
    steps = (angles * DIRECTIONS / (2 * np.pi)).astype(np.float32)[:, None, None]
    for first, count in (0, DIRECTIONS), (DIRECTIONS, _LINES):
        apart = (np.arange(count)[:, None] - np.arange(count) + steps + count / 2) % count
        own = slice(first, first + count)
        mixing[:, own, own] = (1 - abs(apart - count / 2)).clip(0)
    return cells @ mixing


def _joined(tiles: Float[np.ndarray, "rows columns H W"]) -> Float[np.ndarray, "14 h w"]:
    """The histograms of all the tiles, side by side."""
    rows, columns, *shape = tiles.shape
    left = np.zeros((rows * columns + -(rows * columns) % _FEW, *shape), np.float32)
    left[: rows * columns].reshape(tiles.shape)[:] = tiles
    results = []
    while len(left):
        count = _MANY if len(left) >= _MANY else _FEW
        results.append(_histograms.on_one_thread(left[:count]))  # type: ignore[attr-defined]
        left = left[count:]
    maps = np.concatenate(results)[: rows * columns]
    maps = maps.reshape(rows, columns, *maps.shape[1:]).transpose(2, 0, 3, 1, 4)
    return maps.reshape(len(maps), rows * _TILE // _CELL, -1)


@wide_jit
@jax.vmap
def _histograms(tile: Float[Array, "H+8 W+8"]) -> Float[Array, "14 H/4 W/4"]:
    across = np.stack([np.pad(_TENT, (k, _TILE - _CELL - k)) for k in range(0, _TILE, _CELL)], 1)
    return einsum("chw,wv->chv", stage(_pool_rows)(*stage(_derivatives)(tile)), across)


def _normalised(histograms: Float[np.ndarray, "14 H W"]) -> Float[np.ndarray, "H W 21"]:
    contrast = _blurred(histograms[:DIRECTIONS].sum(0)) / _coverage(histograms.shape[1:]) + _NOISE
    cells = np.empty((DIRECTIONS + _LINES + 3, *contrast.shape), np.float32)
    directions = np.divide(histograms[:DIRECTIONS], contrast, out=cells[:DIRECTIONS])
    np.add(directions[:_LINES], directions[_LINES:], out=cells[DIRECTIONS:-3])
    cells[-3:-1] = histograms[DIRECTIONS:] / contrast
    cells[-1] = contrast / (contrast + _MIDDLE_CONTRAST)
    return np.sqrt(cells, out=cells).transpose(1, 2, 0)


def _blurred(values: np.ndarray) -> np.ndarray:
    for axis in range(2):
        values = correlate1d(values, _NEIGHBOURHOOD, axis, mode="constant")
    return values


@functools.lru_cache(256)
def _coverage(shape: tuple[int, ...]) -> np.ndarray:
    return _blurred(np.ones(shape, np.float32))


def _derivatives(padded: Array) -> tuple[Array, ...]:
    """Down, across, their length, and a centre less its surround, for all but 2 pixels' border."""
    height, width = padded.shape

    def at(a: int, b: int) -> Array:
        return padded[2 + a : height - 2 + a, 2 + b : width - 2 + b]

    def ring(a: int, b: int) -> Array:
        return at(a, b) + at(-b, a) + at(-a, -b) + at(b, -a)

    down, across = at(1, 0) - at(-1, 0), at(0, 1) - at(0, -1)
    spot = at(0, 0) + ring(1, 0) / 2 - (ring(2, 0) + ring(1, 1)) * 3 / 8
    return down, across, jnp.sqrt(down**2 + across**2), spot


def _pool_rows(*derivatives: Array) -> Float[Array, "14 H/4 W"]:
    """Each channel is a rectified sum of the derivatives. Average it under a tent of 8 rows."""
    angles = np.arange(DIRECTIONS) * 2 * np.pi / DIRECTIONS
    cutoff = np.cos(1.2 * angles[1])  # a gradient further from a direction adds nothing to it
    weights = np.zeros((4, DIRECTIONS + 2, 1, 1), np.float32)
    tuning = [np.sin(angles), np.cos(angles), np.full(DIRECTIONS, -cutoff)]
    weights[:3, :DIRECTIONS, 0, 0] = np.divide(tuning, 1 - cutoff)
    weights[3, DIRECTIONS:, 0, 0] = 0.4, -0.4
    bands = [d.reshape(-1, _CELL, d.shape[1]) for d in derivatives]
    total = jnp.zeros(())
    for row, share in enumerate(_TENT):
        rows = slice(1, None) if row >= _CELL else slice(-1)
        channels = sum(w * band[rows, row % _CELL] for w, band in zip(weights, bands, strict=True))
        total += share * jnp.maximum(channels, 0)
    return total
