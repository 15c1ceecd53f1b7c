"""Turn and resize an image, and map points to and from the copy."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from cmodel_jax.vision.images import rescale


class Pose(NamedTuple):
    """The copy is resized by `zoom`, then turned anticlockwise on a canvas that holds all of it."""

    angle: float = 0.0  # radians
    zoom: float = 1.0

    def canvas(self, shape: Any) -> tuple[int, int]:
        cos, sin = abs(np.cos(self.angle)), abs(np.sin(self.angle))
        sides = np.array([[cos, sin], [sin, cos]]) @ np.multiply(shape, self.zoom)
        return max(round(sides[0]), 1), max(round(sides[1]), 1)

    def applied(self, pixels: Float[np.ndarray, "H W"]) -> Float[np.ndarray, "h w"]:
        """What the image does not cover has its mean gray."""
        pixels = pixels if self.zoom == 1 else rescale(pixels, self.zoom)
        if not self.angle:
            return pixels
        turn = Pose(self.angle)
        origin, below, beside = (
            turn.back(np.array([[0, 0], [1, 0], [0, 1]]) - 0.5, pixels.shape) + 0.5
        )
        matrix = np.stack([beside - origin, below - origin, origin], 1)[::-1].ravel().tolist()
        size, fill = turn.canvas(pixels.shape)[::-1], float(pixels.mean())
        affine, bicubic = Image.Transform.AFFINE, Image.Resampling.BICUBIC
        return np.asarray(
            Image.fromarray(pixels).transform(size, affine, matrix, bicubic, fillcolor=fill)
        )

    def forward(self, points: Float[np.ndarray, "n 2"], shape: Any) -> Float[np.ndarray, "n 2"]:
        """From an image of this shape to its copy."""
        return _moved(points, shape, self.canvas(shape), self.zoom * np.exp(1j * self.angle))

    def back(self, points: Float[np.ndarray, "n 2"], shape: Any) -> Float[np.ndarray, "n 2"]:
        return _moved(points, self.canvas(shape), shape, np.exp(-1j * self.angle) / self.zoom)


def _moved(points: np.ndarray, source: Any, target: Any, factor: complex) -> np.ndarray:
    z = factor * ((points - np.subtract(source, 1) / 2) @ [1, 1j])
    return np.stack([z.real, z.imag], -1) + np.subtract(target, 1) / 2
