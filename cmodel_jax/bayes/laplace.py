"""A Gaussian at the posterior's mode. Its axes make the posterior round for the samplers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize

from cmodel_jax.bayes.target import Batch, Target, value_and_grad
from cmodel_jax.errors import require
from cmodel_jax.parallel import thread_map

Potential = Callable[[np.ndarray], tuple[float, np.ndarray]]

_FIRST_WIDTH = 0.1
_STEP = 0.3  # of the differences, in the last round's deviations
_MAX_ROUNDS = 12
_MOST_GROWTH = 6.0  # of an axis in one round


class Gaussian(NamedTuple):
    centre: Float[np.ndarray, "n"]
    axes: Float[np.ndarray, "n n"]  # columns, each one deviation long

    def at(self, standard: Any) -> Any:
        return self.centre + (self.axes * standard[..., None, :]).sum(-1)


def potential_of(target: Target, batch: Batch, tilt: Any = 0.0) -> Potential:
    """On the host, with a linear term added. It is infinite wherever it is not finite."""

    def potential(z: np.ndarray) -> tuple[float, np.ndarray]:
        found = value_and_grad(z.astype(batch.weight.dtype), target, batch)
        value, gradient = (np.asarray(a, float) for a in found)
        if not np.isfinite(value + gradient).all():
            return np.inf, np.zeros_like(z)
        return float(value + (tilt * z).sum()), gradient + tilt

    return potential


def laplace(potential: Potential, size: int) -> Gaussian:
    """Alternate between measuring the curvature along the axes and moving to the mode.

    Differences over a third of a deviation need no second derivative, and are safe in float32.
    """
    found = Gaussian(np.zeros(size), _FIRST_WIDTH * np.eye(size))
    require(np.isfinite(potential(found.centre)[0]), "the priors rule out the model that EM found")
    # EM's mode can be at a boundary, where the curvature says nothing of the posterior's width.
    for _ in range(2):
        found = found._replace(centre=found.at(_descend(potential, found)))
    rounds = []
    for _ in range(_MAX_ROUNDS):
        rounds.append(found)
        steps = _STEP * np.concatenate([found.axes.T, -found.axes.T])
        values, gradients = zip(*thread_map(potential, found.centre + steps, 0), strict=True)
        if not np.isfinite(values).all():
            too_long = ~np.isfinite(values).reshape(2, size).all(0)
            found = found._replace(axes=found.axes / np.where(too_long, _MOST_GROWTH, 1))
            continue
        ahead, behind = np.split(np.array(gradients), 2)
        curvature = (ahead - behind) @ found.axes / (2 * _STEP)
        eigenvalues, rotation = np.linalg.eigh((curvature + curvature.T) / 2)
        growth = np.maximum(np.abs(eigenvalues), _MOST_GROWTH**-2) ** -0.5
        found = found._replace(axes=found.axes @ rotation * growth)
        move = _descend(potential, found)
        found = found._replace(centre=found.at(move))
        if np.abs(np.log(growth)).max() < 0.25 and np.abs(move).max() < 0.5:
            return found
    return rounds[2]  # the later ones have run into a funnel


def _descend(potential: Potential, gaussian: Gaussian) -> np.ndarray:
    def whitened(standard: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = potential(gaussian.at(standard))
        return min(value, 1e20), gradient @ gaussian.axes

    options = {"maxfun": 40, "gtol": 0.02, "ftol": 0}
    return minimize(whitened, 0 * gaussian.centre, jac=True, method="L-BFGS-B", options=options).x
