"""Cut the hypotheses into tiles of a few fixed shapes, on the host.

A cell is one scene with one presence pattern. Its hypotheses are a grid with an axis, or slot, for
each present part. A tile is a box of that grid, and a kernel is compiled code for boxes of one
shape. Every tile is on a flat list, so time follows the true number of hypotheses.
"""

import math
from typing import NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Int

from cmodel_jax.errors import InputError
from cmodel_jax.inference.potentials import presence_patterns
from cmodel_jax.ragged import ranks

MAX_PARTS = 16
MAX_HYPOTHESES = 10**12
MAX_CELLS = 2**25

# The first two candidates are not points: one pads a tile, the other fills a missing part's slot.
PADDING, MISSING = 0, 1

_MAX_BLOCK = 20  # blocks are unrolled, so this bounds the time to compile
_STEP_HYPOTHESES = 2**19  # one step of a kernel stays in the cache
_COMPILE_NS = 1e9
_SMALL_JOB_NS = 1e6  # below this, a kernel that is already compiled beats one that fits
_STANDARD_LANES = 256


class Kernel(NamedTuple):
    """The static shape of one kernel's work."""

    blocks: tuple[int, ...]  # candidates per slot; the present parts take the last slots
    fewest: int  # it serves patterns with `fewest` to len(blocks) present parts
    lanes: int = 0  # tiles per step
    steps: int = 0


class Tiles(eqx.Module):
    """One kernel's tiles. The lane is the last axis, which the compiler vectorises."""

    scene: Int[Array, "*steps lanes"]
    pattern: Int[Array, "*steps lanes"]
    first: Int[Array, "*steps slots lanes"]  # each slot's first candidate
    count: Int[Array, "*steps slots lanes"]  # and how many of its block are real
    blocks: tuple[int, ...] = eqx.field(static=True)


class Plan(eqx.Module):
    """The candidates (pairs of a part and a point of its type) and the tiles over them."""

    part: Int[Array, "C"]
    point: Int[Array, "C"]
    scene: Int[Array, "C"]
    tiles: tuple[Tiles, ...]
    shared: bool = eqx.field(static=True)  # whether two parts can want the same point


def slot_parts(parts: int) -> Int[np.ndarray, "2**F F"]:
    """The part in each slot of each pattern: the missing parts, then the present ones."""
    return np.argsort(presence_patterns(parts), axis=1, kind="stable")


