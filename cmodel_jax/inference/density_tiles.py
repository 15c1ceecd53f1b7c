"""The general kernel: any shape's `log_density`, evaluated at every hypothesis of a tile."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from cmodel_jax.inference.candidates import candidate_weights, chosen_candidates, gather_slots
from cmodel_jax.inference.plan import Plan, Tiles, slot_parts
from cmodel_jax.inference.potentials import LOG_PADDING, Potentials, presence_patterns


def log_sums(potentials: Potentials, plan: Plan) -> list[Float[Array, "steps lanes"]]:
    """The log of each tile's total weight, without its pattern's term."""
    return _run(lambda log_weights, _: jax.nn.logsumexp(log_weights, 0), potentials, plan)


def maxima(potentials: Potentials, plan: Plan) -> list[tuple[Array, Array]]:
    """Each tile's largest log weight, and the candidates that have it."""
    return _run(lambda w, step: (w.max(0), chosen_candidates(step, w.argmax(0))), potentials, plan)


def _run(reduce: Callable[[Array, Tiles], Any], potentials: Potentials, plan: Plan) -> list[Any]:
    density = potentials.geometry
    parts = len(potentials.unary)
    positions = potentials.points[plan.point]
    if not density.relative:
        positions += potentials.centres[plan.scene]
    log_weights = candidate_weights(potentials.unary, plan)
    present = jnp.asarray(presence_patterns(parts))
    part_slots = jnp.asarray(slot_parts(parts).argsort(1))

    def tile_densities(x: Float[Array, "slots D H"], pattern: Array) -> Float[Array, "H"]:
        x = jnp.pad(x, ((parts - len(x), 0), (0, 0), (0, 0)))[part_slots[pattern]]
        return jax.vmap(density.log_density, (2, None))(x, present[pattern])

    @jax.checkpoint  # a gradient recomputes each step, and stores no weights
    def run_step(step: Tiles) -> Any:
        choices = jnp.indices(step.blocks[::-1]).reshape(len(step.blocks), -1)[::-1]
        slots = [
            jax.tree.map(lambda a, j=choice: a[..., j, :], slot)
            for slot, choice in zip(
                gather_slots(positions, log_weights, plan, step), choices, strict=True
            )
        ]
        total = sum(slot.log_weight for slot in slots)
        real = total > LOG_PADDING / 2
        for a, b in itertools.combinations(slots if plan.shared else [], 2):
            real &= (a.point != b.point) | (a.point < 0)
        x = jnp.stack([slot.position for slot in slots])
        total += jax.vmap(tile_densities, (3, 0), 1)(x, step.pattern)
        return reduce(jnp.where(real, jnp.maximum(total, LOG_PADDING), LOG_PADDING), step)

    return [lax.map(run_step, tiles) for tiles in plan.tiles]
