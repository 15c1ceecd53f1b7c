"""Build a view from aligned images: its size, its box, and parts where the images agree."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt8

from cmodel_jax.methods.dense.clutter import Clutter, patches
from cmodel_jax.model.dense import DenseConstellation, PatchAppearance, in_blocks
from cmodel_jax.model.presence import IndependentPresence
from cmodel_jax.model.star import StarShape
from cmodel_jax.parallel import thread_map
from cmodel_jax.recognizers.search import window
from cmodel_jax.vision.pyramid import Place, Pyramid

_FRAME = 256  # pixels after zooming: the side of the square in which agreement is measured
_AREA, _LONGEST = 550, 44  # the object's box is zoomed to at most this many cells
_CELLS_A_PART = 14
_PART_COUNTS = np.array([20, 30, 40])  # few, so that compiled code serves again
_SHARES = {1: 6, 2: 3, 4: 1}  # of the parts, by block size
# Agreement, as a share of its peak, at the box's edge and inside. A network's features see the
# object from afar, so they agree well beyond it.
_EDGE, _NETWORK_EDGE = (0.04, 0.1), (0.25, 0.5)
_TEMPERING = 0.3  # parts overlap, so each counts for less than its whole evidence
_JUDGES = 40  # images, for `support`
_PRESENCE = 0.8
_FREEDOM = 13  # pixels after zooming: a part's deviation before refinement


class Grown(NamedTuple):
    view: DenseConstellation
    places: dict[int, Place]  # of its centre, at its own size

    @property
    def zoom(self) -> float:
        return median_zoom(self.places)


def grow(
    images: Sequence[Pyramid],
    places: dict[int, Place],
    clutter: Clutter,
    most_zoom: float,
    parts: int | None,
) -> Grown:
    """`places` must mark one point of the object, and one size of it, in each image."""
    features = images[0].features
    cell = features.cell
    edge = _EDGE if features.is_cheap else _NETWORK_EDGE
    shift, extent = _box(_fine_agreement(images, places, clutter), *edge)
    factor = 1.0
    if features.is_cheap:
        limits = np.sqrt(_AREA / extent.prod()), _LONGEST / extent.max()
        factor = min(*limits, most_zoom / median_zoom(places))
    places = {i: at.moved(shift * cell)._replace(zoom=at.zoom * factor) for i, at in places.items()}
    extent *= factor
    count = parts or int(
        _PART_COUNTS[np.abs(_PART_COUNTS - extent.prod() / _CELLS_A_PART).argmin()]
    )
    groups, offsets, variances = [], [np.zeros((1, 2))], [np.zeros((1, 2))]
    agreement = _agreement(images, places, clutter)
    for block, number in _counts(count, list(agreement)).items():
        white, strength = agreement[block]
        where, at = _spread_out(strength, block, np.maximum(extent / 2 + 3 - block, block), number)
        means = white[where] * _TEMPERING
        filters = (means @ clutter.whitening[block].T).reshape(number, *[clutter.side] * 2, -1)
        groups.append(
            PatchAppearance(jnp.asarray(filters), jnp.asarray(-(means**2).sum(1) / 2), block)
        )
        offsets.append(at)
        variances.append(np.full((number, 2), least_variance(block) + max(_FREEDOM / cell, 1) ** 2))
    shape = StarShape(np.concatenate(offsets), np.concatenate(variances))
    presence = IndependentPresence(jnp.asarray(np.full(count, _PRESENCE)))
    # Patches agree as soon as they touch the object, so the box is that much smaller.
    box = jnp.asarray(np.maximum(extent - (clutter.side - 1), extent / 2))
    return Grown(DenseConstellation(shape, presence, tuple(groups), box), places)


def support(images: Sequence[Pyramid], places: dict[int, Place], clutter: Clutter) -> float:
    """How much the images have in common around these places. A chance match has little."""
    some = dict(itertools.islice(places.items(), _JUDGES))
    return float(_fine_agreement(images, some, clutter).sum())


def least_variance(block: int | np.ndarray) -> np.ndarray:
    """A narrower Gaussian would fall between the candidates, and no longer sum to one."""
    return (np.maximum(block, 1.6) / 2) ** 2


def median_zoom(places: dict[int, Place]) -> float:
    """One of the zooms, so that kept levels serve again."""
    return float(np.quantile([place.zoom for place in places.values()], 0.5, method="higher"))


def portrait(
    images: Sequence[Pyramid], places: dict[int, Place], size: np.ndarray
) -> UInt8[np.ndarray, "H W"]:
    """The mean of the aligned images, over a window of `size` cells."""
    size = size * images[0].features.cell
    total, seen = np.zeros(size), np.zeros(size)
    for i, (zoom, centre, mirrored) in places.items():
        pixels, where = images[i].crop(centre, size, np.full(2, 1 / zoom), 1)
        step = -1 if mirrored else 1
        total[:, ::step][where] += pixels
        seen[:, ::step][where] += 1
    return np.rint(255 * (total + 0.25) / (seen + 0.5)).astype(np.uint8)


def _agreement(
    images: Sequence[Pyramid], places: dict[int, Place], clutter: Clutter
) -> dict[int, tuple[Float[np.ndarray, "H W D"], Float[np.ndarray, "H W"]]]:
    """By block size, the whitened mean patch at each offset, and its squared length.

    The length comes from two halves of the images, so that their noise does not add to it.
    """
    size = np.full(2, 8 * int(np.ceil(_FRAME / images[0].features.cell / 8)))

    def mean_of(half: list[int]) -> np.ndarray:
        grids = (window(images[i], places[i], size, clutter.mean) for i in half)
        return np.asarray(sum(grid.cells for grid in grids)) / len(half)

    indices = list(places)
    halves = list(thread_map(mean_of, (indices[::2], indices[1::2] or indices), alone=0))
    found = {}
    for block, matrix in clutter.whitening.items():
        first, second = (
            patches(in_blocks(half, block), clutter.side).reshape(*size // block, -1) @ matrix
            for half in halves
        )
        found[block] = (first + second) / 2, (first * second).sum(2)
    return found


def _fine_agreement(
    images: Sequence[Pyramid], places: dict[int, Place], clutter: Clutter
) -> Float[np.ndarray, "H W"]:
    """The squared lengths of `_agreement`, for the smallest patches alone."""
    return _agreement(images, places, clutter._replace(whitening={1: clutter.whitening[1]}))[1][1]


def _box(strength: np.ndarray, faint: float, full: float) -> tuple[np.ndarray, np.ndarray]:
    """The centre and sides of the even rectangle that has the moments of the agreeing region."""
    weights = (strength / max(strength.max(), 1e-9) - faint).clip(1e-9, full - faint)
    offsets = _offsets(strength, 1).reshape(-1, 2)
    centre = np.average(offsets, 0, weights.ravel())
    return centre, np.sqrt(12 * np.average((offsets - centre) ** 2, 0, weights.ravel()) + 1)


def _counts(total: int, blocks: list[int]) -> dict[int, int]:
    """Every size gets a part if there are enough."""
    shares = np.array([_SHARES[block] for block in blocks[:total]])
    counts = np.maximum(total * shares // shares.sum(), 1)
    counts[0] += total - counts.sum()
    return dict(zip(blocks, counts.tolist(), strict=False))


def _spread_out(
    strength: np.ndarray, block: int, reach: np.ndarray, count: int
) -> tuple[tuple[np.ndarray, ...], Float[np.ndarray, "F 2"]]:
    """Take the strongest offset within reach, weaken its neighbours, and repeat."""
    offsets = _offsets(strength, block)
    left, chosen = strength.clip(1e-3) * (np.abs(offsets) <= reach).all(2), []
    for _ in range(count):
        chosen.append(np.unravel_index(left.argmax(), left.shape))
        squares = ((offsets - offsets[chosen[-1]]) ** 2).sum(2)
        left = left * (1 - 0.97 * np.exp(-squares / (8 * block**2)))
    where = tuple(np.transpose(chosen))
    return where, offsets[where]


def _offsets(strength: np.ndarray, block: int) -> Float[np.ndarray, "H W 2"]:
    """Of each block's centre from the frame's, in cells."""
    return (np.indices(strength.shape).transpose(1, 2, 0) + 0.5 - len(strength) / 2) * block
