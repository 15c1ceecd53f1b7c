"""Try views of an object at every place and size in an image."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.model.dense import DenseConstellation, Grid, log_terms
from cmodel_jax.vision.features import Features, bucket
from cmodel_jax.vision.pyramid import Place, Pyramid

_LANDMARK_PITCH = 8  # pixels, after zooming


class Hit(NamedTuple):
    log_ratio: float  # of the image without the better hits
    view: int
    place: Place
    corners: Float[np.ndarray, "2 2"]  # of the box, in pixels from the image's corner


class Sweep(NamedTuple):
    """log R for each view and then each mirrored view, given each of N landmarks."""

    log_ratios: Float[np.ndarray, "2K N"]
    zooms: Float[np.ndarray, "N"]
    centres: Float[np.ndarray, "N 2"]
    extents: Float[np.ndarray, "2K 2"]  # in pixels, after zooming

    @property
    def log_ratio(self) -> float:
        """With all views, places and sizes equally likely."""
        return _log_mean_exp(self.log_ratios)

    @property
    def view_log_ratios(self) -> Float[np.ndarray, "K"]:
        """Given each view, mirrored or not."""
        views = len(self.log_ratios) // 2
        return np.array([_log_mean_exp(self.log_ratios[k::views]) for k in range(views)])

    def hits(self, overlap: float) -> Iterator[Hit]:
        """The best landmarks in turn. No two boxes share more than `overlap` of the smaller."""
        left = self.log_ratios.copy()
        while np.isfinite(left.max()):
            row, best = np.unravel_index(left.argmax(), left.shape)
            mirrored, view = divmod(int(row), len(left) // 2)
            centre, zoom = self.centres[best], float(self.zooms[best])
            half = self.extents[row] / zoom / 2
            corners = np.array([centre - half, centre + half])
            yield Hit(_log_mean_exp(left), view, Place(zoom, centre, bool(mirrored)), corners)
            halves = self.extents[:, :, None] / self.zooms / 2
            ends = np.minimum(self.centres.T + halves, corners[1, :, None])
            starts = np.maximum(self.centres.T - halves, corners[0, :, None])
            smaller = 4 * np.minimum(halves.prod(1), half.prod())
            left[(ends - starts).clip(0).prod(1) > overlap * smaller] = -np.inf


class Search:
    """Views and their mirror images, ready to sweep."""

    def __init__(
        self, views: Sequence[DenseConstellation], features: Features, clutter_mean: np.ndarray
    ) -> None:
        self.mean, self.stride = np.asarray(clutter_mean), landmark_stride(features)
        channels = features.mirrored_channels(len(self.mean))
        self.views = (*views, *(view.mirrored(channels) for view in views))
        self.extents = np.array([view.extent for view in self.views]) * features.cell
        self.unit = 16 if features.cell < 8 else 8

    def sweep(self, pyramid: Pyramid, top: float) -> Sweep:
        """Over the levels from the zoom `top` down."""
        maps, zooms, centres = [], [], []
        for zoom in pyramid.zooms(top):
            cells = pyramid.level(zoom)
            size = np.array(cells.shape[:2])
            padded = np.array([bucket(side, self.unit) for side in size])
            grid = to_grid(cells, (slice(size[0]), slice(size[1])), padded, self.mean)
            rows, columns = np.maximum(size // self.stride, 1)
            whole = np.asarray(_landmark_maps.on_one_thread(self.views, grid, self.stride))  # type: ignore[attr-defined]
            maps.append(whole[:, :rows, :columns].reshape(len(whole), -1))
            landmarks = np.indices((rows, columns)).reshape(2, -1).T * self.stride + 1
            centres.append(landmarks * pyramid.shape / size)
            zooms.append(np.full(rows * columns, zoom))
        return Sweep(np.hstack(maps), np.hstack(zooms), np.vstack(centres), self.extents)


def landmark_stride(features: Features) -> int:
    """In cells."""
    return min(2, max(1, round(_LANDMARK_PITCH / features.cell)))


def to_grid(
    cells: np.ndarray, where: tuple[slice, slice], size: np.ndarray, mean: np.ndarray
) -> Grid:
    """What lies outside the image looks like mean clutter, so its border shows no edge."""
    grid = Grid(np.zeros((*size, len(mean)), np.float32), np.zeros(size, np.float32))
    np.subtract(cells, mean, out=grid.cells[where])
    grid.inside[where] = 1
    return grid


def window(
    pyramid: Pyramid,
    place: Place,
    size: np.ndarray,
    mean: np.ndarray,
    stretch: np.ndarray | float = 1.0,
) -> Grid:
    """A grid with `place` at its centre, flipped if that is mirrored."""
    grid = to_grid(*pyramid.window(place, size, stretch), size, mean)
    if not place.mirrored:
        return grid
    channels = pyramid.features.mirrored_channels(len(mean))
    return Grid(grid.cells[:, ::-1][..., channels], grid.inside[:, ::-1])


def window_size(views: Sequence[DenseConstellation], features: Features) -> np.ndarray:
    """Rows and columns that hold every part of a view at their centre, with room to move."""
    reach = np.max([np.abs(np.asarray(view.shape.mean)).max(0) for view in views], 0)
    unit = 8 if features.cell < 8 else 4
    return (np.ceil((2 * reach + 1.25 * unit) / unit) * unit).astype(int)


@functools.partial(wide_jit, static_argnums=2)
def _landmark_maps(views: Sequence[DenseConstellation], grid: Grid, stride: int) -> Array:
    # On the corners of cells, where a window of even size has its centre.
    landmarks = (jnp.arange(1.0, side + 1, stride) for side in grid.inside.shape)
    return jnp.stack([terms.sum(0) for terms in log_terms(views, grid, *landmarks)])


def _log_mean_exp(values: np.ndarray) -> float:
    peak = values.max()
    return float(peak + np.log(np.exp((values - peak).clip(-60)).mean()))
