"""Where the parts are."""

import abc
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.inference.potentials import Density, Gaussian
from cmodel_jax.inference.xla import einsum, is_traced, whiten
from cmodel_jax.model.component import Component, Statistics, as_floats, concrete
from cmodel_jax.model.data import Scale

Invariance = Literal["translation", "none"]

ROUNDNESS = 2.0  # the weak prior favours round shapes of any size, with this many scenes' weight
_FAR = 1e4  # standard deviations


class Shape(Component):
    """A density over the positions of the present parts. Only `log_density` is required.

    With `invariance = "translation"` it is the density of their differences, and the model
    supplies the uniform position of the whole.
    """

    invariance: Invariance = eqx.field(static=True, default="none", kw_only=True)
    # If given, absolute positions reach the shape measured from here.
    origin: tuple[float, ...] | None = eqx.field(static=True, default=None, kw_only=True)

    @abc.abstractmethod
    def log_density(self, x: Float[Array, "F D"], present: Bool[Array, "F"]) -> Float[Array, ""]:
        """The marginal over the present parts. Other rows of `x` are finite and meaningless."""

    def sample(self, key: PRNGKeyArray) -> Float[Array, "F D"]:
        raise NotImplementedError(f"{type(self).__name__} has no sample method")

    def place(self, key: PRNGKeyArray, present: Array, at: Array) -> Float[Array, "F D"]:
        """A sample of an invariant shape, put `at` a place that was drawn uniformly."""
        x = self.sample(key)
        return x - x.mean(0) + at

    def geometry(self) -> Gaussian | Density:
        """The potential that inference sums. A `Gaussian` gets the fast kernel."""
        return Density(self.log_density, self.invariance == "translation")

    def expected_positions(self, x: Float[Array, "F D"], present: Bool[Array, "F"]) -> Array:
        """Fill the missing rows of `x` with their conditional means, or NaN where unknown."""
        return jnp.where(present[:, None], x, jnp.nan)


class NormalShape(Shape):
    """Any shape that is a Gaussian. These get the fast kernel and pruned search."""

    mean: eqx.AbstractVar[Float[Array, "F D"]]
    cov: eqx.AbstractVar[Float[Array, "F*D F*D"]]

    def geometry(self) -> Gaussian:
        return Gaussian(self.mean, self.cov, self.invariance == "translation")

    def log_density(self, x: Array, present: Array) -> Array:
        return self.geometry().log_density(x, present)

    def expected_positions(self, x: Array, present: Array) -> Array:
        whitening, _ = self.geometry().whitening(present)
        z = einsum("ab,b->a", whitening, (x - self.mean).ravel())
        expected = self.mean + einsum("ab,cb,c->a", self.cov, whitening, z).reshape(x.shape)
        if self.invariance == "translation":
            expected += jnp.where(present.any(), (x - expected)[present.argmax()], jnp.nan)
        return jnp.where(present[:, None], x, expected)


