"""Kadir and Brady's detector: discs whose histogram is most disordered at their own scale."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft

from cmodel_jax.vision.regions import LEAST_RADIUS, Regions, local_maxima, strongest

BINS = 16

_STEPS = 4  # radii in an octave
_CELL = 2  # in the first octave, pixels are counted in squares of this side
_LEAST_SALIENCY = 0.05
_FAVOUR = 1.0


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
            found.append(Regions(centres, sizes, values[at] * sizes**_FAVOUR))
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
    distance = np.hypot(*np.ogrid[-reach : reach + 1, -reach : reach + 1])
    size = [fft.next_fast_len(max(side, reach + 1) + reach, True) for side in (height, width)]
    spectrum, entropy, change, previous = fft.rfft2(counts, size), [], [], None
    for radius in radii:
        disc = (radius + 0.5 - distance).clip(0, 1) if smooth else distance <= radius
        sums = fft.irfft2(spectrum * fft.rfft2(disc.astype(np.float32), size), size)
        histogram = np.maximum(sums[:, reach : reach + height, reach : reach + width], 1e-9)
        histogram /= histogram.sum(0)
        entropy.append(-np.einsum("bhw,bhw->hw", histogram, np.log2(histogram)))
        change += [] if previous is None else [abs(histogram - previous).sum(0)]
        previous = histogram
    return from_entropy(np.array(entropy), np.array(change), radii)


def from_entropy(
    entropy: Float[np.ndarray, "R H W"], change: Float[np.ndarray, "R-1 H W"], radii: np.ndarray
) -> Saliency:
    """`change` is the L1 distance between the histograms at successive radii."""
    rise, fall = entropy[1:-1] - entropy[:-2], entropy[1:-1] - entropy[2:]
    is_peak = (rise > 0) & (fall > 0)
    span = np.log(radii[2:] / radii[:-2]).astype(np.float32)[:, None, None]
    values = is_peak * entropy[1:-1] * (change[:-1] + change[1:]) / span
    return Saliency(values, (rise - fall) / (2 * np.where(is_peak, rise + fall, np.inf)))


def _pool(counts: np.ndarray, side: int) -> np.ndarray:
    padded = np.pad(counts, [(0, 0), *((0, -n % side) for n in counts.shape[1:])])
    return sum(padded[:, r::side, c::side] for r, c in np.ndindex(side, side))  # type: ignore[return-value]
