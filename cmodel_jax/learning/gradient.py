"""Gradient steps for the components that have no M-step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

from cmodel_jax.model.constellation import Constellation

_STEPS = 4


def has_loose_parts(model: Constellation) -> bool:
    return bool(jax.tree.leaves(_split(model)[0]))


def ascend(objective: Callable[[Constellation], Array], model: Constellation) -> Constellation:
    """Raise the objective by L-BFGS over those components' floating-point arrays."""
    if not has_loose_parts(model):
        return model
    import optax  # slow to import, and most models never get here

    start, build = _split(model)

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


def ascend_on_host(
    value_and_grad: Callable[[Constellation], tuple[Any, Constellation]], model: Constellation
) -> Constellation:
    """`ascend`, for an objective that reads batches and so cannot be traced."""
    start, build = _split(model)
    flat, unravel = ravel_pytree(start)

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = value_and_grad(build(unravel(jnp.asarray(x, flat.dtype))))
        return -float(value), -np.asarray(ravel_pytree(_split(gradient)[0])[0], float)

    found = minimize(
        loss, np.asarray(flat, float), jac=True, method="L-BFGS-B", options={"maxiter": _STEPS}
    )
    return build(unravel(found.x.astype(flat.dtype)))


def _split(model: Constellation) -> tuple[Any, Callable[[Any], Constellation]]:
    """The arrays of the components without an M-step, and the function that puts them back."""

    def loose(m: Constellation) -> list:
        return [component for component in m.components if not component.has_m_step]

    arrays, fixed = eqx.partition(loose(model), eqx.is_inexact_array)
    return arrays, lambda parameters: eqx.tree_at(loose, model, eqx.combine(parameters, fixed))
