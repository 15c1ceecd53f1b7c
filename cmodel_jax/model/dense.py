"""A star of parts over a grid of descriptors, with no detector before it."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from cmodel_jax.errors import require
from cmodel_jax.inference.dense import GridParts, part_terms
from cmodel_jax.model.presence import IndependentPresence
from cmodel_jax.model.star import StarShape

_MOST_EVIDENCE = 12.0  # that one patch can give, as a logarithm


class Grid(NamedTuple):
    """Descriptors less the clutter's mean. Cells outside the image are 0 in both arrays."""

    cells: Float[Any, "... H W C"]
    inside: Float[Any, "... H W"]


class PatchAppearance(eqx.Module):
    """Parts of one size, which see a patch of S x S blocks of `block` x `block` cells.

    The log ratio of two Gaussians with one covariance is linear: `filters` . patch + `bias`.
    """

    filters: Float[Array, "F S S C"]
    bias: Float[Array, "F"]
    block: int = eqx.field(static=True)

    def ratios(self, grid: Grid) -> Float[Array, "F H W"]:
        """Of the patch about each block."""
        responses = lax.conv_general_dilated(
            in_blocks(_widened(grid.cells), self.block)[None],
            _widened(self.filters).transpose(1, 2, 3, 0),
            (1, 1),
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision="highest",
        )[0]
        ratios = jnp.exp(jnp.minimum(responses + self.bias, _MOST_EVIDENCE))
        return (ratios * in_blocks(grid.inside[..., None], self.block)).transpose(2, 0, 1)


class DenseConstellation(eqx.Module):
    """One view of an object. Lengths are in cells.

    The shape's part 0 is the landmark, which is the object's centre and is never seen. Its other
    parts are those of `presence`, and of each `appearance` in turn.
    """

    shape: StarShape
    presence: IndependentPresence
    appearance: tuple[PatchAppearance, ...]
    extent: Float[Array, "2"]  # the height and width of the object's box

    def __check_init__(self) -> None:
        counts = len(self.shape.mean) - 1, len(self.presence.probs), len(self.blocks)
        require(len(set(counts)) == 1, f"shape, presence and appearance have {counts} parts")

    @property
    def blocks(self) -> np.ndarray:
        """Each part's block size."""
        return np.concatenate([[group.block] * len(group.bias) for group in self.appearance])

    def mirrored(self, channels: np.ndarray) -> "DenseConstellation":
        """Flipped left to right, given the order that flipping puts the channels in."""
        filters = [
            np.asarray(group.filters)[:, :, ::-1][..., channels] for group in self.appearance
        ]
        return eqx.tree_at(
            lambda view: [view.shape.mean, *(group.filters for group in view.appearance)],
            self,
            [np.asarray(self.shape.mean) * np.array([1, -1], "f"), *filters],
        )

    def locate(self, grid: Grid, landmark: Array) -> tuple[Float[Array, "F 2"], Array, Array]:
        """Each part's most probable position and probability of being present, and log R."""
        found = [parts.best_cells(own.ratios(grid), landmark) for own, parts in by_size([self])]
        positions, present, factors = map(jnp.concatenate, zip(*found, strict=True))
        return positions, present, jnp.log(factors).sum()


def log_terms(
    views: Sequence[DenseConstellation], grid: Grid, rows: Array, columns: Array
) -> list[Float[Array, "F R C"]]:
    """For each view, its parts' terms. Their sum is log R, given the landmark's place.

    The views must have the same block sizes.
    """
    pieces, groups = [], zip(*(view.appearance for view in views), strict=True)
    for (appearance, parts), alike in zip(by_size(views), groups, strict=True):
        ratios = appearance.ratios(grid)
        chances = map(parts.chances, (rows, columns), ratios.shape[1:], range(2), strict=True)
        stops = np.cumsum([len(group.bias) for group in alike])
        pieces.append(jnp.split(part_terms(ratios, parts.presence, *chances), stops[:-1]))
    return [jnp.concatenate(own) for own in zip(*pieces, strict=True)]


def in_blocks(cells: Any, block: int) -> Any:
    """The mean of each whole block of an (H, W, C) array, in NumPy or JAX."""
    if block == 1:
        return cells
    height, width = (side // block * block for side in cells.shape[:2])
    rows = functools.reduce(operator.add, (cells[a:height:block] for a in range(block)))
    return functools.reduce(operator.add, (rows[:, b:width:block] for b in range(block))) / block**2


def by_size(views: Sequence[DenseConstellation]) -> list[tuple[PatchAppearance, GridParts]]:
    """The parts of each size, of all the views together: one wide product is faster."""

    def arrays(view: DenseConstellation, size: int) -> tuple[Array, ...]:
        group = view.appearance[size]
        own = np.flatnonzero(view.blocks == group.block)
        first, last = own[0], own[-1] + 1
        geometry = view.shape.mean[1:], view.shape.variance[1:], view.presence.probs
        return group.filters, group.bias, *(array[first:last] for array in geometry)

    found = []
    for size, block in enumerate(group.block for group in views[0].appearance):
        alike = zip(*(arrays(view, size) for view in views), strict=True)
        filters, bias, *geometry = (each[0].__array_namespace__().concat(each) for each in alike)
        found.append((PatchAppearance(filters, bias, block), GridParts(block, *geometry)))
    return found


def _widened(array: Array) -> Array:
    """On a CPU, XLA convolves a multiple of 8 channels twice as fast."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % 8)])
