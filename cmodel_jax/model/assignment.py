"""Which component of a mixture explains each scene or image."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from cmodel_jax.errors import require
from cmodel_jax.model.component import as_floats, concrete

MAX_COMPONENTS = 8  # that learning looks for
UNDECIDED = -1

_DECIDED = 0.8  # as in section 9.6.2 of the thesis


class Assignment(NamedTuple):
    probability: Float[np.ndarray, "I"]  # that there is an object
    responsibilities: Float[np.ndarray, "I K"]  # of the components, given that there is one
    component: Int[np.ndarray, "I"]  # whose responsibility is 80% or more, or else -1: undecided

    @classmethod
    def of(cls, probability: np.ndarray, responsibilities: np.ndarray) -> "Assignment":
        return cls(probability, responsibilities, decide(responsibilities))


def decide(responsibilities: Float[np.ndarray, "*I K"]) -> Int[np.ndarray, "*I"]:
    return np.where(responsibilities.max(-1) >= _DECIDED, responsibilities.argmax(-1), UNDECIDED)


def as_weights(given: Any, count: int) -> Float[Array, "K"]:
    """Those of a mixture's components, which are equal if not given."""
    weights = as_floats(np.full(count, 1 / count) if given is None else given)
    require(weights.shape == (count,), f"weights have shape {weights.shape}, not ({count},)")
    if (known := concrete(weights, "weights")) is not None:
        fits = (known >= 0).all() and abs(known.sum() - 1) < 1e-3
        require(fits, "weights must not be negative, and must sum to 1")
    return weights
