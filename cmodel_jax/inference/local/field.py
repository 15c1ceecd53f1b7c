"""All the points of some scenes in one space, with trees to look them up."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from cmodel_jax.scenes import Scenes
from cmodel_jax.windows import joined

_PROBES = 2000
_APART = 8  # times the longest scene


class Field:
    """Scenes lie far apart along the first axis. Everything is on the host, in float64."""

    def __init__(self, scenes: Scenes, volume: float) -> None:
        self.scenes, self.volume, self.types = scenes, volume, scenes.types
        self.scene, self.dims = scenes.scene_index, scenes.dims
        places = scenes.points - scenes.origin[self.scene]
        self._pitch = _APART * max(scenes.extent.max(initial=1e-30), np.abs(places).max(initial=0))
        self.corners = np.outer(np.arange(len(scenes)), np.eye(self.dims)[0] * self._pitch)
        self.points = places + self.corners[self.scene]
        self._trees: dict[int, tuple[np.ndarray, KDTree]] = {}
        self._pairs: dict[tuple[int, int], Any] = {}

    @classmethod
    def of(cls, scenes: Scenes) -> "Field":
        """Windows are put together again, so that each point is there once."""
        whole, volume = joined(scenes)
        return cls(replace(whole, indices=whole.numbers[0], parents=whole.numbers[1]), volume)

    def where(self, keep: Bool[np.ndarray, "N"]) -> "Field":
        return Field(self.scenes.where(keep), self.volume)

    def moved(self, by: Float[np.ndarray, "N D"]) -> "Field":
        return Field(replace(self.scenes, points=self.scenes.points + by), self.volume)

    @cached_property
    def tree(self) -> KDTree:
        return quick_tree(self.points)

    @cached_property
    def intensities(self) -> Float[np.ndarray, "T"]:
        return self.intensities_of(self.scenes.n_types)

    def intensities_of(self, n_types: int) -> Float[np.ndarray, "T"]:
        return (np.bincount(self.types, minlength=n_types) + 0.5) / self.volume

    @cached_property
    def probes(self) -> Float[np.ndarray, "P D"]:
        """Some of the points, to measure what surrounds a point."""
        return self.points[:: 1 + len(self.points) // _PROBES]

    def of_type(self, kind: int) -> tuple[Int[np.ndarray, "n"], KDTree]:
        rows, tree = self._with_none(kind)
        return rows[:-1], tree

    def _with_none(self, kind: int) -> tuple[Int[np.ndarray, "n+1"], KDTree]:
        if kind not in self._trees:
            rows = np.flatnonzero(self.types == kind)
            self._trees[kind] = np.append(rows, -1), quick_tree(self.points[rows])
        return self._trees[kind]

    def nearest(
        self, kind: int, places: np.ndarray, within: float, count: int = 1
    ) -> tuple[Float[np.ndarray, "M count"], Int[np.ndarray, "M count"]]:
        """The distances and rows of points of a type. Where there is none: infinity and -1."""
        rows, tree = self._with_none(kind)
        distances, found = tree.query(places, range(1, count + 1), distance_upper_bound=within)
        return distances, rows[found]

    def pairs(self, first: int, second: int, low: float, high: float) -> Int[np.ndarray, "2 M"]:
        """Points of two types that lie from `low` to `high` apart, in order of the first."""
        known = self._pairs.get((first, second), (0,))  # another thread may replace it
        if known[0] < high:
            (rows, tree), (others, other) = self.of_type(first), self.of_type(second)
            near = tree.sparse_distance_matrix(other, 1.2 * high, output_type="ndarray")
            near = near[np.argsort(near["i"] * len(others) + near["j"])]
            both = np.array([rows[near["i"]], others[near["j"]]])
            known = self._pairs[first, second] = 1.2 * high, both, near["v"]
        _, both, distances = known
        return both[:, (distances >= low) & (distances <= high) & (both[0] != both[1])]

    def scene_at(self, places: np.ndarray) -> Int[np.ndarray, "M"]:
        return np.rint(places[:, 0] / self._pitch).astype(int).clip(0, len(self.scenes) - 1)

    def crowd(self, places: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """The points in a box about each place, and the volume of it that was observed."""
        scene = self.scene_at(places)
        low, high = (
            (places - self.corners[scene] + side).clip(0, self.scenes.extent[scene])
            for side in (-radius, radius)
        )
        counts = self.tree.query_ball_point(places, radius, p=np.inf, return_length=True)
        return counts, (high - low).prod(1)

    def dispersion(self, radius: float) -> float:
        """The variance of the intensity in such boxes, over its squared mean."""
        counts, volumes = self.crowd(self.probes, radius)
        expected = volumes.sum() * len(self.points) / self.volume
        excess = (counts - 1).sum() - expected - 2 * np.sqrt(2 * expected)
        return float(max(excess, 0) / (expected + 1e-30))


def quick_tree(points: np.ndarray) -> KDTree:
    return KDTree(points, balanced_tree=False, compact_nodes=False)
