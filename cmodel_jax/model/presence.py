"""Which parts are present: p(d)."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.inference.potentials import presence_patterns, safe_log
from cmodel_jax.model.component import PSEUDO_COUNT, Component, Statistics, as_floats, concrete
from cmodel_jax.model.data import Scale


class Presence(Component):
    """A distribution over presence patterns."""

    @abc.abstractmethod
    def log_table(self) -> Float[Array, "2**F"]:
        """log p(d) for each row d of `presence_patterns`."""

    def log_terms(self, parts: int) -> tuple[Float[Array, "F 2"], Float[Array, "2**F"] | None]:
        """log p(d) as each part's terms for missing and present, plus a table if it needs one."""
        return jnp.zeros((parts, 2)), self.log_table()

    def marginals(self) -> Float[Array, "F"]:
        """Each part's probability of being present."""
        table = jnp.exp(self.log_table())
        return (table[:, None] * presence_patterns(len(table).bit_length() - 1)).sum(0)

    def sample(self, key: PRNGKeyArray) -> Bool[Array, "F"]:
        table = self.log_table()
        patterns = jnp.asarray(presence_patterns(len(table).bit_length() - 1))
        return patterns[jax.random.categorical(key, table)]


class IndependentPresence(Presence):
    """Part f is present with probability `probs[f]`, whatever the others do."""

    probs: Float[Array, "F"] = eqx.field(converter=as_floats)

    def __check_init__(self) -> None:
        require(self.probs.ndim == 1, f"presence has shape {self.probs.shape}, not (F,)")
        if (probs := concrete(self.probs, "presence")) is not None:
            require(((probs >= 0) & (probs <= 1)).all(), "presence must lie between 0 and 1")

    def log_table(self) -> Array:
        present = presence_patterns(len(self.probs))
        return jnp.where(present, safe_log(self.probs), safe_log(1 - self.probs)).sum(1)

    def log_terms(self, parts: int) -> tuple[Array, None]:
        return safe_log(jnp.stack([1 - self.probs, self.probs], 1)), None

    def marginals(self) -> Array:
        return self.probs

    def sample(self, key: PRNGKeyArray) -> Array:
        return jax.random.bernoulli(key, self.probs)

    def m_step(self, statistics: Statistics) -> "IndependentPresence":
        probs = (statistics.seen + PSEUDO_COUNT) / (statistics.scenes + 2 * PSEUDO_COUNT)
        return eqx.tree_at(lambda p: p.probs, self, probs.clip(max=1 - jnp.finfo(probs.dtype).eps))

    def log_prior(self, scale: Scale) -> Array:
        return PSEUDO_COUNT * (safe_log(self.probs) + safe_log(1 - self.probs)).sum()


class JointPresence(Presence):
    """A full table of shape (2,)*F, indexed by the presence pattern."""

    table: Float[Array, "..."] = eqx.field(converter=as_floats)

    def __check_init__(self) -> None:
        shape = self.table.shape
        require(set(shape) == {2}, f"the presence table has shape {shape}, not (2,)*F")
        if (table := concrete(self.table, "the presence table")) is not None:
            require((table >= 0).all(), "the presence table has a negative entry")
            require(
                abs(table.sum() - 1) < 1e-3, f"the presence table sums to {table.sum():g}, not 1"
            )

    def log_table(self) -> Array:
        return safe_log(self.table.ravel())

    def m_step(self, statistics: Statistics) -> "JointPresence":
        assert statistics.patterns is not None
        counts = statistics.patterns + PSEUDO_COUNT
        return eqx.tree_at(
            lambda p: p.table, self, (counts / counts.sum()).reshape(self.table.shape)
        )

    def log_prior(self, scale: Scale) -> Array:
        return PSEUDO_COUNT * self.log_table().sum()
