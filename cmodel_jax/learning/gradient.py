"""Gradient steps for the parameters that have no M-step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

from cmodel_jax.learning.weak_priors import Loose
from cmodel_jax.model.constellation import Constellation

_STEPS = 4


def ascend(
    objective: Callable[[Constellation], Array], loose: Loose, steps: int = _STEPS
) -> Constellation:
    """Raise the objective by L-BFGS. It never falls."""
    start, build = loose
    if not jax.tree.leaves(start):
        return build(start)
    import optax  # slow to import, and most models never get here

    def loss(parameters: Any) -> Array:
        return -objective(build(parameters))

    search = optax.scale_by_backtracking_linesearch(30, decrease_factor=0.4, increase_factor=4)
    solver = optax.lbfgs(memory_size=steps, linesearch=search)

    def update(_: int, carry: tuple) -> tuple:
        parameters, state = carry
        value, grad = jax.value_and_grad(loss)(parameters)
        change, state = solver.update(
            grad, state, parameters, value=value, grad=grad, value_fn=loss
        )
        moved = optax.apply_updates(parameters, change)
        better = loss(moved) < value
        return jax.tree.map(lambda a, b: jnp.where(better, a, b), moved, parameters), state

    return build(lax.fori_loop(0, steps, update, (start, solver.init(start)))[0])


def ascend_on_host(
    value_and_grad: Callable[[Constellation], tuple[Any, Constellation]], loose: Loose
) -> Constellation:
    """`ascend`, for an objective that reads batches and so cannot be traced."""
    start, build = loose
    if not jax.tree.leaves(start):
        return build(start)
    flat, unravel = ravel_pytree(start)

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        model, pull_back = jax.vjp(lambda x: build(unravel(x)), jnp.asarray(x, flat.dtype))
        value, gradient = value_and_grad(model)
        return -float(value), -np.asarray(pull_back(gradient)[0], float)

    found = minimize(
        loss, np.asarray(flat, float), jac=True, method="L-BFGS-B", options={"maxiter": _STEPS}
    )
    return build(unravel(jnp.asarray(found.x, flat.dtype)))
