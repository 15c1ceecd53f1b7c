"""One image's descriptors at any zoom, whole or in a window."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from PIL import Image

from cmodel_jax.vision.features import Features

# Pixels: the sides of squares with the area of the smallest level, and of the largest costly one.
_SMALLEST, _LARGEST = 56, 640


class Place(NamedTuple):
    """Where a view of the object lies in an image."""

    zoom: float  # the image is resized by this to meet the model
    centre: Float[np.ndarray, "2"]  # pixels from the image's corner
    mirrored: bool = False

    def moved(self, shift: np.ndarray) -> "Place":
        """By so many pixels of the model."""
        step = shift * (1, -1 if self.mirrored else 1) / self.zoom
        return self._replace(centre=self.centre + step)


class Pyramid:
    """Levels of costly features are kept once computed."""

    def __init__(self, pixels: Float[np.ndarray, "H W"], features: Features) -> None:
        self.image = Image.fromarray(np.rint(pixels.clip(0, 1) * 255).astype(np.uint8))
        self.shape, self.features = np.array(pixels.shape), features
        self._kept: dict[tuple[int, ...], np.ndarray] = {}

    def upside_down(self) -> "Pyramid":
        """A twin with the same textures and sizes, in which no upright object is left."""
        return Pyramid(np.asarray(self.image)[::-1] / 255, self.features)

    def zooms(self, top: float) -> list[float]:
        """`top`, and smaller ones for as long as an object could fit."""
        step = zoom_step(self.features)
        side = np.sqrt(self.shape.prod())
        while not self.features.is_cheap and top * side > _LARGEST:
            top /= step
        steps = np.log(top * side / _SMALLEST) / np.log(step)
        return [top / step**level for level in range(max(int(steps), 0) + 1)]

    def level(self, zoom: float) -> Float[np.ndarray, "rows columns C"]:
        size = tuple(np.maximum(np.rint(self.shape * zoom / self.features.cell), 1).astype(int))
        if size in self._kept:
            return self._kept[size]
        cells = self.features(self._pixels(np.array(size) * self.features.cell))
        if not self.features.is_cheap:
            self._kept[size] = cells
        return cells

    def window(
        self, place: Place, size: np.ndarray, stretch: np.ndarray | float = 1.0
    ) -> tuple[np.ndarray, tuple[slice, slice]]:
        """The cells of a window about `place` that lie in the image, and where in the window.

        They are not mirrored. Only cheap features follow `stretch`, and shifts within a cell.
        """
        if self.features.is_cheap:
            pitch = self.features.cell / (place.zoom * np.broadcast_to(stretch, 2))
            pixels, where = self.crop(place.centre, size, pitch, self.features.cell)
            return self.features(pixels), where
        level = self.level(place.zoom)
        corner = np.rint(place.centre * level.shape[:2] / self.shape - size / 2).astype(int)
        first, last = np.maximum(-corner, 0), np.minimum(level.shape[:2] - corner, size)
        return level[_between(first + corner, last + corner)], _between(first, last)

    def crop(
        self, centre: np.ndarray, size: np.ndarray, pitch: np.ndarray, cell: int
    ) -> tuple[np.ndarray, tuple[slice, slice]]:
        """As `window`, but pixels: `cell` of them for each `pitch` of the image's own."""
        corner = centre.clip(0, self.shape) - size / 2 * pitch
        first = np.ceil(-corner / pitch).clip(0, size // 2).astype(int)
        last = np.floor((self.shape - corner) / pitch).clip(first + 1, size).astype(int)
        (top, left), (bottom, right) = (corner + pitch * [first, last]).clip(0, self.shape)
        pixels = self._pixels((last - first) * cell, (left, top, right, bottom))
        return pixels, _between(first, last)

    def _pixels(self, shape: np.ndarray, box: tuple[float, ...] | None = None) -> np.ndarray:
        height, width = map(int, shape)
        resized = self.image.resize((width, height), Image.Resampling.BICUBIC, box)  # type: ignore[arg-type]
        return np.asarray(resized, np.float32) / 255


def zoom_step(features: Features) -> float:
    return 2 ** (1 / 3) if features.is_cheap else 2.0


def _between(first: np.ndarray, last: np.ndarray) -> tuple[slice, slice]:
    return slice(first[0], last[0]), slice(first[1], last[1])
