"""Sets of rotations, and the rotation that best takes some points to others."""

from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.transform import Rotation

from cmodel_jax.errors import InputError

MAX_ROTATIONS = 100_000

_SPIRAL = np.sqrt(2), 1.533751168755204  # Alexa's super-Fibonacci spiral (2022)
_CELLS = 4_000_000  # of a table of fits


def as_rotations(given: Any, dims: int) -> Float[np.ndarray, "K D D"]:
    """From matrices, or from the number that are to be spread evenly."""
    if dims not in (2, 3):
        raise InputError(f"rotations are for two or three dimensions, not {dims}")
    is_count = isinstance(given, Integral)
    if not 2 <= (given if is_count else np.size(given) / dims**2) <= MAX_ROTATIONS:
        raise InputError(f"rotations is a number from 2 to {MAX_ROTATIONS:,}, or so many matrices")
    matrices = _evenly(int(given), dims) if is_count else np.asarray(given, float)
    if matrices.shape[1:] != (dims, dims):
        raise InputError(f"rotations have shape {matrices.shape}, not (K, {dims}, {dims})")
    is_rigid = np.allclose(matrices @ matrices.mT, np.eye(dims), atol=1e-3)
    if not (is_rigid and (np.linalg.det(matrices) > 0).all()):
        raise InputError("a matrix among the rotations stretches or mirrors")
    return matrices


def best_turns(cross: Float[np.ndarray, "M D D"]) -> Float[np.ndarray, "M D D"]:
    """Kabsch's rotations, from the sums of the outer products of targets and sources."""
    if cross.shape[1] == 2:
        angles = np.arctan2(cross[:, 1, 0] - cross[:, 0, 1], cross[:, 0, 0] + cross[:, 1, 1])
        return _in_plane(angles)
    left, _, right = np.linalg.svd(cross)
    left[:, :, -1] *= np.sign(np.linalg.det(left @ right))[:, None]
    return left @ right


def nearest(
    turns: Float[np.ndarray, "M D D"], mean: np.ndarray, rotations: np.ndarray, count: int
) -> Int[np.ndarray, "M count"]:
    """The rotations that move a centred shape most nearly as each turn does, the nearest first."""
    cross = (turns @ (mean.T @ mean)).reshape(-1, rotations[0].size)
    count, chosen = min(count, len(rotations)), []
    for some in np.array_split(cross, 1 + len(cross) * len(rotations) // _CELLS):
        misfit = -some @ rotations.reshape(len(rotations), -1).T
        few = np.argpartition(misfit, count - 1)[:, :count]
        chosen.append(np.take_along_axis(few, np.take_along_axis(misfit, few, 1).argsort(), 1))
    return np.concatenate(chosen)


def small_turns(mean: Float[np.ndarray, "F D"]) -> Float[np.ndarray, "F*D axes"]:
    """How a centred shape moves, per radian about each axis."""
    units, planes = np.eye(mean.shape[1]), zip(*np.triu_indices(mean.shape[1], 1), strict=True)
    moves = [np.outer(mean[:, a], units[b]) - np.outer(mean[:, b], units[a]) for a, b in planes]
    return np.reshape(moves, (len(moves), -1)).T


def _in_plane(angles: np.ndarray) -> Float[np.ndarray, "K 2 2"]:
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos, -sin, sin, cos], 1).reshape(-1, 2, 2)


def _evenly(count: int, dims: int) -> Float[np.ndarray, "K D D"]:
    if dims == 2:
        return _in_plane(2 * np.pi * np.arange(count) / count)
    steps = np.arange(count) + 0.5
    radii = np.sqrt([steps / count, 1 - steps / count])
    circles = radii * np.exp(2j * np.pi * steps / np.array(_SPIRAL)[:, None])
    return Rotation.from_quat(np.vstack([circles.real, circles.imag]).T).as_matrix()
