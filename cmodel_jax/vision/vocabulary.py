"""Cluster the patches around interest points into templates (section 6.3.3 of the thesis)."""

import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from cmodel_jax.vision.correlation import normalize

_MAX_PATCHES = 40_000
_MAX_SHIFT, _MERGE_ABOVE = 2, 0.93  # pixels, and a correlation


def patches_at(image: np.ndarray, points: np.ndarray, size: int) -> Float[np.ndarray, "n s s"]:
    """The patches centred on those points that are far enough from the border."""
    corners = np.round(points).astype(int) - size // 2
    corners = corners[((corners >= 0) & (corners + size <= image.shape)).all(1)]
    if not len(corners):
        return np.zeros((0, size, size), image.dtype)
    return sliding_window_view(image, (size, size))[tuple(corners.T)]


def cluster_patches(
    patches: Float[np.ndarray, "n s s"],
    clusters: int = 150,
    *,
    min_members: int = 10,
    max_spread: float = 0.45,
    seed: int = 0,
) -> Float[np.ndarray, "V s s"]:
    """Templates with zero mean and unit norm, largest cluster first.

    After k-means on the normalised patches, a cluster is split if the trace of its covariance
    exceeds `max_spread`. It is merged into a larger one if a small shift makes their means alike,
    and removed if it then has fewer than `min_members`.
    """
    rng = np.random.default_rng(seed)
    shape = patches.shape[1:]
    chosen = rng.permutation(len(patches))[:_MAX_PATCHES]
    min_members = round(min_members * len(chosen) / max(len(patches), 1))
    vectors = normalize(patches[chosen]).reshape(len(chosen), -1) if len(chosen) else chosen

    groups = []
    for group in _k_means(vectors, clusters, rng):
        is_loose = len(group) >= 2 * min_members and group.var(0).sum() > max_spread
        groups += _k_means(group, 2, rng) if is_loose else [group]
    groups.sort(key=len, reverse=True)
    means = np.array([group.mean(0) for group in groups], np.float32).reshape(-1, *shape)
    members = np.array([len(group) for group in groups])

    # The larger cluster keeps its mean: averaging in a shifted copy would only blur it.
    similar = _best_shifted_correlation(means) > _MERGE_ABOVE
    for small in range(len(means)):
        larger = np.flatnonzero(similar[small, :small] & (members[:small] > 0))
        if len(larger):
            members[larger[0]] += members[small]
            members[small] = 0
    order = np.argsort(-members, kind="stable")
    return normalize(means[order[members[order] >= max(min_members, 1)]])


def _k_means(vectors: np.ndarray, clusters: int, rng: np.random.Generator) -> list[np.ndarray]:
    if not len(vectors):
        return []
    # Starting from distinct patches leaves no cluster empty when patches repeat.
    _, distinct = np.unique(vectors[:, :: max(1, vectors.shape[1] // 8)], axis=0, return_index=True)
    start = vectors[rng.permutation(distinct)[:clusters]]
    with threadpool_limits(2, "openmp"):  # more threads would add their sums in any order
        labels = KMeans(len(start), init=start, n_init=1, max_iter=25).fit_predict(vectors)
    return [vectors[labels == label] for label in np.unique(labels)]


def _best_shifted_correlation(means: np.ndarray) -> Float[np.ndarray, "V V"]:
    """The highest correlation between two templates' overlap, over small shifts."""
    size = means.shape[1]
    shifts = range(-min(_MAX_SHIFT, size // 4), min(_MAX_SHIFT, size // 4) + 1)

    def overlap(rows: int, columns: int) -> np.ndarray:
        window = means[:, max(rows, 0) : size + rows, max(columns, 0) : size + columns]
        return normalize(window).reshape(len(means), window.shape[1] * window.shape[2])

    return np.max([overlap(r, c) @ overlap(-r, -c).T for r in shifts for c in shifts], 0)
