"""Bookstein's coordinates, and Dryden and Mardia's density (section 3.3.2 of the thesis)."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.inference.potentials import LOG_ZERO, Gaussian
from cmodel_jax.inference.xla import einsum
from cmodel_jax.model.component import as_floats, concrete
from cmodel_jax.model.shape import GaussianShape, Shape


def bookstein(x: Float[ArrayLike, "... F 2"]) -> Float[Array, "... F-2 2"]:
    """Where the other points are once the first two are moved to (0, 0) and (1, 0)."""
    z = _complex(as_floats(x))
    return _real((z[..., 2:] - z[..., :1]) / (z[..., 1:2] - z[..., :1]))


class OffsetNormalShape(Shape):
    """A Gaussian figure in the plane, at any place, angle and size.

    The figure has any covariance. Its angle is uniform. The distance between its first two present
    parts is log-uniform between `sizes` times that of their means. `fit` takes gradient steps.
    """

    mean: Float[Array, "F 2"]
    root: Float[Array, "2F 2F"]  # of the covariance
    spread: Float[Array, ""]  # of the mean as given: a fit may rescale the figure, but not `sizes`
    sizes: tuple[float, float] = eqx.field(static=True)

    def __init__(
        self, mean: ArrayLike, cov: ArrayLike, sizes: tuple[float, float] = (0.5, 2.0)
    ) -> None:
        figure = GaussianShape(mean, cov)
        self.mean, self.root = figure.mean, jnp.linalg.cholesky(figure.cov)
        self.spread = _complex(self.mean).std()
        self.sizes = float(sizes[0]), float(sizes[1])
        self.invariance, self.origin = "translation", None

    def __check_init__(self) -> None:
        require(self.mean.shape[1] == 2, "an offset-normal shape lies in two dimensions")
        require(0 < self.sizes[0] < self.sizes[1] < math.inf, "sizes must be (least, greatest)")
        if (mean := concrete(self.mean, "mean")) is not None:
            require(len(np.unique(mean, axis=0)) == len(mean), "two parts have the same mean")

    @property
    def cov(self) -> Float[Array, "2F 2F"]:
        return einsum("ab,cb->ac", self.root, self.root)

    def log_shape_density(self, u: Float[Array, "F-2 2"]) -> Float[Array, ""]:
        """Of the Bookstein coordinates of all parts."""
        x = jnp.concatenate([jnp.array([[0.0, 0.0], [1.0, 0.0]]), u])
        return self.log_orbit_density(x, jnp.ones(len(x), bool))

    def log_shape_ratio(self, x: Float[Array, "F 2"]) -> Float[Array, ""]:
        """Of the shape's density to that of points from one round Gaussian. Pose has no effect."""
        count, squared_size = len(x), ((x - x.mean(0)) ** 2).sum()
        scattered = math.lgamma(count - 1) - math.log(count * math.pi ** (count - 2))
        own = self.log_orbit_density(x, jnp.ones(count, bool))
        return own - scattered + (count - 1) * jnp.log(squared_size)

    def has_size(self, x: Array, present: Array) -> Array:
        size = self._size(x, present)
        return (size >= self.sizes[0]) & (size <= self.sizes[1])

    def log_density(self, x: Array, present: Array) -> Array:
        inside, several = self.has_size(x, present), present.sum() > 1
        pose = -math.log(2 * math.pi * math.log(self.sizes[1] / self.sizes[0]))
        # What is not used must still be finite, for the gradient's sake.
        x, present = jnp.where(inside & several, x, self.mean), present | ~several
        return several * jnp.where(inside, pose + self.log_orbit_density(x, present), LOG_ZERO)

    def log_orbit_density(self, x: Float[Array, "F 2"], present: Bool[Array, "F"]) -> Array:
        """The integral of the figure's density at h x, times |h|^(2k - 4), over complex h.

        With k present parts. The figure is linear in h, so this is a moment of a Gaussian.
        """
        whitening, log_scale = Gaussian(self.mean, self.cov, True).whitening(present)
        x = x - x[present.argmax()]
        along, across, target = (
            einsum("ab,b->a", whitening, each.ravel())
            for each in (x, _real(1j * _complex(x)), self.mean)
        )
        a, b, c = (along**2).sum(), (along * across).sum(), (across**2).sum()
        cov = jnp.array([[c, -b], [-b, a]]) / (determinant := a * c - b * b)
        h = (cov * jnp.stack([(along * target).sum(), (across * target).sum()])).sum(1)
        misfit = ((target - h[0] * along - h[1] * across) ** 2).sum()
        moment = _log_moments(h, cov, len(x) - 2)[present.sum() - 2]
        return log_scale - misfit / 2 + math.log(2 * math.pi) - jnp.log(determinant) / 2 + moment

    def sample(self, key: PRNGKeyArray) -> Array:
        """The figure, before it is turned and resized."""
        noise = jax.random.normal(key, (self.mean.size,))
        return self.mean + einsum("ab,b->a", self.root, noise).reshape(-1, 2)

    def place(self, key: PRNGKeyArray, present: Array, at: Array) -> Array:
        figure_key, pose_key = jax.random.split(key)
        x, (size, turn) = self.sample(figure_key), jax.random.uniform(pose_key, (2,))
        size = self.sizes[0] * (self.sizes[1] / self.sizes[0]) ** size
        factor = size / self._size(x, present | (present.sum() < 2)) * jnp.exp(2j * np.pi * turn)
        return at + _real(factor * _complex(x - x[present.argmax()]))

    def expected_positions(self, x: Array, present: Array) -> Array:
        """Missing parts are where the mean figure that best fits the others has them."""
        z, mean = _complex(x), _complex(self.mean)
        centre, middle = z.mean(where=present), mean.mean(where=present)
        factor = ((z - centre) * (mean - middle).conj()).sum(where=present)
        factor /= (abs(mean - middle) ** 2).sum(where=present)
        return jnp.where(present[:, None], x, _real(centre + factor * (mean - middle)))

    def _size(self, x: Array, present: Array) -> Array:
        rank = jnp.cumsum(present) * present
        sign = (rank == 2) * 1.0 - (rank == 1)
        own, usual = ((((sign[:, None] * each).sum(0)) ** 2).sum() for each in (x, self.mean))
        return jax.lax.stop_gradient(
            jnp.sqrt(own / usual) * _complex(self.mean).std() / self.spread
        )


def _log_moments(mean: Array, cov: Array, most: int) -> Float[Array, "most+1"]:
    """log E |h|^(2m) for a Gaussian h, from the cumulants of |h|^2. Every term is positive."""
    unit = jnp.trace(cov) + (mean**2).sum()
    power, terms, moments = jnp.eye(2), [], [jnp.ones(())]
    for m in range(1, most + 1):
        quadratic = (mean[:, None] * power * mean).sum() / unit
        power = (power[:, :, None] * cov / unit).sum(1)
        terms.append(2.0 ** (m - 1) * (jnp.trace(power) + m * quadratic))
        products = [float(math.perm(m - 1, r)) * terms[r] * moments[-1 - r] for r in range(m)]
        moments.append(jnp.stack(products).sum())
    return jnp.log(jnp.stack(moments)) + jnp.arange(most + 1) * jnp.log(unit)


def _complex(x: Array) -> Array:
    return x[..., 0] + 1j * x[..., 1]


def _real(z: Array) -> Array:
    return jnp.stack([z.real, z.imag], -1)