class GaussianShape(NormalShape):
    """A joint Gaussian. `cov` is in the order of `mean.ravel()`; a vector makes it diagonal.

    Float32 would blur a mean that is very far from zero, such as one in map coordinates. It is
    then kept relative to its centre, which an absolute shape records as its `origin`.
    """

    mean: Float[Array, "F D"]
    cov: Float[Array, "F*D F*D"]
    diagonal: bool = eqx.field(static=True)  # whether learning keeps it so

    def __init__(
        self, mean: ArrayLike, cov: ArrayLike, invariance: Invariance = "translation"
    ) -> None:
        cov = as_floats(cov)
        self.diagonal = cov.ndim == 1
        self.cov = jnp.diag(cov) if self.diagonal else cov
        self.invariance, self.origin = invariance, None
        if not any(map(is_traced, jax.tree.leaves((mean, self.cov)))) and np.ndim(mean) == 2:
            mean = np.asarray(mean, float)
            centre = mean.mean(0)
            if (centre**2).max() > _FAR**2 * np.asarray(self.cov, float).max():
                mean = mean - centre
                self.origin = tuple(centre.tolist()) if invariance == "none" else None
        self.mean = as_floats(mean)

    def __check_init__(self) -> None:
        require(
            self.invariance in ("translation", "none"),
            f"invariance is {self.invariance!r}, not 'translation' or 'none'",
        )
        require(self.mean.ndim == 2, f"mean has shape {self.mean.shape}, not (F, D)")
        wanted = (self.mean.size, self.mean.size)
        require(
            self.cov.shape == wanted, f"the covariance has shape {self.cov.shape}, not {wanted}"
        )
        concrete(self.mean, "mean")
        if (cov := concrete(self.cov, "the covariance")) is not None:
            symmetric = np.abs(cov - cov.T).max() <= 1e-4 * np.abs(cov).max()
            require(symmetric, "the covariance is not symmetric")
            require(np.linalg.eigvalsh(cov)[0] > 0, "the covariance is not positive definite")

    def sample(self, key: PRNGKeyArray) -> Array:
        noise = jax.random.normal(key, (self.mean.size,))
        return self.mean + einsum("ab,b->a", jnp.linalg.cholesky(self.cov), noise).reshape(
            self.mean.shape
        )

    def m_step(self, statistics: Statistics) -> "GaussianShape":
        assert statistics.residual is not None and statistics.scatter is not None
        scenes = statistics.scenes
        shift = statistics.residual / scenes
        mean = self.mean + shift
        if self.invariance == "translation":
            mean -= mean.mean(0)
        if not (free := self._free_dimensions()):
            return eqx.tree_at(lambda shape: shape.mean, self, mean)
        roundness, trace = self._roundness(), self._precision_trace_and_log_det()[0]
        size = roundness * free / trace + statistics.scale.least_variance
        scatter = statistics.scatter - scenes * jnp.outer(shift, shift)
        cov = ((scatter + scatter.T) / 2 + size * jnp.eye(mean.size)) / (scenes + roundness)
        cov = jnp.diag(jnp.diag(cov)) if self.diagonal else self._fix_translation(cov)
        # Rounding errors must not outweigh the thinnest direction.
        cov += jnp.diag(jnp.diag(cov)) * 16 * jnp.finfo(cov.dtype).eps
        return eqx.tree_at(lambda shape: (shape.mean, shape.cov), self, (mean, cov))

    def log_prior(self, scale: Scale) -> Array | float:
        if not (free := self._free_dimensions()):
            return 0.0
        trace, log_det = self._precision_trace_and_log_det()
        oblong = log_det + free * jnp.log(trace / free)
        return -(self._roundness() * oblong + scale.least_variance * trace) / 2

    def _roundness(self) -> float:
        """A full covariance of many parts has more entries than scenes support: shrink it."""
        size = 0 if self.diagonal else self.mean.size
        return max(ROUNDNESS, min(size**3 / 640, 2.5 * size))

    def _free_dimensions(self) -> int:
        """The covariance's rank, less the directions in which all parts move together."""
        fixed = self.invariance == "translation" and not self.diagonal
        return self.mean.size - fixed * self.mean.shape[1]

    def _fix_translation(self, cov: Array) -> Array:
        """Give the directions that no data constrain the mean variance of the others."""
        if (free := self._free_dimensions()) == self.mean.size:
            return cov
        parts, dims = self.mean.shape
        common = np.kron(np.full((parts, parts), 1 / parts), np.eye(dims))
        centring = np.eye(len(common)) - common
        cov = einsum("ab,bc,cd->ad", centring, cov, centring)
        return (cov + cov.T) / 2 + common * jnp.trace(cov) / free

    def _precision_trace_and_log_det(self) -> tuple[Array, Array]:
        """Of the covariance's free dimensions."""
        cov = self._fix_translation(self.cov)
        variance = jnp.trace(cov) / len(cov)
        inverse, log_root = whiten(cov / variance, jnp.eye(len(cov)))
        free = self._free_dimensions()
        trace = (inverse**2).sum() - (len(cov) - free)
        return trace / variance, 2 * log_root + free * jnp.log(variance)
