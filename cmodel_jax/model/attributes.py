"""What is measured at a point besides its position."""

import abc
from dataclasses import fields
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.model.component import Component, Statistics, as_floats, concrete
from cmodel_jax.model.data import Data, Scale

_PRIOR_POINTS = 1.0  # the weak prior is one point's worth of the distribution over all points


class Attributes(Component):
    """Densities of a point's attributes, as a part and as clutter."""

    @abc.abstractmethod
    def log_part_density(self, data: Data) -> Float[Array, "F N"]: ...

    @abc.abstractmethod
    def log_clutter_density(self, data: Data) -> Float[Array, "N"]: ...

    def sample(
        self, key: PRNGKeyArray, types: Int[Array, "N"], part: Int[Array, "N"]
    ) -> Float[Array, "N A"]:
        """Attributes for points of these types. `part` is -1 for clutter."""
        raise NotImplementedError(f"{type(self).__name__} has no sample method")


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
        return self._log_densities(data.attributes)

    def _log_densities(self, values: Float[Array, "N A"]) -> Float[Array, "F N"]:
        return norm.logpdf(values, self.part_mean[:, None], self.part_std[:, None]).sum(2)

    def log_clutter_density(self, data: Data) -> Array:
        mean, std = self.clutter_mean[data.types], self.clutter_std[data.types]
        return norm.logpdf(data.attributes, mean, std).sum(1)

    def sample(self, key: PRNGKeyArray, types: Array, part: Array) -> Array:
        row = jnp.where(part < 0, len(self.part_mean) + types, part)
        mean, std = (table[row] for table in self.rows())
        return mean + std * jax.random.normal(key, mean.shape)

    @classmethod
    def of_types(cls, data: Data, part_types: np.ndarray) -> "GaussianAttributes":
        """Parts and clutter alike get the mean and deviation of their type's points."""
        prior = data.scale.attribute_mean, data.scale.attribute_std
        sums = _sums(data, _of_type(data) * data.point_weight, *prior)
        mean, std = _estimate(sums, *prior, data.scale)
        return cls(mean[part_types], std[part_types], mean, std)

    def totals(self, data: Data, marginals: Array) -> tuple[Array, ...]:
        unclaimed = jnp.maximum(data.point_weight - marginals.sum(0), 0)
        return _sums(data, jnp.concatenate([marginals, _of_type(data) * unclaimed]), *self.rows())

    def m_step(self, statistics: Statistics) -> "GaussianAttributes":
        mean, std = _estimate(statistics.totals, *self.rows(), statistics.scale)
        parts = len(self.part_mean)
        return eqx.tree_at(
            lambda a: (a.part_mean, a.part_std, a.clutter_mean, a.clutter_std),
            self,
            (mean[:parts], std[:parts], mean[parts:], std[parts:]),
        )

    def log_prior(self, scale: Scale) -> Array:
        mean, std = self.rows()
        mean, std = (mean - scale.attribute_mean) / scale.attribute_std, std / scale.attribute_std
        return -_PRIOR_POINTS * (jnp.log(std) + (1 + mean**2) / (2 * std**2)).sum()

    def rows(self) -> tuple[Float[Array, "F+T A"], Float[Array, "F+T A"]]:
        """The means and the deviations, of the parts and then of each type's clutter."""
        mean = jnp.concatenate([self.part_mean, self.clutter_mean])
        return mean, jnp.concatenate([self.part_std, self.clutter_std])


def clutter_fields(attributes: Attributes | None) -> dict[str, Any]:
    """Those whose names begin with that word. They have a row for each type."""
    names = [] if attributes is None else [field.name for field in fields(attributes)]
    return {name: getattr(attributes, name) for name in names if name.startswith("clutter")}


def _of_type(data: Data) -> Bool[Array, "T N"]:
    return data.types == jnp.arange(data.counts.shape[1])[:, None]


def _sums(
    data: Data, weights: Float[Array, "rows N"], mean: Array, std: Array
) -> tuple[Array, ...]:
    """Each row's weighted sums of 1, z and z^2, where z is measured from its own mean and std."""
    z = (data.attributes - mean[..., None, :]) / std[..., None, :]
    return tuple((weights[..., None] * power).sum(1) for power in (jnp.ones_like(z), z, z * z))


def _estimate(
    sums: tuple[Array, ...], mean: Array, std: Array, scale: Scale
) -> tuple[Array, Array]:
    """The most probable mean and deviation, given `_sums` from these."""
    centre, spread = (scale.attribute_mean - mean) / std, scale.attribute_std / std
    prior = (jnp.ones_like(centre), centre, centre**2 + spread**2)
    total, first, second = (s + _PRIOR_POINTS * p for s, p in zip(sums, prior, strict=True))
    variance = jnp.maximum(second / total - (first / total) ** 2, 1e-6 * spread**2)
    return mean + std * first / total, std * jnp.sqrt(variance)
