"""What is measured at a point besides its position."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from cmodel_jax.inference.plan import round_up
from cmodel_jax.inference.xla import einsum
from cmodel_jax.model.component import Component, Statistics, as_floats, concrete, require
from cmodel_jax.model.data import Data

_PRIOR_POINTS = 1.0  # the weak prior is one point's worth of the distribution over all points


class Attributes(Component):
    """Densities of a point's attributes, as a part and as clutter."""

    @abc.abstractmethod
    def log_part_density(self, data: Data) -> Float[Array, "F N"]: ...

    @abc.abstractmethod
    def log_clutter_density(self, data: Data) -> Float[Array, "N"]: ...

    @abc.abstractmethod
    def sample(
        self, key: PRNGKeyArray, types: Int[np.ndarray, "N"], part: Int[np.ndarray, "N"]
    ) -> Float[np.ndarray, "N A"]:
        """Attributes for points of these types. `part` is -1 for clutter."""


class GaussianAttributes(Attributes):
    """Independent Gaussian attributes, such as a detector's response."""

    part_mean: Float[Array, "F A"] = eqx.field(converter=as_floats)
    part_std: Float[Array, "F A"] = eqx.field(converter=as_floats)
    clutter_mean: Float[Array, "T A"] = eqx.field(converter=as_floats)
    clutter_std: Float[Array, "T A"] = eqx.field(converter=as_floats)

    def __check_init__(self) -> None:
        for mean, std in ((self.part_mean, self.part_std), (self.clutter_mean, self.clutter_std)):
            require(
                mean.ndim == 2 and mean.shape == std.shape == (len(mean), self.part_mean.shape[-1]),
                "attribute means and deviations must have shapes (F, A) and (T, A)",
            )
            concrete(mean, "an attribute's mean")
            if (known := concrete(std, "an attribute's deviation")) is not None:
                require((known > 0).all(), "an attribute's deviation is not positive")

    def log_part_density(self, data: Data) -> Array:
        width, wanted = data.attributes.shape[1], self.part_mean.shape[1]
        require(width == wanted, f"the model needs {wanted} attributes a point, not {width}")
        return norm.logpdf(data.attributes, self.part_mean[:, None], self.part_std[:, None]).sum(2)

    def log_clutter_density(self, data: Data) -> Array:
        mean, std = self.clutter_mean[data.types], self.clutter_std[data.types]
        return norm.logpdf(data.attributes, mean, std).sum(1)

    def sample(self, key: PRNGKeyArray, types: np.ndarray, part: np.ndarray) -> np.ndarray:
        row = np.where(part < 0, len(self.part_mean) + types, part)
        mean = np.concatenate([self.part_mean, self.clutter_mean])[row]
        std = np.concatenate([self.part_std, self.clutter_std])[row]
        noise = jax.random.normal(key, (round_up(len(row), 1024, 1), mean.shape[1]))
        return mean + std * np.asarray(noise)[: len(row)]

    @classmethod
    def of_types(cls, data: Data, part_types: np.ndarray) -> "GaussianAttributes":
        """Parts and clutter alike get the mean and deviation of their type's points."""
        mean, std = _estimate(data, _of_type(data) * data.point_weight)
        return cls(mean[part_types], std[part_types], mean, std)

    def m_step(self, statistics: Statistics) -> "GaussianAttributes":
        data = statistics.data
        assert statistics.marginals is not None
        unclaimed = jnp.maximum(data.point_weight - statistics.marginals.sum(0), 0)
        return GaussianAttributes(
            *_estimate(data, statistics.marginals), *_estimate(data, _of_type(data) * unclaimed)
        )

    def log_prior(self, data: Data) -> Array:
        centre, scale = _pooled(data)
        mean = (jnp.concatenate([self.part_mean, self.clutter_mean]) - centre) / scale
        std = jnp.concatenate([self.part_std, self.clutter_std]) / scale
        return -_PRIOR_POINTS * (jnp.log(std) + (1 + mean**2) / (2 * std**2)).sum()


def _of_type(data: Data) -> Bool[Array, "T N"]:
    return data.types == jnp.arange(data.counts.shape[1])[:, None]


def _estimate(data: Data, weights: Float[Array, "rows N"]) -> tuple[Array, Array]:
    """The most probable mean and deviation for each row of weights."""
    centre, scale = _pooled(data)
    z = (data.attributes - centre) / scale
    total = weights.sum(1, keepdims=True) + _PRIOR_POINTS
    mean = einsum("rn,na->ra", weights, z) / total
    variance = (einsum("rn,na->ra", weights, z**2) + _PRIOR_POINTS) / total - mean**2
    return centre + scale * mean, scale * jnp.sqrt(jnp.maximum(variance, 1e-6))


def _pooled(data: Data) -> tuple[Float[Array, "A"], Float[Array, "A"]]:
    """The mean and deviation of the attributes over all points."""
    weight = data.point_weight[:, None] / jnp.maximum(data.point_weight.sum(), 1)
    mean = (weight * data.attributes).sum(0)
    std = jnp.sqrt((weight * (data.attributes - mean) ** 2).sum(0))
    return mean, jnp.where(std > 1e-5 * jnp.abs(mean), std, 1)
