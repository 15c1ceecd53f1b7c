"""The points that belong to no part."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.inference.xla import is_traced
from cmodel_jax.model.component import PSEUDO_COUNT, Component, Statistics, as_floats, concrete
from cmodel_jax.model.data import Data, Scale, data_without_plan
from cmodel_jax.scenes import Scenes


class Clutter(Component):
    """A point process for each type. It is Poisson unless a subclass says otherwise."""

    @property
    @abc.abstractmethod
    def n_types(self) -> int: ...

    @abc.abstractmethod
    def log_intensity(self, data: Data) -> Float[Array, "N"]:
        """The log of the expected number of points per unit area, at each point."""

    @abc.abstractmethod
    def log_mean_counts(self, log_area: Float[Array, "I"]) -> Float[Array, "#I T"]:
        """The log of the intensity's integral over scenes of these areas."""

    def log_prob(self, data: Data) -> Float[Array, "I"]:
        """The log density of each scene as pure clutter."""
        counts = jnp.exp(self.log_mean_counts(data.log_area)) + gammaln(data.counts + 1)
        return self._log_intensities(data) - counts.sum(1)

    def sample_counts(self, key: PRNGKeyArray, log_area: Float[Array, "I"]) -> Int[Array, "I T"]:
        mean = jnp.exp(self.log_mean_counts(log_area))
        return jax.random.poisson(key, mean, (len(log_area), self.n_types))

    def sample_places(self, key: PRNGKeyArray, types: Int[Array, "N"], dims: int) -> Array:
        """(N, D) positions for points of these types, as fractions of the scene's extent."""
        raise NotImplementedError(f"{type(self).__name__} has no sample_places method")

    def log_count_terms(self, data: Data, part_types: tuple[int, ...]) -> Array | None:
        """An (I, 2**F) correction for the points that each pattern takes; None if Poisson."""
        return None

    def _log_intensities(self, data: Data) -> Float[Array, "I"]:
        terms = self.log_intensity(data) * data.point_weight
        return jax.ops.segment_sum(terms, data.scene, len(data.counts))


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
    def of(cls, background: Scenes) -> "PoissonClutter":
        """Measured on scenes without the object."""
        require(len(background.points), "the background scenes have no points")
        return cls.of_all_points(data_without_plan(background, ()))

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

    def log_mean_counts(self, log_area: Array) -> Array:
        return jnp.log(self.counts) + self._log_exposure(log_area)[:, None]

    def sample_places(self, key: PRNGKeyArray, types: Array, dims: int) -> Array:
        return jax.random.uniform(key, (len(types), dims))

    def totals(self, data: Data, marginals: Array) -> tuple[Array, Array]:
        exposure = jnp.exp(self._log_exposure(data.log_area)) * data.scene_weight
        return data.counts.sum(0), exposure.sum()

    def m_step(self, statistics: Statistics) -> "PoissonClutter":
        left, exposure = unclaimed(statistics, statistics.totals)
        return eqx.tree_at(lambda c: c.counts, self, (left + PSEUDO_COUNT) / exposure)

    def log_prior(self, scale: Scale) -> Array:
        return PSEUDO_COUNT * jnp.log(self.counts).sum()

    def _log_intensities(self, data: Data) -> Array:
        if type(self).log_intensity is not PoissonClutter.log_intensity:
            return super()._log_intensities(data)
        return (data.counts * (self.log_mean_counts(data.log_area) - data.log_area[:, None])).sum(1)

    def _log_exposure(self, log_area: Array) -> Array:
        return jnp.zeros_like(log_area) if self.log_area is None else log_area - self.log_area


def unclaimed(statistics: Statistics, totals: tuple[Array, Array]) -> tuple[Array, Array]:
    """From `PoissonClutter.totals`: each type's points that no part takes, and the exposure."""
    counts, exposure = totals
    left = counts.at[np.array(statistics.part_types)].add(-statistics.seen)
    return jnp.maximum(left, 0), exposure
