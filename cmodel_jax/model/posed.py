"""Components for points with a scale, and perhaps an angle (section 3.3.2 of the thesis).

Such points have the coordinates (row, column, log scale) or (row, column, log scale, angle).
"""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.inference.frames import Frame
from cmodel_jax.inference.potentials import PosedGaussian
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.component import Statistics, as_floats
from cmodel_jax.model.data import Data
from cmodel_jax.model.shape import GaussianShape, NormalShape
from cmodel_jax.model.star import StarShape


class Posed(NormalShape):
    """A Gaussian of the parts as the first present one sees them: from it, in units of its scale.

    `nominal` is each part's usual log scale and angle against part 0's. A part that stands in for
    a missing part 0 has its own corrected by that. It is a constant: learning does not move it.
    """

    nominal: eqx.AbstractVar[Float[Array, "F D-2"]]

    def __check_init__(self) -> None:
        parts, dims = self.mean.shape
        require(dims in (3, 4), f"posed points have 3 or 4 coordinates, not {dims}")
        wanted = (parts, dims - 2)
        require(
            self.nominal.shape == wanted, f"nominal has shape {self.nominal.shape}, not {wanted}"
        )

    def geometry(self) -> PosedGaussian:
        return PosedGaussian(self.mean, self.cov, True, jax.lax.stop_gradient(self.nominal))

    def expected_positions(self, x: Array, present: Array) -> Array:
        frame, seen = self.geometry().normalized(x, present)
        return self._placed(frame, super().expected_positions(seen, present))

    def place(self, key: PRNGKeyArray, present: Array, at: Array) -> Array:
        x, first, offsets = self.sample(key), present.argmax(), self.geometry().offsets
        placed = self._placed(Frame.of(at - offsets[first]), x - x[first] + offsets[first])
        return placed.at[:, 3:].set(placed[:, 3:] % (2 * math.pi))

    def _placed(self, frame: Frame, seen: Array) -> Array:
        offsets = self.geometry().offsets
        return jnp.stack(frame.place((seen - offsets).T), 1) + offsets


class PosedShape(Posed, GaussianShape):
    """A joint Gaussian, invariant to position, scale and, with four coordinates, rotation."""

    nominal: Float[Array, "F D-2"]

    def __init__(self, mean: ArrayLike, cov: ArrayLike, nominal: ArrayLike | None = None) -> None:
        GaussianShape.__init__(self, mean, cov)
        self.nominal = _nominal(self.mean, nominal)

    def m_step(self, statistics: Statistics) -> Self:  # so that `nominal` counts as known to it
        return super().m_step(statistics)  # type: ignore[return-value]


class PosedStar(Posed, StarShape):
    """A star about part 0, with the same invariances. Its own sum needs that part to be seen."""

    nominal: Float[Array, "F D-2"]

    def __init__(
        self, mean: ArrayLike, variance: ArrayLike, nominal: ArrayLike | None = None
    ) -> None:
        StarShape.__init__(self, mean, variance)
        self.nominal = _nominal(self.mean, nominal)

    def m_step(self, statistics: Statistics) -> Self:
        return super().m_step(statistics)  # type: ignore[return-value]


class ScaleFreeClutter(PoissonClutter):
    """Clutter that looks alike at every magnification: its intensity falls as the scale squared.

    `span` is the scenes' extent in log scale.
    """

    span: float = eqx.field(static=True)

    def __init__(self, counts: ArrayLike, area: ArrayLike | None = None, *, span: float) -> None:
        super().__init__(counts, area)
        self.span = float(span)

    def log_intensity(self, data: Data) -> Array:
        return super().log_intensity(data) + self.log_tilt(data.places[:, 2])

    def log_tilt(self, places: Any) -> Any:
        """Against uniform clutter, at these fractions of the span."""
        rate = 2 * self.span
        return math.log(rate / -math.expm1(-rate)) - rate * places

    def sample_places(self, key: PRNGKeyArray, types: Array, dims: int) -> Array:
        places, rate = super().sample_places(key, types, dims), 2 * self.span
        return places.at[:, 2].set(-jnp.log1p(places[:, 2] * math.expm1(-rate)) / rate)


def _nominal(mean: Array, given: ArrayLike | None) -> Array:
    return as_floats(np.zeros(mean[..., 2:].shape) if given is None else given)
