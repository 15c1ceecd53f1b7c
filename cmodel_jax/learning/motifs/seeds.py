"""Pairs of points whose offset recurs or, if motifs may turn, triangles whose sides do."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cmodel_jax.errors import require
from cmodel_jax.inference.local.field import Field
from cmodel_jax.learning.motifs.peaks import JITTER, Histogram, excess
from cmodel_jax.parallel import thread_map
from cmodel_jax.ragged import pairs_of

# By the size of a seed: the neighbours of a point that are tried first, and the least and the most
# that are tried next. Between those two, the number is set by a budget of tuples.
_NEIGHBOURS, _BUDGETS = {2: (64, 64, 512), 3: (4, 12, 96)}, {2: 3e7, 3: 1.5e7}
_MOST_TUPLES, _MOST_PAIRS = 4_000_000, 20_000_000  # beyond those in proportion to the points
_CELLS = 10, 25, 70  # across the reach
_SEEDS = 8  # at each resolution


class Seed(NamedTuple):
    types: Int[np.ndarray, "m"]
    points: Float[np.ndarray, "m D"]
    std: float


def seed_reaches(field: Field, reach: float, size: int) -> list[float]:
    """Up to `reach`, the shortest first. They keep the tuples in proportion to the points."""
    (first, low, high), count = _NEIGHBOURS[size], len(field.points)
    most = int(np.clip((_BUDGETS[size] / count) ** (1 / (size - 1)), low, high))
    distances = np.median(field.tree.query(field.probes, [first + 1, most + 1])[0], 0)
    reaches = np.unique(distances.clip(max=reach)).tolist()
    crowds = field.tree.query_ball_point(field.probes, reaches[-1], return_length=True)
    require(
        reaches[0] > 0 and crowds.mean() < _MOST_PAIRS / count + 10 * most,
        f"{crowds.max():,} points pile up in one place: remove such spots, or repeats of a point",
    )
    return reaches


def find_seeds(
    field: Field,
    reach: float,
    size: int,
    turns: bool,
    quota: Counter | None,
    rng: np.random.Generator,
) -> list[Seed]:
    """Of `size` points each, the likeliest first. `quota` limits how many are of each type."""
    rows, coordinates = _tuples(field, reach, size, turns, quota)
    labels = list(field.types[rows.T])

    def at_resolution(job: tuple[int, np.random.Generator]) -> list[tuple[float, Seed]]:
        width, own = reach / job[0], job[1]
        histogram = Histogram(width, len(rows), own)
        shaken = field.moved(own.uniform(-1, 1, field.points.shape) * JITTER * width / np.sqrt(2))
        others, theirs = _tuples(shaken, reach, size, turns, quota)
        slots = histogram.slots(labels, coordinates)
        chance = histogram.counts(histogram.slots(list(field.types[others.T]), theirs))
        strength = excess(histogram.counts(slots), [chance])
        best = np.argpartition(-strength, _SEEDS)[:_SEEDS]
        found = []
        for slot in best[np.argsort(-strength[best])]:
            if len(members := np.flatnonzero(slots == slot)):
                gaps = np.abs(coordinates[members] - np.median(coordinates[members], 0)).sum(1)
                central = rows[members[gaps.argmin()]]
                seed = Seed(field.types[central], field.points[central], width / 3)
                found.append((strength[slot], seed))
        return found

    jobs = zip(_CELLS, rng.spawn(len(_CELLS)), strict=True)
    # The resolutions take turns, since bursts can fill the coarse ones.
    ranked = [
        (rank, -strength, seed)
        for own in thread_map(at_resolution, jobs, alone=0)
        for rank, (strength, seed) in enumerate(own)
    ]
    return [seed for *_, seed in sorted(ranked, key=lambda each: each[:2])]


def _tuples(
    field: Field, reach: float, size: int, turns: bool, quota: Counter | None
) -> tuple[Int[np.ndarray, "M size"], np.ndarray]:
    """Their rows in a standard order, and the coordinates that a motif would keep."""
    points, types = field.points, field.types
    rows = field.tree.query_pairs(reach, output_type="ndarray")
    if size == 3:
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        one, other = pairs_of(rows[:, 0], rows[:, 0], _MOST_TUPLES + 100 * len(points))
        one, other = one[one < other], other[one < other]
        rows = np.column_stack([rows[one], rows[other, 1]])
        rows = rows[_lengths(points, rows[:, 1], rows[:, 2]) <= reach]
        sides = np.column_stack(
            [_lengths(points, rows[:, k - 1], rows[:, k - 2]) for k in range(3)]
        )
        order = np.argsort(types[rows] + sides / (2 * reach))
        rows, coordinates = (np.take_along_axis(a, order, 1) for a in (rows, sides))
    else:
        offsets, rise = points[rows[:, 1]] - points[rows[:, 0]], np.diff(types[rows])[:, 0]
        swap = np.where(rise == 0, offsets[:, 0], rise)[:, None] < 0
        rows, coordinates = np.where(swap, rows[:, ::-1], rows), np.where(swap, -offsets, offsets)
        coordinates = np.linalg.norm(offsets, axis=1, keepdims=True) if turns else coordinates
    kinds = types[rows]
    if quota:
        most = np.array([quota[t] for t in range(field.scenes.n_types)])
        keep = ((kinds[:, :, None] == kinds[:, None]).sum(2) <= most[kinds]).all(1)
    else:
        # A neuron's own rhythm, or a molecule's blinking, would hide what types do together.
        keep = (kinds[:, 0] != kinds[:, -1]) | (types == types[0]).all()
    return rows[keep], coordinates[keep]


def _lengths(points: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    offsets = points.take(first, 0) - points.take(second, 0)
    return np.sqrt(np.einsum("md,md->m", offsets, offsets))
