"""A smooth map of the plane that takes some points to others."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

_REACH = 0.5  # of a point's pull on its surroundings, in deviations of all the points
_STIFFNESS = 1.0  # in points that pull for no bending
_MIRRORED = 0.5  # a mirror image must leave no more than this share of the misfit


class Warp(NamedTuple):
    """A similarity, perhaps mirrored, that bends towards the points which it misses."""

    sources: Complex[np.ndarray, "F"]
    misses: Complex[np.ndarray, "F"]
    gain: complex
    shift: complex
    mirrored: bool

    @classmethod
    def through(
        cls, sources: Float[np.ndarray, "F 2"], targets: Float[np.ndarray, "F 2"]
    ) -> "Warp":
        start, end = _complex(sources), _complex(targets)

        def fitted(mirrored: bool) -> "Warp":
            seen = start.conj() if mirrored else start
            centred = seen - seen.mean()
            gain = np.vdot(centred, end) / (np.vdot(centred, centred) + 1e-9)
            shift = end.mean() - gain * seen.mean()
            return cls(start, end - gain * seen - shift, gain, shift, mirrored)

        plain, mirrored = fitted(False), fitted(True)
        misfits = [np.linalg.norm(each.misses) ** 2 for each in (plain, mirrored)]
        return mirrored if len(start) > 3 and misfits[1] < _MIRRORED * misfits[0] else plain

    def __call__(self, points: Float[np.ndarray, "... 2"], bend: bool = True) -> np.ndarray:
        z = _complex(points)
        moved = self.gain * (z.conj() if self.mirrored else z) + self.shift
        if bend:
            reach = _REACH * self.sources.std() + 1e-9
            pulls = np.exp(-(np.abs(z[..., None] - self.sources) ** 2) / (2 * reach**2))
            moved += pulls @ self.misses / (pulls.sum(-1) + _STIFFNESS)
        return np.stack([moved.real, moved.imag], -1)


def _complex(points: np.ndarray) -> np.ndarray:
    return points[..., 0] + 1j * points[..., 1]
