"""Clutter whose counts vary more than Poisson allows (section 10.2.1 of the thesis)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.inference.potentials import presence_patterns, taken_earlier
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.component import as_floats, concrete
from cmodel_jax.model.data import Data, Scale

_PRIOR_SPREAD = 3.0  # of the log dispersion about 0: Poisson counts would send it to -infinity


class OverdispersedClutter(PoissonClutter):
    """Each scene multiplies each type's intensity by a Gamma factor of its own, with mean 1.

    `dispersion` is that factor's variance. Counts are negative binomial: a mean of M has the
    variance M + `dispersion` * M^2.
    """

    log_dispersion: Float[Array, "T"]

    def __init__(
        self, counts: ArrayLike, dispersion: ArrayLike = 1.0, area: ArrayLike | None = None
    ) -> None:
        super().__init__(counts, area)
        dispersion = as_floats(dispersion)
        fits = dispersion.shape in ((), self.counts.shape)
        require(fits, f"dispersion has shape {dispersion.shape}, not () or {self.counts.shape}")
        if (known := concrete(dispersion, "dispersion")) is not None:
            require((known > 0).all(), "dispersion must be positive")
        self.log_dispersion = jnp.broadcast_to(jnp.log(dispersion), self.counts.shape)

    @classmethod
    def of_all_points(cls, data: Data) -> "OverdispersedClutter":
        """With the mean and the variance of the scenes' counts."""
        plain, weight = PoissonClutter.of_all_points(data), data.scene_weight[:, None]
        mean = jnp.exp(plain.log_mean_counts(data.log_area))
        excess = (weight * ((data.counts - mean) ** 2 - mean)).sum(0) / (weight * mean**2).sum(0)
        own = cls(plain.counts, excess.clip(0.01, 100), 1.0)
        return eqx.tree_at(lambda clutter: clutter.log_area, own, plain.log_area)

    @property
    def dispersion(self) -> Float[Array, "T"]:
        return jnp.exp(self.log_dispersion)

    def log_prob(self, data: Data) -> Array:
        size, counts = 1 / self.dispersion, data.counts
        ways = -betaln(counts + 1, size) - jnp.log(counts + size) - counts * jnp.log(size)
        terms = ways - (counts + size) * jnp.log1p(self._excess(data))
        return self._log_intensities(data) + terms.sum(1)

    def log_count_terms(self, data: Data, part_types: tuple[int, ...]) -> Array:
        """Each point that a part takes is weighed against the intensity that the others suggest."""
        types, present = np.array(part_types), presence_patterns(len(part_types))
        earlier = taken_earlier(types)
        others = jnp.maximum(data.counts[:, None, types] - earlier - 1, 0)
        terms = jnp.log1p(self._excess(data))[:, None, types]
        return ((terms - jnp.log1p(self.dispersion[types] * others)) * present).sum(2)

    def sample_counts(self, key: PRNGKeyArray, log_area: Array) -> Array:
        factor_key, count_key = jax.random.split(key)
        factors = jax.random.gamma(factor_key, 1 / self.dispersion, (len(log_area), self.n_types))
        mean = jnp.exp(self.log_mean_counts(log_area))
        return jax.random.poisson(count_key, mean * factors * self.dispersion)

    def totals(self, data: Data, marginals: Array) -> tuple[Array, Array]:
        """Reweighted: a large scene says less of the intensity than its area would."""
        taken = jnp.zeros_like(data.counts).at[data.scene, data.types].add(marginals.sum(0))
        weight = data.scene_weight[:, None] / (1 + self._excess(data))
        exposure = jnp.exp(self._log_exposure(data.log_area))[:, None]
        return (weight * (data.counts - taken) + taken).sum(0), (weight * exposure).sum(0)

    def log_prior(self, scale: Scale) -> Array:
        return super().log_prior(scale) - ((self.log_dispersion / _PRIOR_SPREAD) ** 2).sum() / 2

    def _excess(self, data: Data) -> Float[Array, "#I T"]:
        """The counts' variance over their mean, less 1."""
        return jnp.exp(self.log_mean_counts(data.log_area) + self.log_dispersion)
