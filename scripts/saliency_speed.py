"""Time Kadir and Brady's saliency beside the same maps from scikit-image's rank filters."""

import functools
import timeit

import numpy as np
from skimage import data
from skimage.filters import rank
from skimage.morphology import disk

from cmodel_jax.vision.images import read_image
from cmodel_jax.vision.kadir_brady import BINS, bin_shares, from_entropy, kadir_brady, saliency


def ours(levels: np.ndarray, radii: np.ndarray) -> np.ndarray:
    return saliency(bin_shares(levels / (BINS - 1)), radii, smooth=False).values


def by_rank_filters(levels: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """The entropy comes from the histograms, in float32: that is faster than `rank.entropy`."""
    entropy, change, previous = [], [], None
    for radius in radii:
        histogram = rank.windowed_histogram(levels, disk(radius), n_bins=BINS).astype("f4")
        entropy.append(-np.einsum("hwb,hwb->hw", histogram, np.log2(histogram + 1e-20)))
        change += [] if previous is None else [np.einsum("hwb->hw", abs(histogram - previous))]
        previous = histogram
    return from_entropy(np.array(entropy), np.array(change), radii).values


def main() -> None:
    small, large = np.arange(3, 13), np.arange(5, 30, 3)
    for side, radii in (223, small), (223, large), (600, small), (600, large):
        image = read_image(data.coffee(), side).pixels
        levels = np.rint(image * (BINS - 1)).astype(np.uint8)
        jobs = [functools.partial(each, levels, radii) for each in (ours, by_rank_filters)]
        same = np.isclose(jobs[0](), jobs[1](), atol=1e-3).mean()
        jobs.append(functools.partial(kadir_brady, image))
        turns = [[timeit.timeit(job, number=1) for job in jobs] for _ in range(15)]
        own, theirs, whole = 1e3 * np.median(turns, 0)
        print(
            f"{image.shape}, {len(radii)} radii from {radii[0]} to {radii[-1]}: {own:.0f} ms"
            f" against {theirs:.0f} ms, {theirs / own:.1f} times as fast; {same:.2%} of the values"
            f" agree. The whole detector, at all its scales: {whole:.0f} ms"
        )


if __name__ == "__main__":
    main()
