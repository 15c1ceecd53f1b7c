"""Histograms of gradient direction, normalised by the contrast around them."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from cmodel_jax.inference.xla import einsum, stage, wide_jit
from cmodel_jax.vision.features import Features, bucket

_CELL = 4
DIRECTIONS = 12
_LINES = DIRECTIONS // 2
_NOISE = 0.02  # fainter gradients are not amplified
_MIDDLE_CONTRAST = 0.15
_NEIGHBOURHOOD = 2.5  # the radius, in cells, over which contrast is measured


@dataclass(frozen=True)
class Gradients(Features):
    """21 channels: 12 directions, 6 without their sign, light and dark spots, and the contrast."""

    cell: ClassVar[int] = _CELL  # type: ignore[misc]
    is_cheap: ClassVar[bool] = True

    def __call__(self, image: np.ndarray) -> np.ndarray:
        padding = [(0, bucket(side, 16 * _CELL) - side) for side in image.shape]
        cells = np.asarray(_describe.on_one_thread(np.pad(image, padding, "edge")))  # type: ignore[attr-defined]
        return cells[: image.shape[0] // _CELL, : image.shape[1] // _CELL]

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


@wide_jit
def _describe(image: Float[Array, "H W"]) -> Float[Array, "H/4 W/4 21"]:
    height, width = image.shape
    derivatives = stage(_derivatives)(stage(lambda x: jnp.pad(x, ((4, 4), (2, 2)), "edge"))(image))
    histograms = einsum("chw,wv->chv", stage(_pool_rows)(*derivatives), _tents(width, _CELL, _CELL))
    down, across = (_tents(side // _CELL, 1, _NEIGHBOURHOOD) for side in (height, width))
    contrast = einsum("hw,hu,wv->uv", histograms[:DIRECTIONS].sum(0), down, across) + _NOISE
    directions, spots = jnp.split(histograms / contrast, [DIRECTIONS])
    lines = directions[:_LINES] + directions[_LINES:]
    level = contrast / (contrast + _MIDDLE_CONTRAST)
    return jnp.sqrt(jnp.concatenate([directions, lines, spots, level[None]])).transpose(1, 2, 0)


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
    for row, share in enumerate((1, 3, 5, 7, 7, 5, 3, 1)):
        rows = slice(1, None) if row >= _CELL else slice(-1)
        channels = sum(w * band[rows, row % _CELL] for w, band in zip(weights, bands, strict=True))
        total += share / 32 * jnp.maximum(channels, 0)
    return total


def _tents(size: int, step: int, radius: float) -> Float[np.ndarray, "size size/step"]:
    distance = np.abs(np.arange(size)[:, None] + 0.5 - (np.arange(size // step) + 0.5) * step)
    weights = np.maximum(1 - distance / radius, 0)
    return (weights / weights.sum(0)).astype(np.float32)
