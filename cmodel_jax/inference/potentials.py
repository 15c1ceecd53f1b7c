"""The terms of a hypothesis's log weight, as arrays."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from cmodel_jax.inference.frames import Frame
from cmodel_jax.inference.xla import einsum, whiten

# Finite stand-ins for log 0, so that no gradient is NaN. Padding must lose even to an impossible
# hypothesis, which is all that some scenes have.
LOG_ZERO = -1e12
LOG_PADDING = -1e30


def safe_log(p: Array) -> Array:
    """log p, or LOG_ZERO with a zero gradient where p is 0."""
    return jnp.where(p == 0, LOG_ZERO, jnp.log(jnp.where(p == 0, 1, p)))


def presence_patterns(parts: int) -> Bool[np.ndarray, "2**F F"]:
    """Which parts are present in each pattern, in the order of a flattened (2,)*F table."""
    return (np.arange(2**parts)[:, None] >> np.arange(parts)[::-1] & 1).astype(bool)


class Gaussian(eqx.Module):
    """A Gaussian over part positions. If `relative`, only their differences are observed."""

    mean: Float[Array, "F D"]
    cov: Float[Array, "F*D F*D"]
    relative: bool = eqx.field(static=True)

    def whitening(
        self, present: Bool[Array, "F"]
    ) -> tuple[Float[Array, "F*D F*D"], Float[Array, ""]]:
        """W and c such that the present parts' log density is c - |W (x - mean)|^2 / 2.

        W is lower triangular. It has zero rows for missing parts and, if `relative`, for the first
        present one.
        """
        parts, dims = self.mean.shape
        contrast = jnp.eye(parts)
        if self.relative:
            reference = present & (jnp.cumsum(present) == 1)
            contrast, present = contrast - reference, present & ~reference
        contrast = jnp.kron(contrast * present[:, None], jnp.eye(dims))
        observed = einsum("ab,bc,dc->ad", contrast, self.cov, contrast)
        whitening, log_volume = whiten(observed + jnp.diag(jnp.repeat(~present, dims)), contrast)
        return whitening, -log_volume - present.sum() * dims * math.log(2 * math.pi) / 2

    def log_density(self, x: Float[Array, "F D"], present: Bool[Array, "F"]) -> Float[Array, ""]:
        whitening, log_scale = self.whitening(present)
        return log_scale - (einsum("ab,b->a", whitening, (x - self.mean).ravel()) ** 2).sum() / 2


class PosedGaussian(Gaussian):
    """Of points with a scale and perhaps an angle, in the `Frame` of the first present one."""

    nominal: Float[Array, "F D-2"]  # taken off a part's scale and angle to make its frame

    @property
    def offsets(self) -> Float[Array, "F D"]:
        return jnp.pad(self.nominal, ((0, 0), (2, 0)))

    def normalized(self, x: Float[Array, "F D"], present: Bool[Array, "F"]) -> tuple[Frame, Array]:
        x = x - self.offsets
        frame = Frame.of(x[present.argmax()])
        return frame, jnp.stack(frame.view(x.T), 1) + self.offsets

    def log_density(self, x: Float[Array, "F D"], present: Bool[Array, "F"]) -> Float[Array, ""]:
        frame, seen = self.normalized(x, present)
        others = jnp.maximum(present.sum() - 1, 0)
        return super().log_density(seen, present) + others * frame.log_jacobian


class Density(eqx.Module):
    """Any density over part positions. `log_density(x, present)` must be a pytree."""

    log_density: Callable[[Float[Array, "F D"], Bool[Array, "F"]], Float[Array, ""]]
    relative: bool = eqx.field(static=True)


class Potentials(eqx.Module):
    """A hypothesis's log weight: the sum of its points', its parts' and its geometry's terms."""

    points: Float[Array, "N D"]  # from the scene's centre
    centres: Float[Array, "I D"]
    unary: Float[Array, "F N"]
    presence: Float[Array, "F 2"]  # for being missing, and for being present
    placement: Float[Array, "I"]  # for having any part at all
    patterns: Float[Array, "I 2**F"] | None  # only where the parts' presence is not independent
    geometry: Gaussian | Density

    def pattern_term(self, present: Any) -> Float[Array, "I P"]:
        """What patterns of shape (P, F) or (I, P, F) add, apart from `patterns`."""
        parts = jnp.where(present, self.presence[:, 1], self.presence[:, 0]).sum(-1)
        return parts + self.placement[:, None] * present.any(-1)

    def positions(self, hypotheses: Int[Array, "I F"]) -> Float[Array, "I F D"]:
        """The points of one hypothesis per scene, as the geometry takes them."""
        points = self.points[hypotheses]
        return points if self.geometry.relative else points + self.centres[:, None]

    def log_weight(self, hypotheses: Int[Array, "I F"]) -> Float[Array, "I"]:
        """The log weight of one given hypothesis per scene."""
        present, parts = hypotheses >= 0, jnp.arange(hypotheses.shape[1])
        total = jax.vmap(self.geometry.log_density)(self.positions(hypotheses), present)
        total += jnp.where(present, self.unary[parts, hypotheses], 0).sum(1)
        if self.patterns is not None:
            total += self.patterns[jnp.arange(len(total)), (present << parts[::-1]).sum(1)]
        return total + self.pattern_term(present[:, None])[:, 0]


class Evidence(NamedTuple):
    """Each scene's log R, and how far it can be trusted."""

    log_ratio: Float[Array, "I"]
    lower: Float[Array, "I"]  # the truth is never outside these, rounding aside
    upper: Float[Array, "I"]
    certified: Bool[Array, "I"]  # whether they are within the tolerance of each other
    standard_error: Float[Array, "I"]  # of `log_ratio` where it is an estimate, and otherwise 0

    @classmethod
    def exactly(cls, log_ratio: Array) -> "Evidence":
        zeros = jnp.zeros_like(log_ratio)
        return cls(log_ratio, log_ratio, log_ratio, zeros == 0, zeros)


def taken_earlier(types: np.ndarray) -> np.ndarray:
    """For each pattern and part, how many points of its type the parts before it take."""
    return presence_patterns(len(types)).astype(int) @ np.triu(types[:, None] == types, 1)
