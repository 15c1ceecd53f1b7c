"""Find where many parts lie, by aligning the scenes on one of them.

An offset between two parts may barely stand out from the clutter. But each part that is placed
says which of a scene's points is the anchor, and that makes the next part's offset clearer.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import ndimage
from scipy.special import xlogy
from skimage.measure import block_reduce

from cmodel_jax.learning.starts import Family
from cmodel_jax.parallel import thread_map
from cmodel_jax.ragged import pairs_of
from cmodel_jax.scenes import Scenes

_CELLS = 2**16  # of a histogram of offsets
_MAX_PAIRS = 10_000_000  # over all types
_SWEEPS = 3
_PRESENCE = 0.7


class Peak(NamedTuple):
    gain: float  # in log likelihood, roughly
    offset: Float[np.ndarray, "D"]
    std: Float[np.ndarray, "D"]


class Offsets:
    """Where the points of one type lie from each anchor of their scene, on a grid.

    Anchors are rows of the scenes' points. Without any, each scene's is the origin.
    """

    def __init__(
        self, scenes: Scenes, anchors: np.ndarray | None, part_type: int, most: int
    ) -> None:
        index = scenes.scene_index
        origin, inside = _region(scenes)
        # Points outside the region would stand out wherever they are, since no clutter is there.
        members = np.flatnonzero((scenes.types == part_type) & inside)
        scene = np.arange(len(scenes)) if anchors is None else index[anchors]
        places = np.zeros_like(scenes.origin) if anchors is None else scenes.points[anchors]
        self.anchor, point = pairs_of(scene, index[members], most)
        self.point = members[point]
        if anchors is not None:
            other = anchors[self.anchor] != self.point
            self.anchor, self.point = self.anchor[other], self.point[other]
        offsets = scenes.points[self.point] - places[self.anchor]

        low, extent = origin[scene] - places, scenes.extent[scene]
        self.side = max(2 ** int(math.log2(_CELLS) / max(scenes.dims, 1.25)), 2)
        self.corner = offsets.min(0, initial=np.inf).clip(max=low.min(0))
        far = offsets.max(0, initial=-np.inf).clip(min=(low + extent).max(0))
        self.step = (far - self.corner) / self.side
        self.edges = [
            np.rint((e - self.corner) / self.step).astype(int) for e in (low, low + extent)
        ]
        cell = np.minimum((offsets - self.corner) / self.step, self.side - 1).astype(int)
        self.cell = np.ravel_multi_index(tuple(cell.T), (self.side,) * scenes.dims)
        self.offsets = np.ascontiguousarray((offsets - self.corner).T, np.float32)
        self.intensity = np.bincount(self.anchor, minlength=len(scene)) / extent.prod(1)

    def peak(self, anchor_weight: np.ndarray, pair_weight: np.ndarray | float = 1.0) -> Peak:
        """The offset and the spread at which there are most clearly more points than clutter."""
        dims, mass = len(self.step), anchor_weight * self.intensity
        seen = np.bincount(self.cell, anchor_weight[self.anchor] * pair_weight, self.side**dims)
        covered = (
            np.cumsum(
                np.bincount(low, mass, self.side + 1) - np.bincount(high, mass, self.side + 1)
            )[:-1]
            for low, high in zip(self.edges[0].T, self.edges[1].T, strict=True)
        )
        shares = [axis.clip(0) / (mass.sum() + 1e-300) for axis in covered]
        expected = functools.reduce(np.multiply.outer, shares) * mass.sum() * self.step.prod()
        maps, window = np.stack([seen.reshape(expected.shape), expected]), (4 * np.pi) ** (dims / 2)
        # Where the anchor is in doubt, pairs share points, and wide windows' counts vary more.
        doubt = (mass * (1 - anchor_weight)).sum() / (anchor_weight.sum() + 1e-300)
        peaks = []
        for level in range(max(self.side.bit_length() - 4, 1)):
            size = self.step * 2**level
            found, usual = window * ndimage.gaussian_filter(
                maps, (0,) + (1,) * dims, mode="constant", truncate=3
            )
            usual += anchor_weight.max()
            gain = np.where(found > usual, xlogy(found, found / usual) - found + usual, 0)
            gain /= 1 + 2 * doubt * window * size.prod()
            cell = np.array(np.unravel_index(gain.argmax(), gain.shape))
            peaks.append(Peak(gain.max(), self.corner + (cell + 0.5) * size, size))
            maps = block_reduce(maps, (1,) + (2,) * dims, np.sum)
        return max(peaks, key=lambda peak: peak.gain)

    def nearness(self, peak: Peak) -> Float[np.ndarray, "pairs"]:
        """Each pair's density at the peak, as a share of its highest."""
        centre, std = (peak.offset - self.corner).astype("f4"), peak.std.astype("f4")
        squares = sum(((x - c) / s) ** 2 for x, c, s in zip(self.offsets, centre, std, strict=True))
        return np.exp(-np.asarray(squares).clip(max=100) / 2)

    def support(self, peak: Peak, weight: np.ndarray) -> Float[np.ndarray, "anchors"]:
        """The log ratio that a part at this peak gives each anchor."""
        density = (
            np.bincount(self.anchor, weight, len(self.intensity))
            / (np.sqrt(2 * np.pi) * peak.std).prod()
        )
        return np.log(1 - _PRESENCE + _PRESENCE * density / np.maximum(self.intensity, 1e-300))


