"""The pairs or triangles of points that lie within reach of each other, a slab at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from cmodel_jax.inference.local.field import Field, quick_tree
from cmodel_jax.ragged import pairs_of

_SLAB_POINTS, _MOST_SLABS = 5000, 200
_MOST_TRIANGLES = 4_000_000  # beyond those in proportion to the points

# Their rows in a standard order, and the coordinates that a motif would keep.
Batch = tuple[Int[np.ndarray, "M size"], Float[np.ndarray, "M K"]]


class Tuples(NamedTuple):
    field: Field
    reach: float
    size: int
    turns: bool
    quota: Counter | None  # limits how many of a tuple's points are of each type

    @property
    def rough_count(self) -> float:
        field = self.field
        others = field.tree.query_ball_point(field.probes, self.reach, return_length=True) - 1.0
        return len(field.points) * np.mean(others ** (self.size - 1)) / math.factorial(self.size)

    def batches(self, shift: np.ndarray | float = 0.0) -> Iterator[Batch]:
        """Once the points are moved by `shift`. A tuple is in the slab of its first point."""
        points, types = self.field.points + shift, self.field.types
        along = points[:, self._longest_axis()]
        order = np.argsort(along, kind="stable")
        along, is_one_type = along[order], np.ptp(types) == 0
        step = max(_SLAB_POINTS, len(points) // _MOST_SLABS)
        budget = _MOST_TRIANGLES + 100 * len(points)
        for first in range(0, len(points), step):
            end = np.searchsorted(along, along[first : first + step][-1] + self.reach, "right")
            slab = order[first:end]
            rows = quick_tree(points[slab]).query_pairs(self.reach, output_type="ndarray")
            if end > first + step:
                rows = rows[rows[:, 0] < step]
            if self.size == 3:
                most, budget = budget, budget - int((np.bincount(rows[:, 0]) ** 2).sum())
                rows, coordinates = self._triangles(points[slab], types[slab], rows, most)
            else:
                rows, coordinates = self._pairs(points[slab], types[slab], rows)
            keep = np.flatnonzero(self._is_wanted(types[slab][rows], is_one_type))
            yield slab[rows.take(keep, 0)], coordinates.take(keep, 0)

    def _longest_axis(self) -> int:
        """That along which the fewest points lie within reach, so that slabs overlap least."""
        ranked = np.sort(self.field.probes, 0).T
        return int(np.argmin([np.searchsorted(own, own + self.reach).sum() for own in ranked]))

    def _pairs(self, points: np.ndarray, types: np.ndarray, rows: np.ndarray) -> Batch:
        offsets = points.take(rows[:, 1], 0) - points.take(rows[:, 0], 0)
        rise = types[rows[:, 1]] - types[rows[:, 0]]
        swap = np.where(rise == 0, offsets[:, 0], rise)[:, None] < 0
        rows = np.where(swap, rows[:, ::-1], rows)
        if self.turns:
            return rows, np.linalg.norm(offsets, axis=1, keepdims=True)
        return rows, np.where(swap, -offsets, offsets)

    def _triangles(
        self, points: np.ndarray, types: np.ndarray, rows: np.ndarray, most: int
    ) -> Batch:
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        one, other = pairs_of(rows[:, 0], rows[:, 0], most)
        one, other = one[one < other], other[one < other]
        rows = np.column_stack([rows[one], rows[other, 1]])
        rows = rows[_lengths(points, rows[:, 1], rows[:, 2]) <= self.reach]
        sides = np.column_stack(
            [_lengths(points, rows[:, k - 1], rows[:, k - 2]) for k in range(3)]
        )
        order = np.argsort(types[rows] + sides / (2 * self.reach))
        return np.take_along_axis(rows, order, 1), np.take_along_axis(sides, order, 1)

    def _is_wanted(
        self, kinds: Int[np.ndarray, "M size"], is_one_type: bool
    ) -> Bool[np.ndarray, "M"]:
        if self.quota:
            most = np.array([self.quota[t] for t in range(self.field.scenes.n_types)])
            return ((kinds[:, :, None] == kinds[:, None]).sum(2) <= most[kinds]).all(1)
        # A neuron's own rhythm, or a molecule's blinking, would hide what types do together.
        return (kinds[:, 0] != kinds[:, -1]) | is_one_type


def _lengths(points: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    offsets = points.take(first, 0) - points.take(second, 0)
    return np.sqrt(np.einsum("md,md->m", offsets, offsets))
