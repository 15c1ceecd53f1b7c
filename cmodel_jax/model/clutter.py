"""The points that belong to no part."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from cmodel_jax.inference.plan import round_up
from cmodel_jax.inference.xla import is_traced
from cmodel_jax.model.component import (
    PSEUDO_COUNT,
    Component,
    Statistics,
    as_floats,
    concrete,
    require,
)
from cmodel_jax.model.data import Data, Scale


class Clutter(Component):
    """A point process for each type."""

    @property
    @abc.abstractmethod
    def n_types(self) -> int: ...

    @abc.abstractmethod
    def log_intensity(self, data: Data) -> Float[Array, "N"]:
        """The log of the expected number of points per unit area, at each point."""

    @abc.abstractmethod
    def log_prob(self, data: Data) -> Float[Array, "I"]:
        """The log density of each scene as pure clutter."""

    @abc.abstractmethod
    def sample(
        self, key: PRNGKeyArray, extent: Float[np.ndarray, "I D"]
    ) -> tuple[Int[np.ndarray, "I T"], Float[np.ndarray, "N D"]]:
        """Counts, and positions from the scene's origin in order of scene and then type."""

    def log_count_terms(self, data: Data, part_types: tuple[int, ...]) -> Array | None:
        """An (I, 2**F) correction for the points that each pattern takes; None if Poisson."""
        return None


class PoissonClutter(Clutter):
    """Uniform Poisson clutter, with mean `counts` per `area`, or per scene if that is None."""

    counts: Float[Array, "T"]
    log_area: Float[Array, ""] | None

    def __init__(self, counts: ArrayLike, area: ArrayLike | None = None) -> None:
        self.counts = as_floats(counts)
        if area is None or is_traced(area):
            self.log_area = None if area is None else jnp.log(as_floats(area))
        else:
            require(0 < float(area) < math.inf, "area must be positive")  # type: ignore[arg-type]
            self.log_area = as_floats(np.log(np.float64(area)))  # type: ignore[arg-type]

    @classmethod
    def of_all_points(cls, data: Data) -> "PoissonClutter":
        """The clutter that explains every point, counted over the scenes' mean area."""
        scenes = data.scene_weight.sum()
        log_area = jax.nn.logsumexp(data.log_area, b=data.scene_weight / scenes)
        per_unit_area = cls((data.counts.sum(0) + PSEUDO_COUNT) / scenes, 1.0)
        return eqx.tree_at(lambda clutter: clutter.log_area, per_unit_area, log_area)

    def __check_init__(self) -> None:
        require(self.counts.ndim == 1, f"clutter has shape {self.counts.shape}, not (T,)")
        if (counts := concrete(self.counts, "clutter")) is not None:
            require((counts > 0).all(), "clutter must be positive for every type")

    @property
    def n_types(self) -> int:
        return len(self.counts)

    def log_intensity(self, data: Data) -> Array:
        log_area = data.log_area[data.scene] if self.log_area is None else self.log_area
        return jnp.log(self.counts)[data.types] - log_area

    def log_prob(self, data: Data) -> Array:
        log_mean = jnp.log(self.counts) + self._log_exposure(data.log_area)[:, None]
        log_intensity = log_mean - data.log_area[:, None]
        return (data.counts * log_intensity - jnp.exp(log_mean) - gammaln(data.counts + 1)).sum(1)

    def sample(self, key: PRNGKeyArray, extent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count_key, position_key = jax.random.split(key)
        exposure = jnp.exp(self._log_exposure(as_floats(np.log(extent).sum(1))))
        counts = np.asarray(jax.random.poisson(count_key, exposure[:, None] * self.counts))
        unit = jax.random.uniform(position_key, (round_up(counts.sum(), 1024, 1), extent.shape[1]))
        return counts, np.asarray(unit)[: counts.sum()] * np.repeat(extent, counts.sum(1), 0)

    def totals(self, data: Data, marginals: Array) -> tuple[Array, Array]:
        exposure = jnp.exp(self._log_exposure(data.log_area)) * data.scene_weight
        return data.counts.sum(0), exposure.sum()

    def m_step(self, statistics: Statistics) -> "PoissonClutter":
        counts, exposure = statistics.totals
        left = counts.at[np.array(statistics.part_types)].add(-statistics.seen)
        return eqx.tree_at(
            lambda c: c.counts, self, (jnp.maximum(left, 0) + PSEUDO_COUNT) / exposure
        )

    def log_prior(self, scale: Scale) -> Array:
        return PSEUDO_COUNT * jnp.log(self.counts).sum()

    def _log_exposure(self, log_area: Array) -> Array:
        return jnp.zeros_like(log_area) if self.log_area is None else log_area - self.log_area
