"""The star's sum when every cell of a grid is a candidate, and the landmark is hidden.

Given the landmark the parts are independent, so each one's sum over cells is a Gaussian blur of its
map of ratios. Parts may share a cell: this is the approximation that the star's sum makes too.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from cmodel_jax.inference.xla import einsum


class GridParts(NamedTuple):
    """Parts whose candidates are `spacing` apart. Cell j's centre is at (j + 1/2) * spacing."""

    ratios: Float[Array, "F H W"]  # of appearance, against clutter; 0 where there is no candidate
    spacing: int
    offset: Float[Array, "F 2"]  # from the landmark
    variance: Float[Array, "F 2"]
    presence: Float[Array, "F"]


def part_terms(parts: GridParts, rows: Array, columns: Array) -> Float[Array, "F R C"]:
    """Each part's factor of R, as a logarithm, for a landmark at each of `rows` x `columns`."""
    blurred = einsum("frh,fhw->frw", _chances(parts, rows, 0), parts.ratios)
    blurred = einsum("frw,fcw->frc", blurred, _chances(parts, columns, 1))
    presence = parts.presence[:, None, None]
    return jnp.log(1 - presence + presence * blurred)


def best_cells(parts: GridParts, landmark: Array) -> tuple[Float[Array, "F 2"], Float[Array, "F"]]:
    """Each part's most probable position for one landmark, and the probability that it is there."""
    down, across = (_chances(parts, landmark[axis, None], axis)[:, 0] for axis in range(2))
    weights = (parts.ratios * down[:, :, None] * across[:, None]).reshape(len(down), -1)
    cells = jnp.stack(jnp.divmod(weights.argmax(1), parts.ratios.shape[2]), 1)
    present = parts.presence * weights.sum(1)
    return (cells + 0.5) * parts.spacing, present / (present + 1 - parts.presence)


def _chances(parts: GridParts, landmarks: Array, axis: int) -> Float[Array, "F landmarks cells"]:
    centres = (jnp.arange(parts.ratios.shape[1 + axis]) + 0.5) * parts.spacing
    residual = centres - landmarks[:, None] - parts.offset[:, axis, None, None]
    variance = parts.variance[:, axis, None, None]
    return jnp.exp(-(residual**2) / (2 * variance)) * (
        parts.spacing * lax.rsqrt(2 * np.pi * variance)
    )
