"""Gradient steps for the components that have no M-step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax

from cmodel_jax.model.constellation import Constellation

_STEPS = 4


def ascend(objective: Callable[[Constellation], Array], model: Constellation) -> Constellation:
    """Raise the objective by L-BFGS over those components' floating-point arrays."""

    def loose(m: Constellation) -> list:
        return [component for component in m.components if not component.has_m_step]

    start, fixed = eqx.partition(loose(model), eqx.is_inexact_array)
    if not jax.tree.leaves(start):
        return model
    import optax  # slow to import, and most models never get here

    def build(parameters: Any) -> Constellation:
        return eqx.tree_at(loose, model, eqx.combine(parameters, fixed))

    def loss(parameters: Any) -> Array:
        return -objective(build(parameters))

    search = optax.scale_by_backtracking_linesearch(30, decrease_factor=0.4, increase_factor=4)
    solver = optax.lbfgs(memory_size=_STEPS, linesearch=search)

    def update(_: int, carry: tuple) -> tuple:
        parameters, state = carry
        value, grad = jax.value_and_grad(loss)(parameters)
        change, state = solver.update(
            grad, state, parameters, value=value, grad=grad, value_fn=loss
        )
        moved = optax.apply_updates(parameters, change)
        better = loss(moved) < value
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), moved, parameters), state

    return build(lax.fori_loop(0, _STEPS, update, (start, solver.init(start)))[0])
