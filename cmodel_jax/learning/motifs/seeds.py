"""Pairs of points whose offset recurs or, if motifs may turn, triangles whose sides do."""

from operator import itemgetter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cmodel_jax.errors import require
from cmodel_jax.inference.local.field import Field
from cmodel_jax.learning.motifs.peaks import JITTER, Histogram, excess
from cmodel_jax.learning.motifs.tuples import Batch, Tuples
from cmodel_jax.parallel import thread_map

# By the size of a seed: the neighbours of a point that are tried first, and the least and the most
# that are tried next. Between those two, the number is set by a budget of tuples.
_NEIGHBOURS, _BUDGETS = {2: (64, 64, 512), 3: (4, 12, 96)}, {2: 3e7, 3: 1.5e7}
_MOST_PAIRS = 20_000_000  # beyond those in proportion to the points
_CELLS = 10, 25, 70  # across the reach
_SEEDS = 8  # at each resolution
_MEMBERS = 300  # of a cell, from which its seed is chosen


class Seed(NamedTuple):
    types: Int[np.ndarray, "m"]
    points: Float[np.ndarray, "m D"]
    std: float


class _Cell(NamedTuple):
    histogram: Histogram
    slot: int
    size: int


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


def find_seeds(tuples: Tuples, rng: np.random.Generator) -> list[Seed]:
    """The likeliest first. The resolutions take turns, since bursts can fill the coarse ones."""
    field, items = tuples.field, tuples.rough_count
    histograms = [Histogram(tuples.reach / cells, items, rng) for cells in _CELLS]

    def counted(job: tuple[list[Histogram], np.ndarray | float]) -> np.ndarray:
        own, shift = job
        counts = np.zeros((len(own), 2 ** own[0].bits), np.int32)
        for batch in tuples.batches(shift):
            for row, histogram in zip(counts, own, strict=True):
                np.add.at(row, _slots(histogram, field, batch), np.int32(1))
        return counts

    shakes = (
        ([own], rng.uniform(-1, 1, field.points.shape) * JITTER * own.width / np.sqrt(2))
        for own in histograms
    )
    counts, *chance = thread_map(counted, [(histograms, 0.0), *shakes], alone=0)
    cells = []
    for histogram, own, (shaken,) in zip(histograms, counts, chance, strict=True):
        strength = excess(own, [shaken])
        best = np.argpartition(-strength, _SEEDS)[:_SEEDS]
        for rank, slot in enumerate(best[np.argsort(-strength[best])]):
            cells.append(((rank, -strength[slot]), _Cell(histogram, slot, own[slot])))
    return _typical(tuples, [cell for _, cell in sorted(cells, key=itemgetter(0)) if cell.size])


def _typical(tuples: Tuples, cells: list[_Cell]) -> list[Seed]:
    """The most central of each cell's first members."""
    field, members = tuples.field, {cell: list[tuple]() for cell in cells}
    for batch in tuples.batches():
        short = [cell for cell in cells if len(members[cell]) < min(cell.size, _MEMBERS)]
        if not short:
            break
        slots = {own: _slots(own, field, batch) for own in {cell.histogram for cell in short}}
        for cell in short:
            some = np.flatnonzero(slots[cell.histogram] == cell.slot)[:_MEMBERS]
            members[cell] += zip(batch[0][some], batch[1][some], strict=True)

    def seed(cell: _Cell) -> Seed:
        rows, coordinates = map(np.array, zip(*members[cell], strict=True))
        central = rows[np.abs(coordinates - np.median(coordinates, 0)).sum(1).argmin()]
        return Seed(field.types[central], field.points[central], cell.histogram.width / 3)

    return list(map(seed, cells))


def _slots(histogram: Histogram, field: Field, batch: Batch) -> Int[np.ndarray, "M"]:
    return histogram.slots(list(field.types[batch[0].T]), batch[1])
