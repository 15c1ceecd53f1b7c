"""Index arithmetic for groups of unequal size that are stored end to end."""

import numpy as np


def ranks(sizes: np.ndarray) -> np.ndarray:
    """Count from 0 within each of the consecutive groups of these sizes."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def pairs_of(
    first: np.ndarray, second: np.ndarray, most: float = np.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Indices of the first `most` pairs of equal values in two arrays. `first` is sorted."""
    start, stop = (np.searchsorted(first, second, side) for side in ("left", "right"))
    counts = (stop - start)[np.cumsum(stop - start) <= most]
    return np.repeat(start[: len(counts)], counts) + ranks(counts), np.repeat(
        np.arange(len(counts)), counts
    )
