"""Look up the candidates that fill a step's tiles."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from cmodel_jax.inference.plan import MISSING, PADDING, Plan, Tiles
from cmodel_jax.inference.potentials import LOG_PADDING


class Slot(NamedTuple):
    """One slot's block of candidates in each lane."""

    position: Float[Array, "D block lanes"]
    log_weight: Float[Array, "block lanes"]
    point: Int[Array, "block lanes"] | None  # -1 if there is none; None if types are not shared


def take(table: Array, index: Array) -> Array:
    """Rows of a table. Planned indices are in range, and checking them is slow."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def candidate_weights(unary: Float[Array, "F N"], plan: Plan) -> Float[Array, "C"]:
    special = jnp.array([LOG_PADDING, 0], unary.dtype)
    return jnp.concatenate([special, unary[plan.part[2:], plan.point[2:]]])


def slot_indices(tiles: Tiles) -> list[Int[Array, "*steps block lanes"]]:
    """The candidates in each slot's block."""
    indices = []
    for slot, block in enumerate(tiles.blocks):
        offset = jnp.arange(block, dtype=jnp.int32)[:, None]
        first, count = tiles.first[..., slot, None, :], tiles.count[..., slot, None, :]
        indices.append(jnp.where(offset < count, first + offset, PADDING))
    return indices


def gather_slots(
    positions: Float[Array, "C D"], log_weights: Float[Array, "C"], plan: Plan, step: Tiles
) -> list[Slot]:
    return [
        Slot(
            take(positions, index).transpose(2, 0, 1),
            take(log_weights, index),
            jnp.where(index > MISSING, take(plan.point, index), -1) if plan.shared else None,
        )
        for index in slot_indices(step)
    ]


def chosen_candidates(step: Tiles, hypothesis: Int[Array, "lanes"]) -> Int[Array, "slots lanes"]:
    """Decode each lane's hypothesis number, in which the first slot varies fastest."""
    offsets = jnp.unravel_index(hypothesis, step.blocks[::-1])[::-1]
    return step.first + jnp.stack(offsets).astype(step.first.dtype)
