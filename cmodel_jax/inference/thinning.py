"""Pick entries of a grid of choices by lanes, and list them without sorting."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from cmodel_jax.inference.candidates import take
from cmodel_jax.inference.potentials import LOG_PADDING
from cmodel_jax.inference.scenewise import WORD
from cmodel_jax.inference.xla import exp, fold, stage

_REFINEMENTS = 3


@functools.partial(jax.jit, static_argnames="count")
def select(
    children: Float[Array, "C lanes"],
    empty: Bool[Array, "lanes"],
    sampling: Bool[Array, ""] | None,
    level: Float[Array, ""],
    boost: Float[Array, "lanes"],
    guesses: tuple[Float[Array, "lanes"], Float[Array, "C"]],
    uniform: Float[Array, ""],
    count: int,
) -> tuple[Int[Array, "W lanes"], Float[Array, "C lanes"], Float[Array, ""]]:
    """Keep the children that reach `level`, or, if `sampling` is true or None, up to `count`.

    Gives their mask as bits, their boosts, and at least the log sum of the others. `guesses` are
    for the lanes that have some part, and for the choices of the `empty` one. No bound holds for
    its child that is empty too, so that is always kept.
    """
    forced = empty & (jnp.arange(len(children))[:, None] == 0) & (children > LOG_PADDING / 2)

    def prune() -> tuple[Array, ...]:
        return forced | (children >= level), jnp.zeros_like(children), level

    def draw() -> tuple[Array, ...]:
        promise = children + boost + jnp.where(empty, guesses[1][:, None], guesses[0])
        kept, boosts = _sample(promise, forced, count, uniform)
        return kept, boosts, fold(jnp.maximum, children + kept * LOG_PADDING).max()

    kept, boosts, level = draw() if sampling is None else lax.cond(sampling, draw, prune)
    others = stage(lambda w, kept, level: exp(w - level + kept * LOG_PADDING))(
        children, kept, level
    )
    return _pack_bits(kept), boosts, jnp.log(fold(jnp.add, others).sum() + 1e-30) + level


def _sample(
    log_weight: Float[Array, "C lanes"], forced: Bool[Array, "C lanes"], count: int, uniform: Array
) -> tuple[Bool[Array, "C lanes"], Float[Array, "C lanes"]]:
    """Keep about `count` entries, and give minus the log of each one's chance of that.

    Those above a level are certain, and the rest are sampled systematically in proportion to their
    weight. Chances are whole numbers of a small unit, so that they add up without rounding.
    """
    log_weight = stage(lambda w, forced: w + forced * LOG_PADDING)(log_weight, forced)
    weight = stage(lambda w, peak: exp(w - peak))(log_weight, fold(jnp.maximum, log_weight).max())
    bits = 30 - count.bit_length()
    room = count - 2 - log_weight.size / 2**bits

    def lower(_: int, level: Array) -> Array:
        certain = weight >= level
        rest = fold(jnp.add, jnp.where(certain, 0, weight)).sum()
        return jnp.clip(
            rest / jnp.maximum(room - fold(jnp.add, certain.astype(weight.dtype)).sum(), 1e-3),
            1e-30,
            level,
        )

    level = lax.fori_loop(0, 1 + _REFINEMENTS, lower, jnp.full((), 1e30, weight.dtype))
    units = jnp.clip(jnp.ceil(weight * (2**bits / level)), 1, 2**bits).astype(jnp.int32)
    units = jnp.where(forced, 2**bits, units * (log_weight > LOG_PADDING / 2))
    within = lax.scan(lambda total, row: (total + row,) * 2, units[0] * 0, units)[1]
    before = jnp.cumsum(within[-1], dtype=jnp.int32) - within[-1]
    end = within + before + (uniform * 2**bits).astype(jnp.int32)
    kept = (end & (2**bits - 1)) < units
    return kept, -jnp.log(jnp.maximum(units, 1).astype(weight.dtype) / 2**bits)


def _pack_bits(mask: Bool[Array, "C lanes"]) -> Int[Array, "W lanes"]:
    bits = mask.reshape(math.ceil(len(mask) / WORD), -1, mask.shape[1])
    return sum(bits[:, i].astype(jnp.uint32) << i for i in range(bits.shape[1]))  # type: ignore[return-value]


class Listing(NamedTuple):
    """The true entries of a mask, packed as bits, in order of lane."""

    words: Int[Array, "lanes*W"]
    ends: Int[Array, "lanes*W"]  # the number of entries up to the end of each word
    shape: tuple[int, int]  # words in a lane, and bits in a word

    @classmethod
    def of(cls, words: Int[Array, "W lanes"], choices: int) -> "Listing":
        flat = words.T.ravel()
        ends = jnp.cumsum(lax.population_count(flat), dtype=jnp.int32)
        return cls(flat, ends, (len(words), choices // len(words)))

    @property
    def length(self) -> Int[Array, ""]:
        return self.ends[-1]

    def find(self, rank: Int[Array, "n"]) -> tuple[Int[Array, "n"], Int[Array, "n"]]:
        """The choice and the lane of the entries with these ranks."""
        index = _first_above(self.ends, rank)
        word = take(self.words, index)
        from_top = (take(self.ends, index) - rank).astype(jnp.uint32)
        bit = jnp.zeros_like(word)
        for step in (16, 8, 4, 2, 1):
            bit += (lax.population_count(word >> (bit + step)) >= from_top) * jnp.uint32(step)
        lane, place = (
            lax.div(index, jnp.int32(self.shape[0])),
            lax.rem(index, jnp.int32(self.shape[0])),
        )
        return place * self.shape[1] + bit.astype(jnp.int32), lane


@stage
def _first_above(ends: Int[Array, "N"], rank: Int[Array, "n"]) -> Int[Array, "n"]:
    """By bisection, with a quarter of the loops that `jnp.searchsorted` compiles."""
    index = jnp.zeros_like(rank)
    for power in reversed(range((len(ends) - 1).bit_length())):
        probe = jnp.minimum(index + 2**power, len(ends)) - 1
        index += (take(ends, probe) <= rank) * jnp.int32(2**power)
    return jnp.minimum(index, len(ends) - 1)
