"""The star shape: each part's offset from one landmark, independent of the others'."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.model.component import Statistics, as_floats, concrete
from cmodel_jax.model.data import Scale
from cmodel_jax.model.shape import ROUNDNESS, NormalShape

# Learning brings no two parts of one type closer than this, in deviations of their difference.
_APART = 3.0


class StarShape(NormalShape):
    """Translation invariant. `variance` is that of each part's offset from the landmark, by axis.

    The landmark's own row is not used. The landmark may be missing, like any other part.
    """

    mean: Float[Array, "F D"]
    variance: Float[Array, "F D"]
    landmark: int = eqx.field(static=True)

    def __init__(self, mean: ArrayLike, variance: ArrayLike, landmark: int = 0) -> None:
        self.mean, self.variance, self.landmark = (
            as_floats(mean),
            as_floats(variance),
            int(landmark),
        )
        self.invariance, self.origin = "translation", None

    def __check_init__(self) -> None:
        shape = self.mean.shape
        require(
            len(shape) == 2 and shape[0] > 1, f"a star's mean has shape {shape}, not (F > 1, D)"
        )
        require(
            self.variance.shape == shape, f"variance has shape {self.variance.shape}, not {shape}"
        )
        require(
            0 <= self.landmark < shape[0], f"there is no part {self.landmark} to be the landmark"
        )
        concrete(self.mean, "mean")
        if (variance := concrete(self.variance, "variance")) is not None:
            require((variance[self.leaves] > 0).all(), "a star's variance is not positive")

    @property
    def leaves(self) -> np.ndarray:
        return np.delete(np.arange(len(self.mean)), self.landmark)

    @property  # type: ignore[misc]
    def cov(self) -> Float[Array, "F*D F*D"]:  # type: ignore[override]
        return jnp.diag(jnp.asarray(self.variance).at[self.landmark].set(0).ravel())

    def sample(self, key: PRNGKeyArray) -> Array:
        std = jnp.sqrt(jnp.diag(self.cov)).reshape(self.mean.shape)
        return self.mean + std * jax.random.normal(key, self.mean.shape)

    def m_step(self, statistics: Statistics) -> "StarShape":
        assert statistics.residual is not None and statistics.scatter is not None
        scenes = statistics.scenes
        shift = statistics.residual / scenes
        scatter = jnp.diag(statistics.scatter).reshape(shift.shape) - scenes * shift**2
        size = ROUNDNESS / (1 / self.variance[self.leaves]).mean() + statistics.scale.least_variance
        variance = (jnp.maximum(scatter, 0) + size) / (scenes + ROUNDNESS)
        moved = self._with(self.mean + shift, variance.at[self.landmark].set(0))
        return self.kept_apart(moved, statistics.part_types)

    def kept_apart(self, moved: Any, part_types: tuple[int, ...]) -> "StarShape":
        """`moved`, except for parts of one type that it brings too close.

        The star's sum lets such parts share a point, and would reward them for merging.
        """
        types = np.array(part_types)
        alike = (types[:, None] == types) & ~np.eye(len(types), dtype=bool)
        allowed = jnp.minimum(self._distances(self), _APART)
        closest = jnp.minimum(moved._distances(moved), moved._distances(self))
        stays = (alike & (closest < allowed)).any(1)[:, None]
        pairs = (self.mean, moved.mean), (self.variance, moved.variance)
        return moved._with(*(jnp.where(stays, *pair) for pair in pairs))

    def log_prior(self, scale: Scale) -> Array:
        precision = 1 / self.variance[self.leaves]
        oblong = (jnp.log(precision.mean()) - jnp.log(precision)).sum()
        return -(ROUNDNESS * oblong + scale.least_variance * precision.sum()) / 2

    def _with(self, mean: Array, variance: Array) -> "StarShape":
        return eqx.tree_at(lambda shape: (shape.mean, shape.variance), self, (mean, variance))

    def _distances(self, other: "StarShape") -> Float[Array, "F F"]:
        """From each part here to each part there."""
        here, there = (jnp.diag(shape.cov).reshape(shape.mean.shape) for shape in (self, other))
        variance = jnp.maximum(here[:, None] + there, jnp.finfo(here.dtype).tiny)
        return jnp.sqrt(((self.mean[:, None] - other.mean) ** 2 / variance).sum(2))
