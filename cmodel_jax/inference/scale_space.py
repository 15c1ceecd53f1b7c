"""The posed star's sum when every cell of every level of a pyramid is a candidate.

Given the landmark, a leaf's sum is a Gaussian blur of its maps over rows, columns and levels. Each
blur reads a band of fixed width, so time is linear in the cells. Parts may share a cell.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_REACH = 3.5  # standard deviations
_MOST = 600.0  # of a log ratio, so that float64 holds the ratio


class Level(NamedTuple):
    """Cell j along an axis lies at (j + 1) * pitch."""

    log_ratios: Float[np.ndarray, "F H W"]  # of each part's appearance, against clutter
    pitch: Float[np.ndarray, "2"]
    scale: float

    def ratios(self) -> Float[np.ndarray, "F H W"]:
        return np.exp(self.log_ratios.astype(float).clip(max=_MOST))

    def centres(self, axis: int) -> np.ndarray:
        return (np.arange(self.log_ratios.shape[1 + axis]) + 1) * self.pitch[axis]


class Star(NamedTuple):
    """Part 0 is the landmark. Offsets are (row, column, log scale), in its frame."""

    offset: Float[np.ndarray, "F 3"]
    variance: Float[np.ndarray, "F 3"]
    presence: Float[np.ndarray, "F"]
    step: float  # in log scale, between levels


def landmark_maps(levels: Sequence[Level], star: Star) -> list[Float[np.ndarray, "H W"]]:
    """log R at each level, given that the landmark is on each of its cells."""
    ratios = [level.ratios() for level in levels]
    maps = []
    for own in levels:
        sums = np.zeros(own.log_ratios.shape)
        for other, values in zip(levels, ratios, strict=True):
            weight, near = _level_weights(star, own, other)
            if not near.any():
                continue
            values, std = values[near], _position_std(star, own, other)[near]
            for axis in range(2):
                expected = own.centres(axis) + own.scale * star.offset[near, axis, None]
                values = _blur(values, expected, std[:, axis], other.pitch[axis]).swapaxes(1, 2)
            sums[near] += weight[near, None, None] * values
        presence = star.presence[1:, None, None]
        leaves = np.log(1 - presence + presence * sums[1:] + 1e-300).sum(0)
        maps.append(np.log(star.presence[0]) + own.log_ratios[0] + leaves)
    return maps


def best_cells(
    levels: Sequence[Level], star: Star, own: Level, landmark: Float[np.ndarray, "2"]
) -> tuple[Float[np.ndarray, "F 3"], Bool[np.ndarray, "F"]]:
    """Each part's likeliest (row, column, log scale), and whether it is likelier seen than not."""
    weights, places = [], []
    for other in levels:
        weight, std = _level_weights(star, own, other)[0], _position_std(star, own, other)
        down, across = (
            _chances(
                other.centres(a) - landmark[a] - own.scale * star.offset[:, a, None],
                std[:, a, None],
                other.pitch[a],
            )
            for a in range(2)
        )
        cells = weight[:, None, None] * down[..., None] * across[:, None] * other.ratios()
        weights.append(cells.reshape(len(cells), -1))
        grid = np.meshgrid(other.centres(0), other.centres(1), np.log(other.scale), indexing="ij")
        places.append(np.reshape(grid, (3, -1)).T)
    every = np.hstack(weights)
    positions = np.vstack(places)[every.argmax(1)]
    present = star.presence * every.sum(1) > 1 - star.presence
    positions[0], present[0] = [*landmark, np.log(own.scale)], True
    return positions, present


def _level_weights(star: Star, own: Level, other: Level) -> tuple[np.ndarray, np.ndarray]:
    """Each part's chance of being on the other level, and the leaves for which that matters."""
    residual = np.log(other.scale / own.scale) - star.offset[:, 2]
    std = np.sqrt(star.variance[:, 2] + star.step**2 / 12)
    near = (abs(residual) <= _REACH * std) & (np.arange(len(std)) > 0)
    return _chances(residual, std, star.step), near


def _position_std(star: Star, own: Level, other: Level) -> Float[np.ndarray, "F 2"]:
    """A part may be anywhere in its cell."""
    return np.sqrt(own.scale**2 * star.variance[:, :2] + other.pitch**2 / 12)


def _chances(residual: np.ndarray, std: np.ndarray, pitch: float) -> np.ndarray:
    return np.exp(-((residual / std) ** 2) / 2) * (pitch / np.sqrt(2 * np.pi) / std)


def _blur(
    values: Float[np.ndarray, "F H W"],
    expected: Float[np.ndarray, "F R"],
    std: np.ndarray,
    pitch: float,
) -> Float[np.ndarray, "F R W"]:
    taps = min(int(2 * _REACH * std.max() / pitch) + 2, values.shape[1])
    first = np.rint(expected / pitch - 1 - (taps - 1) / 2).clip(0, values.shape[1] - taps)
    cells = first.astype(int)[..., None] + np.arange(taps)
    chances = _chances((cells + 1) * pitch - expected[..., None], std[:, None, None], pitch)
    return (chances[:, :, None] @ values[np.arange(len(values))[:, None, None], cells])[:, :, 0]
