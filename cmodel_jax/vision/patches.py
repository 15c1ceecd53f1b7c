"""Describe regions: patches of normalised gradients, rescaled to one size and reduced by PCA."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view

from cmodel_jax.vision.gradients import DIRECTIONS, Gradients, turn_channels
from cmodel_jax.vision.pyramid import Pyramid, zoom_step
from cmodel_jax.vision.regions import LEAST_RADIUS, Regions

SIDE = 6  # of a patch, in cells
PITCH = 1.0  # of its cells, in radii of its region

_FEATURES = Gradients()
LEVEL_STEP = zoom_step(_FEATURES)
_FAINT = 0.01  # of the regions
_FARTHEST = 3.0  # deviations, of the energy and the error
_BOX = 1.2  # radii
_OFFSETS = np.indices((SIDE, SIDE), np.float32).reshape(2, -1) - np.float32((SIDE - 1) / 2)


def box_around(points: Float[np.ndarray, "n D"]) -> Float[np.ndarray, "2 2"]:
    """The corners of the box that holds these regions, given as (row, column, log radius)."""
    margin = _BOX * np.exp(points[:, 2:3])
    return np.array([(points[:, :2] - margin).min(0), (points[:, :2] + margin).max(0)])


def energy(patches: Float[np.ndarray, "n P"]) -> Float[np.ndarray, "n"]:
    """Of the gradients before they were normalised. Each cell's last channel is its contrast."""
    channels = patches.shape[1] // SIDE**2
    return (patches[:, channels - 1 :: channels] ** 2).mean(1)


class GradientLevels:
    """An image's gradient histograms, at the zooms that suit regions of every radius."""

    def __init__(self, image: np.ndarray) -> None:
        pyramid = Pyramid(image, _FEATURES)
        top, step = _FEATURES.cell / (PITCH * LEAST_RADIUS), LEVEL_STEP
        count = 1 + int(np.log(max(min(image.shape) / 2 / LEAST_RADIUS, 1)) / np.log(step))
        self.shape, self.radii = pyramid.shape, LEAST_RADIUS * step ** np.arange(count)
        self.levels = [pyramid.level(top / step**level) for level in range(count)]
        self._sizes = np.array([level.shape[:2] for level in self.levels], np.int32)
        self._cells = np.concatenate([level.reshape(-1, level.shape[2]) for level in self.levels])

    def patches(
        self, regions: Regions, angles: np.ndarray | None = None
    ) -> Float[np.ndarray, "n P"]:
        """Each region's cells, along axes that are turned by its angle. The border is repeated."""
        level = abs(np.log(regions.radii[:, None] / self.radii)).argmin(1)
        size, areas = self._sizes[level].T[..., None], self._sizes.prod(1)
        turn = 1 if angles is None else np.exp(1j * angles)
        offsets = (PITCH * regions.radii * turn)[:, None] * (_OFFSETS[0] + 1j * _OFFSETS[1])
        pixels = regions.points.T[..., None] + 0.5 + [offsets.real, offsets.imag]
        at = np.clip(pixels * size / self.shape[:, None, None] - 0.5, 0, size - 1).astype("f4")
        rows, columns = np.stack([np.floor(at), np.ceil(at)], -1).astype(np.int32)
        down, across = np.stack([1 - at % 1, at % 1], -1)
        first = (np.cumsum(areas) - areas)[level, None, None]
        index = (first + rows * size[1, ..., None])[..., None] + columns[..., None, :]
        weights = (down[..., None] * across[..., None, :]).reshape(-1, 1, 4)
        cells = weights @ self._cells.take(index.reshape(-1, 4), 0)
        cells = cells.reshape(len(level), SIDE**2, self._cells.shape[1])
        cells = cells if angles is None else turn_channels(cells, angles)
        return cells.reshape(len(level), SIDE**2 * self._cells.shape[1])

    def orientations(self, regions: Regions) -> Float[np.ndarray, "n"]:
        """The angle of each region's strongest direction of gradient."""
        cells = self.patches(regions).reshape(-1, SIDE**2, self._cells.shape[1])[..., :DIRECTIONS]
        votes = np.exp(-(_OFFSETS**2).sum(0) / 4) @ cells**2
        best = votes.argmax(1)
        before, peak, after = (
            votes[np.arange(len(best)), (best + k) % DIRECTIONS] for k in (-1, 0, 1)
        )
        shift = (after - before) / (4 * peak - 2 * (before + after) + 1e-9)
        return -(best + shift) % DIRECTIONS * (2 * np.pi / DIRECTIONS)

    def every_patch(self, level: int) -> Float[np.ndarray, "rows columns P"]:
        """The patch about each inner corner of a level's cells."""
        padded = np.pad(self.levels[level], [(SIDE // 2 - 1,) * 2] * 2 + [(0, 0)], "edge")
        windows = np.moveaxis(sliding_window_view(padded, (SIDE, SIDE), (0, 1)), 2, -1)
        return windows.reshape(*windows.shape[:2], -1)


@dataclass(frozen=True, eq=False)
class PatchBasis:
    """Principal components, then the patch's log energy and log reconstruction error."""

    mean: Float[np.ndarray, "P"]
    components: Float[np.ndarray, "P d"]
    least_energy: float  # few regions are fainter, so nothing is learned of such patches
    # The descriptors of the background have zero mean and unit covariance.
    centre: Float[np.ndarray, "A"]
    whitening: Float[np.ndarray, "A A"]

    @classmethod
    def fit(cls, patches: np.ndarray, background: np.ndarray, count: int) -> "PatchBasis":
        """The components are those of both sets together."""
        every = np.concatenate([patches, background])
        mean, size = every.mean(0), count + 2
        components = np.linalg.eigh((every - mean).T @ (every - mean))[1][:, : -count - 1 : -1]
        least = float(np.quantile(energy(every), _FAINT))
        plain = cls(mean, components.copy(), least, np.zeros(size), np.eye(size))
        values = plain._project(background)
        centre = values.mean(0)
        cov = (values - centre).T @ (values - centre) / len(values)
        # A triangular factor keeps each value as near to its own meaning as it can be.
        whitening = np.linalg.inv(np.linalg.cholesky(cov + 1e-3 * np.eye(size))).T
        return replace(plain, centre=centre.astype("f4"), whitening=whitening.astype("f4"))

    def __call__(self, patches: Float[np.ndarray, "n P"]) -> Float[np.ndarray, "n A"]:
        """The components are scaled to one length.

        Otherwise clutter would mix faint and bold patches, and a part could gain by being narrow.
        """
        values = (self._project(patches) - np.asarray(self.centre)) @ np.asarray(self.whitening)
        own = values[:, : self.components.shape[1]]
        own /= np.sqrt((own**2).mean(1, keepdims=True)) + 1e-6
        residuals = values[:, own.shape[1] :]
        residuals.clip(-_FARTHEST, _FARTHEST, out=residuals)
        return values

    def _project(self, patches: np.ndarray) -> np.ndarray:
        centred = patches - np.asarray(self.mean)
        values = centred @ np.asarray(self.components)
        error = np.einsum("np,np->n", centred, centred) - (values**2).sum(1)
        return np.hstack([values, np.log(np.stack([energy(patches), error.clip(0)], 1) + 1e-3)])
