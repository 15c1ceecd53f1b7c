"""The star's sum when every cell of a grid is a candidate, and the landmark is hidden.

Given the landmark the parts are independent, so each one's sum over cells is a Gaussian blur of its
map of ratios. Parts may share a cell: this is the approximation that the star's sum makes too.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from cmodel_jax.inference.xla import einsum


class GridParts(NamedTuple):
    """Parts whose candidates are `spacing` apart. Cell j's centre is at (j + 1/2) * spacing.

    `ratios` are those of appearance against clutter, and 0 where there is no candidate.
    """

    spacing: int
    offset: Float[Any, "F 2"]  # from the landmark
    variance: Float[Any, "F 2"]
    presence: Float[Any, "F"]

    def chances(self, landmarks: Any, cells: int, axis: int) -> Float[Any, "F landmarks cells"]:
        """Of each part's lying in each row or column, given the landmark's. In NumPy or JAX."""
        xp = self.offset.__array_namespace__()
        centres = (np.arange(cells, dtype=np.float32) + 0.5) * self.spacing
        residual = centres - landmarks[:, None] - self.offset[:, axis, None, None]
        variance = self.variance[:, axis, None, None]
        return xp.exp(-(residual**2) / (2 * variance)) * (
            self.spacing / xp.sqrt(2 * np.pi * variance)
        )

    def best_cells(
        self, ratios: Float[Array, "F H W"], landmark: Array
    ) -> tuple[Float[Array, "F 2"], Float[Array, "F"], Float[Array, "F"]]:
        """Each part's most probable position, the probability that it is there, and its factor."""
        down, across = (self.chances(landmark[a, None], ratios.shape[1 + a], a) for a in range(2))
        weights = (ratios * down.mT * across).reshape(len(down), -1)
        cells = jnp.stack(jnp.divmod(weights.argmax(1), ratios.shape[2]), 1)
        present = self.presence * weights.sum(1)
        factor = present + 1 - self.presence
        return (cells + 0.5) * self.spacing, present / factor, factor


def part_terms(
    ratios: Float[Array, "F H W"], presence: Float[Array, "F"], down: Array, across: Array
) -> Float[Array, "F R C"]:
    """Each part's factor of R, as a logarithm, for the landmarks whose `chances` are given."""
    blurred = einsum("frw,fcw->frc", einsum("frh,fhw->frw", down, ratios), across)
    return jnp.log(1 - presence[:, None, None] + presence[:, None, None] * blurred)
