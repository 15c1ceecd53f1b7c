"""Priors for a shape's covariance, and the coordinates in which translation is gone."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, multigammaln
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro.distributions import constraints
from scipy.linalg import helmert

from cmodel_jax.errors import require
from cmodel_jax.inference.xla import einsum, whiten
from cmodel_jax.model.component import as_floats, concrete


class NormalInverseWishart(eqx.Module):
    """cov ~ InverseWishart(`dof`, `scale`), and mean ~ Normal(`mean`, cov / `weight`)."""

    mean: Float[Array, "F D"] = eqx.field(converter=as_floats)
    weight: Float[Array, ""] = eqx.field(converter=as_floats)
    dof: Float[Array, ""] = eqx.field(converter=as_floats)
    scale: Float[Array, "F*D F*D"] = eqx.field(converter=as_floats)

    def __check_init__(self) -> None:
        size = self.mean.size
        require(self.scale.shape == (size, size), f"scale must have shape {(size, size)}")
        if (weight := concrete(self.weight, "weight")) is not None:
            require(weight > 0, "weight must be positive")
        if (dof := concrete(self.dof, "dof")) is not None:
            require(dof > size - 1, f"dof must be more than {size - 1}")
        if (scale := concrete(self.scale, "scale")) is not None:
            require(np.linalg.eigvalsh(scale)[0] > 0, "scale is not positive definite")


class RoundCovariance(eqx.Module):
    """A prior for a covariance of any size: near v times the identity, with v itself in doubt.

    v is Gamma with mean `variance` and shape `concentration`. Given v, the covariance is inverse
    Wishart, or inverse Gamma if diagonal, and `weight` is its degrees of freedom beyond the least.
    """

    variance: Float[Array, ""] = eqx.field(converter=as_floats)
    concentration: Float[Array, ""] = eqx.field(converter=as_floats, default=0.5)
    weight: Float[Array, ""] = eqx.field(converter=as_floats, default=4.0)

    def __check_init__(self) -> None:
        for name in ("variance", "concentration", "weight"):
            if (value := concrete(getattr(self, name), name)) is not None:
                require(value.ndim == 0 and value > 0, f"{name} must be one positive number")


class RoundDistribution(dist.Distribution):
    """A `RoundCovariance` over matrices or vectors of one shape, with v integrated out."""

    pytree_data_fields = ("prior",)

    def __init__(self, prior: RoundCovariance, shape: tuple[int, ...]) -> None:
        self.prior = prior
        super().__init__(event_shape=shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.event_shape) == 2

    @property
    def support(self) -> Any:  # type: ignore[override]
        vector = constraints.independent(constraints.positive, 1)
        return constraints.positive_definite if self.is_matrix else vector

    @property
    def dof(self) -> Array:
        return self.prior.weight + self.is_matrix * (self.event_shape[0] - 1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        prior, size = self.prior, self.event_shape[0]
        scale_key, unit_key = jax.random.split(key)
        rate = prior.concentration / (self.dof * prior.variance)
        scale = jnp.asarray(dist.Gamma(prior.concentration, rate).sample(scale_key, sample_shape))
        if self.is_matrix:
            return scale[..., None, None] * self._unit_matrices(unit_key, sample_shape)
        return scale[..., None] / jax.random.chisquare(unit_key, self.dof, (*sample_shape, size))

    def log_prob(self, value: Any) -> Array:
        size, half, shape = self.event_shape[0], self.dof / 2, self.prior.concentration
        after, rate, log_det = self._given(value)
        power = half + ((size + 1) / 2 if self.is_matrix else 1)
        gammas = multigammaln(half, size) if self.is_matrix else size * gammaln(half)
        entries = size * (size + 1) / 2 if self.is_matrix else size
        mixing = shape * jnp.log(shape / self.dof) - after * jnp.log(rate)
        constant = gammaln(after) - gammaln(shape) - gammas - half * size * math.log(2)
        return mixing + constant - power * log_det - entries * jnp.log(self.prior.variance)

    def expected_scale(self, value: Array) -> Array:
        """The mean of v times the degrees of freedom, given the covariance."""
        after, rate, _ = self._given(value)
        return self.prior.variance * after / rate

    def log_volume(self, value: Array) -> Array:
        """Added to `log_prob`, it gives a density whose mode does not collapse on one scene.

        That is the density of the covariance's logarithm, times the spread of the mean.
        """
        return self._given(value)[2] * (self.event_shape[0] + 2 if self.is_matrix else 3) / 2

    def _given(self, value: Array) -> tuple[Array, Array, Array]:
        """The scale's Gamma posterior and the log determinant, in units of `variance`."""
        value, size = value / self.prior.variance, self.event_shape[0]
        if self.is_matrix:
            trace, log_det = jnp.vectorize(trace_and_log_det, signature="(a,a)->(),()")(value)
        else:
            trace, log_det = (1 / value).sum(-1), jnp.log(value).sum(-1)
        shape = self.prior.concentration
        return shape + self.dof * size / 2, shape / self.dof + trace / 2, log_det

    def _unit_matrices(self, key: PRNGKeyArray, sample_shape: tuple[int, ...]) -> Any:
        return dist.InverseWishart(self.dof, jnp.eye(self.event_shape[0])).sample(key, sample_shape)


def trace_and_log_det(cov: Array, scatter: Array | None = None) -> tuple[Array, Array]:
    """The trace of inv(cov) @ scatter, and log det cov."""
    inverse, log_root = whiten(cov, jnp.eye(len(cov)))
    if scatter is None:
        return (inverse**2).sum(), 2 * log_root
    return einsum("ab,bc,ac->", inverse, scatter, inverse), 2 * log_root


def cholesky(cov: Array) -> Array:
    return jnp.triu(whiten(cov, cov)[0]).T


def observed_basis(shape: Any) -> Float[np.ndarray, "P F*D"]:
    """Orthonormal rows that span what a shape's likelihood sees of `mean.ravel()`."""
    parts, dims = shape.mean.shape
    rows = helmert(parts) if shape.invariance == "translation" else np.eye(parts)
    return np.kron(rows, np.eye(dims))


def project(basis: np.ndarray, matrix: Array) -> Array:
    projected = einsum("pa,...ab,qb->...pq", basis, matrix, basis)
    return (projected + projected.mT) / 2


def embed(basis: np.ndarray, observed: Array) -> Array:
    """The covariance with this projection, whose other directions get the mean variance."""
    rest = np.eye(basis.shape[1]) - basis.T @ basis
    variance = jnp.trace(observed, axis1=-2, axis2=-1)[..., None, None] / len(basis)
    return project(basis.T, observed) + rest * variance


class UnitTriangular(dist.transforms.ParameterFreeTransform):
    """A covariance from log deviations and regression weights, which no change of size couples."""

    domain = constraints.real_vector
    codomain = constraints.positive_definite

    def __call__(self, x: Any) -> Array:
        size = (math.isqrt(8 * len(x) + 1) - 1) // 2
        factor = jnp.eye(size).at[np.tril_indices(size, -1)].set(x[size:]) * jnp.exp(x[:size])
        return einsum("ab,cb->ac", factor, factor)

    def _inverse(self, y: Any) -> Array:
        factor = cholesky(y)
        std = jnp.diag(factor)
        return jnp.concatenate([jnp.log(std), (factor / std)[np.tril_indices(len(y), -1)]])

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        size = len(y)
        return size * math.log(2) + (2 * np.arange(size, 0, -1) * x[:size]).sum()