def _region(scenes: Scenes) -> tuple[Float[np.ndarray, "I D"], np.ndarray]:
    """The scenes' lower corners, which users may have left out, and which points lie within."""
    for origin in (scenes.origin, scenes.centres - scenes.extent / 2):
        place = (scenes.points - origin[scenes.scene_index]) / scenes.extent[scenes.scene_index]
        inside = ((place >= 0) & (place <= 1)).all(1)
        if inside.mean() > 0.8:
            break
    return origin, inside


def aligned_shapes(
    scenes: Scenes, family: Family, count: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "count F D"], Float[np.ndarray, "count F*D F*D"]]:
    """Means and covariances to start from: the best of alignments on twice as many anchors."""
    types, relative = family.part_types, family.invariance == "translation"
    anchors: Any = np.resize(rng.permutation(len(types)), 2 * count) if relative else [None]
    jobs = list(zip(anchors, rng.spawn(len(anchors)), strict=True))
    found = sorted(
        thread_map(lambda job: _align(scenes, types, *job), jobs, 0), key=lambda f: -f[0]
    )
    _, means, stds = map(np.array, zip(*found[:count], strict=True))
    if not relative:  # there is one alignment, so the others are broader copies
        means, stds = means.repeat(count, 0), stds * 1.5 ** np.arange(count)[:, None, None]
    means -= means.mean(1, keepdims=True) * relative
    return means, np.array([np.diag(std.ravel() ** 2) for std in stds])


def _align(
    scenes: Scenes, types: Sequence[int], anchor: int | None, rng: np.random.Generator
) -> tuple[float, np.ndarray, np.ndarray]:
    """A score, and each part's offset from the anchor part with its spread."""
    rows = None if anchor is None else np.flatnonzero(scenes.types == types[anchor])
    scene = np.arange(len(scenes)) if rows is None else scenes.scene_index[rows]
    tables = {t: Offsets(scenes, rows, t, _MAX_PAIRS // len(set(types))) for t in set(types)}
    parts = [f for f in rng.permutation(len(types)).tolist() if f != anchor]
    support, peaks = np.zeros((len(types), len(scene))), dict[int, Peak]()
    claims = {
        t: np.zeros(len(table.cell), np.int8) for t, table in tables.items() if types.count(t) > 1
    }

    weight = _posterior(support.sum(0), scene)[0]
    first = {t: table.peak(weight).gain for t, table in tables.items()}
    parts.sort(key=lambda f: -first[types[f]])
    for f in parts * _SWEEPS:
        table, claim = tables[types[f]], claims.get(types[f])
        if claim is not None and f in peaks:
            claim -= table.nearness(peaks[f]) > 0.02
        # Parts of one type must take different points.
        free = 1.0 if claim is None else claim == 0
        peaks[f] = table.peak(_posterior(support.sum(0) - support[f], scene)[0], free)
        nearness = table.nearness(peaks[f])
        support[f] = table.support(peaks[f], nearness * free)
        if claim is not None:
            claim += nearness > 0.02
    score = _posterior(support.sum(0), scene)[1]
    mean, std = np.zeros((2, len(types), scenes.dims))
    std[:] = np.min([peak.std for peak in peaks.values()] or scenes.extent, 0) / 2
    for f, peak in peaks.items():
        mean[f], std[f] = peak.offset, peak.std
    return score, mean, std


def _posterior(
    log_ratio: np.ndarray, scene: Int[np.ndarray, "anchors"]
) -> tuple[np.ndarray, float]:
    """The probability that each anchor is the true one, and the log ratio of all the scenes."""
    counts = np.bincount(scene)
    ratio = _PRESENCE * np.exp(log_ratio.clip(max=600)) / counts[scene]
    total = np.bincount(scene, ratio) + 1 - _PRESENCE
    return ratio / total[scene], float(np.log(total).sum())
