"""Kadir and Brady's detector: discs whose histogram is most disordered at their own scale."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from cmodel_jax.inference.xla import einsum, stage, wide_jit
from cmodel_jax.parallel import thread_map
from cmodel_jax.vision.regions import LEAST_RADIUS, Regions, local_maxima, strongest

BINS = 16

_STEPS = 4  # radii in an octave
_CELL = 2  # in the first octave, pixels are counted in squares of this side
_TILE = (40, 64)  # one size is compiled, and it stays in the cache
_THREADED_CELLS = 25_000
_LEAST_SALIENCY = 0.05


class Saliency(NamedTuple):
    """Maps for each radius but the first and the last, which only serve as neighbours."""

    values: Float[np.ndarray, "R-2 H W"]  # 0 where the entropy has no peak over scale
    peak: Float[np.ndarray, "R-2 H W"]  # how many steps from this radius the peak is


def kadir_brady(image: np.ndarray, count: int = 150) -> Regions:
    """Find up to `count` salient regions in a gray image that spans [0, 1].

    Each octave counts the same pixels in cells of twice the side, so large discs cost little.
    """
    radii = LEAST_RADIUS / _CELL * 2 ** (np.arange(-1, _STEPS + 1) / _STEPS)
    counts, cell, found = _pool(bin_shares(image), _CELL), _CELL, []
    while min(counts.shape[1:]) >= 2 * radii[1]:
        for radius, values, peak in zip(radii[1:], *saliency(counts, radii), strict=False):
            at = local_maxima(values, _LEAST_SALIENCY)
            sizes = cell * radius * 2 ** (peak[at] / _STEPS)
            centres = np.minimum((np.transpose(at) + 0.5) * cell, image.shape) - 0.5
            found.append(Regions(centres, sizes, values[at] * sizes))
        counts, cell = _pool(counts, 2), 2 * cell
    return strongest(found, count, image.shape)


def bin_shares(image: np.ndarray) -> Float[np.ndarray, "BINS H W"]:
    """Each pixel's share of each gray level. It is split between the nearest two."""
    levels = np.arange(BINS, dtype=np.float32)[:, None, None]
    return (1 - abs(np.float32(image).clip(0, 1) * (BINS - 1) - levels)).clip(0)


def saliency(
    counts: Float[np.ndarray, "B H W"], radii: Float[np.ndarray, "R"], smooth: bool = True
) -> Saliency:
    """The entropy at its peaks over scale, times the histogram's change per unit of log radius.

    `counts` is each cell's histogram. With `smooth`, cells on a disc's rim count in part.
    """
    reach, (height, width) = int(radii.max() + 0.5), counts.shape[1:]
    padding = [(reach, reach + -height % _TILE[0]), (reach + 1, reach + -width % _TILE[1])]
    padded, (down, across) = np.pad(counts, [(0, 0), *padding]), _TILE
    discs = tuple(map(float, radii)), smooth

    maps = np.empty((2 * len(radii) - 1, height, width), np.float32)

    def fill(corner: tuple[int, int]) -> None:
        top, left = corner
        own = padded[:, top : top + down + 2 * reach, left : left + across + 2 * reach + 1]
        found = np.asarray(_entropy_and_change.on_one_thread(own, *discs))  # type: ignore[attr-defined]
        maps[:, top : top + down, left : left + across] = found[:, : height - top, : width - left]

    corners = itertools.product(range(0, height, down), range(0, width, across))
    list((thread_map if height * width > _THREADED_CELLS else map)(fill, corners))
    return from_entropy(maps[: len(radii)], maps[len(radii) :], radii)


def from_entropy(
    entropy: Float[np.ndarray, "R H W"], change: Float[np.ndarray, "R-1 H W"], radii: np.ndarray
) -> Saliency:
    """`change` is the L1 distance between the histograms at successive radii."""
    rise, fall = entropy[1:-1] - entropy[:-2], entropy[1:-1] - entropy[2:]
    is_peak = (rise > 0) & (fall > 0)
    span = np.log(radii[2:] / radii[:-2]).astype(np.float32)[:, None, None]
    values = is_peak * entropy[1:-1] * (change[:-1] + change[1:]) / span
    return Saliency(values, (rise - fall) / (2 * np.where(is_peak, rise + fall, np.inf)))


@functools.partial(wide_jit, static_argnums=(1, 2))
def _entropy_and_change(counts: Array, radii: tuple[float, ...], smooth: bool) -> Array:
    """For one tile. Of running sums along the rows, a disc needs only those at its rim."""
    sums = einsum("bhw,vw->bhv", counts, np.tri(counts.shape[2], dtype=np.float32))
    reach = int(max(radii) + 0.5)
    distance = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1])

    def disc_totals(radius: float) -> Array:
        disc = (radius + 0.5 - distance).clip(0, 1) if smooth else 1.0 * (distance <= radius)
        rim = -np.diff(disc, prepend=0, append=0)

        @stage
        def totals(sums: Array) -> Array:
            terms = (
                float(rim[r, c]) * sums[:, r : r + _TILE[0], c : c + _TILE[1]]
                for r, c in np.argwhere(rim)
            )
            return jnp.maximum(sum(terms), 1e-9)

        return totals(sums)

    totals = list(map(disc_totals, radii))
    units = [stage(lambda own: 1 / sum(own))(own) for own in totals]
    entropy = [
        -sum(own * jnp.log2(own)) * k - jnp.log2(k) for own, k in zip(totals, units, strict=True)
    ]
    shares = map(jnp.multiply, totals, units, strict=True)
    return jnp.stack(entropy + [sum(abs(a - b)) for a, b in itertools.pairwise(shares)])


def _pool(counts: np.ndarray, side: int) -> np.ndarray:
    padded = np.pad(counts, [(0, 0), *((0, -n % side) for n in counts.shape[1:])])
    return sum(padded[:, r::side, c::side] for r, c in np.ndindex(side, side))  # type: ignore[return-value]