def round_up(size: int, least: int = 1, bits: int = 3) -> int:
    """Round to a few significant bits, so that sizes, and with them compilations, recur."""
    unit = 1 << max(int(size).bit_length() - bits, 0)
    return max(least, -(-int(size) // unit) * unit)


def check_size(counts: Int[np.ndarray, "I F"], batched: bool = False) -> None:
    """Refuse a job that exact enumeration could not finish."""
    scenes, parts = counts.shape
    if parts > MAX_PARTS:
        raise InputError(f"{parts} parts are more than exact enumeration's limit of {MAX_PARTS}")
    if (hypotheses := (counts + 1.0).prod(1).sum()) > MAX_HYPOTHESES:
        raise InputError(
            f"{hypotheses:.1e} hypotheses are more than the limit of {MAX_HYPOTHESES:.0e} a call:"
            " use fewer parts, points or scenes, or a Gaussian shape and method='auto'"
        )
    if scenes << parts > MAX_CELLS and not batched:
        raise InputError(
            f"{scenes:,} scenes are more than the limit of {MAX_CELLS >> parts:,} a call"
            f" at {parts} parts: pass them in batches"
        )


def choose_kernels(counts: Int[np.ndarray, "I F"], reuse: int | None = None) -> tuple[Kernel, ...]:
    """Pick the tile shapes that are fastest for these numbers of candidates.

    If it is known that they will be run `reuse` times, the time to compile them counts too.
    """
    parts = counts.shape[1]
    sample = counts[:: max(1, (len(counts) << parts) // 8192)]
    _, pattern, cells = _cells(sample)
    present = presence_patterns(parts).sum(1)[pattern]
    scale = (reuse or 1) * len(counts) / max(len(sample), 1)

    standard = (1,) * max(parts - 4, 0) + (4,) * min(parts, 4)
    if scale * _cost(cells, standard) < _SMALL_JOB_NS * max((reuse or 1) / 5, 1):
        return (Kernel(standard, 0, _STANDARD_LANES),)

    # Huge jobs get larger tiles, which keeps their list short.
    largest = int(np.clip((counts + 1.0).prod(1).sum() / 2**18, 2**14, 2**18))
    groups = {k: cells[present == k, -k:] for k in range(parts, 0, -1)}
    groups[1] = cells[present <= 1, -1:]
    own = {k: _best_blocks(group, largest) for k, group in groups.items() if len(group)}
    total = sum(_cost(groups[k], blocks) for k, blocks in own.items())
    worthwhile = max(0.08 * total, _COMPILE_NS / scale if reuse else 0)
    kernels: list[Kernel] = []
    for k, blocks in own.items():
        # Another kernel takes time to compile, so it has to save a good share of the whole.
        if kernels:
            wide = cells[present == k if k > 1 else present <= 1]
            if _cost(wide, kernels[-1].blocks) - _cost(wide, blocks) < worthwhile:
                continue
            kernels[-1] = kernels[-1]._replace(fewest=k + 1)
        kernels.append(Kernel(blocks if kernels else (1,) * (parts - k) + blocks, 0))
    return tuple(kernels)


def reserve(kernels: tuple[Kernel, ...], counts: Int[np.ndarray, "I F"]) -> tuple[Kernel, ...]:
    """Give each kernel enough steps for these scenes. Kernels never shrink."""
    reserved = []
    for kernel in kernels:
        tiles = int(_grid(_cells(counts, kernel)[2], kernel.blocks).prod(1).sum())
        lanes = kernel.lanes
        if not lanes:
            widest = int(np.clip(_STEP_HYPOTHESES // math.prod(kernel.blocks), 32, 1024))
            lanes = 32 * round_up(math.ceil(tiles / math.ceil(max(tiles, 1) / widest) / 32), 1)
            lanes = _STANDARD_LANES if tiles <= _STANDARD_LANES <= widest else lanes
        steps = round_up(math.ceil(tiles / lanes), max(kernel.steps, 1), bits=5)
        reserved.append(kernel._replace(lanes=lanes, steps=steps))
    return tuple(reserved)


def make_plan(
    scene: Int[np.ndarray, "N"],
    types: Int[np.ndarray, "N"],
    part_types: tuple[int, ...],
    counts: Int[np.ndarray, "I F"],
    kernels: tuple[Kernel, ...],
    points: int,
) -> Plan:
    """List candidates and tiles, with room for `points` points. `scene` must be sorted."""
    members = [np.flatnonzero(types == t) for t in part_types]
    repeats = max(map(part_types.count, part_types))
    point, part = np.zeros((2, 2 + repeats * points), np.int32)
    real = slice(2, 2 + counts.sum())
    point[real] = np.concatenate(members)
    part[real] = np.repeat(np.arange(len(members)), counts.sum(0))
    owner = np.zeros_like(point)
    owner[real] = scene[point[real]]
    starts = 2 + np.cumsum(counts.T).reshape(counts.T.shape).T - counts
    tiles = tuple(_tiles(counts, starts, kernel) for kernel in kernels)
    return Plan(part, point, owner, tiles, shared=repeats > 1)  # type: ignore[arg-type]


def _cells(
    counts: np.ndarray, kernel: Kernel | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scene, pattern and size along each slot of the cells that have hypotheses."""
    parts = counts.shape[1]
    fewest, slots = (kernel.fewest, len(kernel.blocks)) if kernel else (0, parts)
    present = presence_patterns(parts)
    patterns = np.flatnonzero((present.sum(1) >= fewest) & (present.sum(1) <= slots))
    empty = (counts == 0) @ (1 << np.arange(parts)[::-1])
    scene, which = np.nonzero(empty[:, None] & patterns == 0)
    # A missing part's slot has one candidate, which the last column stands for.
    column = np.where(np.sort(present, 1), slot_parts(parts), parts)[patterns, -slots:]
    sizes = np.pad(counts, ((0, 0), (0, 1)), constant_values=1)[scene[:, None], column[which]]
    return scene, patterns[which], sizes


def _grid(sizes: np.ndarray, blocks: tuple[int, ...]) -> np.ndarray:
    """How many tiles each cell needs along each slot."""
    return -(-sizes[:, -len(blocks) :] // np.array(blocks))


def _cost(sizes: np.ndarray, blocks: tuple[int, ...]) -> float:
    """Rough nanoseconds: gathering a tile, its prefixes, and its hypotheses."""
    tile: float = 10 + 2 * len(blocks) ** 2 + 2 * sum(blocks)
    tile += np.cumprod(blocks)[:-1].sum() * 0.7 + math.prod(blocks) * 0.13
    return float(_grid(sizes, blocks).prod(1, dtype=float).sum() * tile)


def _best_blocks(sizes: np.ndarray, largest: int) -> tuple[int, ...]:
    """Improve one slot's block at a time, starting from the last, which gains most from size."""
    sizes = sizes[:: max(1, len(sizes) // 500)]
    blocks = (1,) * sizes.shape[1]
    for slot in 2 * list(reversed(range(len(blocks)))):
        options = [(*blocks[:slot], b, *blocks[slot + 1 :]) for b in range(1, _MAX_BLOCK + 1)]
        blocks = min((b for b in options if math.prod(b) <= largest), key=lambda b: _cost(sizes, b))
    return blocks


def _tiles(counts: np.ndarray, starts: np.ndarray, kernel: Kernel) -> Tiles:
    scene, pattern, sizes = _cells(counts, kernel)
    slots, parts = len(kernel.blocks), counts.shape[1]
    present = np.sort(presence_patterns(parts), 1)[pattern, -slots:]
    cell_first = np.where(present, starts[scene[:, None], slot_parts(parts)[pattern, -slots:]], 1)
    grid = _grid(sizes, kernel.blocks)
    cell, rank = np.repeat(np.arange(len(grid)), grid.prod(1)), ranks(grid.prod(1))

    def lay_out(values: np.ndarray, dtype: type) -> np.ndarray:
        padded: np.ndarray = np.zeros(kernel.steps * kernel.lanes, dtype)
        padded[: len(values)] = values
        return padded.reshape(kernel.steps, kernel.lanes)

    first, count = [], []
    for slot, block in enumerate(kernel.blocks):
        rank, position = np.divmod(rank, grid[cell, slot])
        first.append(lay_out(cell_first[cell, slot] + position * block, np.int32))
        count.append(lay_out(np.minimum(sizes[cell, slot] - position * block, block), np.int8))
    return Tiles(
        lay_out(scene[cell], np.int32),  # type: ignore[arg-type]
        lay_out(pattern[cell], np.int32),  # type: ignore[arg-type]
        np.stack(first, 1),  # type: ignore[arg-type]
        np.stack(count, 1),  # type: ignore[arg-type]
        kernel.blocks,
    )
