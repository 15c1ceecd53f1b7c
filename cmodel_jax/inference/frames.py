"""Points that carry a scale, and perhaps an angle, as another such point sees them.

Their coordinates are (row, column, log scale) or (row, column, log scale, angle). A positive angle
turns the row axis towards the column axis, which is anticlockwise in a picture.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array


class Frame(NamedTuple):
    """The axes of one reference point in each lane."""

    origin: list[Array]
    cos: Array  # both are over the scale
    sin: Array | None

    @classmethod
    def of(cls, reference: Iterable[Array]) -> "Frame":
        origin = list(reference)
        zoom = jnp.exp(-origin[2])
        if len(origin) == 3:
            return cls(origin, zoom, None)
        return cls(origin, zoom * jnp.cos(origin[3]), zoom * jnp.sin(origin[3]))

    @property
    def log_jacobian(self) -> Array:
        return -2 * self.origin[2]

    def view(self, x: Iterable[Array]) -> list[Array]:
        """The coordinates in which the reference is at zero."""
        row, column, size, *angle = (a - b for a, b in zip(x, self.origin, strict=True))
        if self.sin is None:
            return [self.cos * row, self.cos * column, size]
        turned = [self.cos * row + self.sin * column, self.cos * column - self.sin * row]
        return [*turned, size, angle[0] - 2 * math.pi * jnp.round(angle[0] / (2 * math.pi))]

    def place(self, u: Iterable[Array]) -> list[Array]:
        """The inverse of `view`, but angles are not wrapped."""
        row, column, *pose = u
        sin, area = 0 if self.sin is None else self.sin, jnp.exp(-self.log_jacobian)
        turned = [area * (self.cos * row - sin * column), area * (self.cos * column + sin * row)]
        return [a + b for a, b in zip(turned + pose, self.origin, strict=True)]
