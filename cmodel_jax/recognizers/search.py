"""Try views of an object at every place and size in an image."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from cmodel_jax.inference.dense import part_terms
from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.model.dense import DenseConstellation, Grid, PatchAppearance, by_size
from cmodel_jax.vision.features import Features
from cmodel_jax.vision.pyramid import Place, Pyramid

_LANDMARK_PITCH = 8  # pixels, after zooming
_STRIP = 4  # steps between the sides, which is a factor of 4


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
        views = jax.device_get(views)
        views = (*views, *(view.mirrored(channels) for view in views))
        self.extents = np.array([view.extent for view in views]) * features.cell
        self.unit = 16 if features.cell < 8 else 8
        self.groups = by_size(views)
        self.counts = tuple(zip(*([len(g.bias) for g in v.appearance] for v in views), strict=True))
        self._kept: dict[tuple[Any, ...], list] = {}

    def sweep(self, pyramid: Pyramid, top: float) -> Sweep:
        """Over the levels from the zoom `top` down."""
        maps, zooms, centres = [], [], []
        for zoom in pyramid.zooms(top):
            cells = pyramid.level(zoom)
            size = np.array(cells.shape[:2])
            rows, columns = np.maximum(size // self.stride, 1)
            whole = self._maps(cells)
            maps.append(whole[:, :rows, :columns].reshape(len(whole), -1))
            landmarks = np.indices((rows, columns)).reshape(2, -1).T * self.stride + 1
            centres.append(landmarks * pyramid.shape / size)
            zooms.append(np.full(rows * columns, zoom))
        return Sweep(np.hstack(maps), np.hstack(zooms), np.vstack(centres), self.extents)

    def _maps(self, cells: np.ndarray) -> Float[np.ndarray, "2K rows columns"]:
        """A tall level is laid on its side, with the model, so that half as many are compiled."""
        is_tall = len(cells) > cells.shape[1]
        cells = cells.swapaxes(0, 1) if is_tall else cells
        size = padded_size(len(cells), cells.shape[1], self.unit)
        if (size, is_tall) not in self._kept:
            self._kept[size, is_tall] = jax.device_put(self._laid_out(size, is_tall))
        grid = to_grid(cells, (slice(len(cells)), slice(cells.shape[1])), np.array(size), self.mean)
        maps = _landmark_maps.on_one_thread(self._kept[size, is_tall], grid, self.counts)  # type: ignore[attr-defined]
        return np.asarray(maps).mT if is_tall else np.asarray(maps)

    def _laid_out(self, size: tuple[int, int], is_tall: bool) -> list[tuple]:
        laid = []
        for own, parts in self.groups:
            filters = own.filters.swapaxes(1, 2) if is_tall else own.filters
            # Landmarks lie on the corners of cells, where a window of even size has its centre.
            chances = (
                parts.chances(
                    np.arange(1, side + 1, self.stride, dtype="f"), side // own.block, axis
                )
                for side, axis in zip(size, (1, 0) if is_tall else (0, 1), strict=True)
            )
            laid.append((PatchAppearance(filters, own.bias, own.block), parts.presence, *chances))
        return laid


def padded_size(short: int, long: int, unit: int) -> tuple[int, int]:
    """Sides of 1, 2, 3, 4, 6, 8, 12... units, at most a step apart unless it is a strip."""

    def side(step: int) -> int:
        return unit * ((3 - step % 2) * 2 ** ((step + 1) // 2) // 2)

    low, high = (next(k for k in itertools.count() if side(k) >= own) for own in (short, long))
    high = max(high, 1)
    return side(low if high - low > _STRIP else max(low, high - 1)), side(high)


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
def _landmark_maps(groups: list[tuple], grid: Grid, counts: tuple[tuple[int, ...], ...]) -> Array:
    """`counts` says how many of each group's parts each view has."""
    total: Any = 0
    for (appearance, *blur), own in zip(groups, counts, strict=True):
        terms = part_terms(appearance.ratios(grid), *blur)
        total += jnp.stack([each.sum(0) for each in jnp.split(terms, np.cumsum(own)[:-1])])
    return total


def _log_mean_exp(values: np.ndarray) -> float:
    peak = values.max()
    return float(peak + np.log(np.exp((values - peak).clip(-60)).mean()))
