"""Clutter made from images of the object, for those who have no others."""

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageDraw

_SMALLEST, _LARGEST = 0.06, 0.5  # a scrap's width, as a share of the region's side
_COVER = 2.5  # the scraps' bounding squares cover the region this many times


def collage(
    image: Image.Image, rng: np.random.Generator, box: np.ndarray | None = None
) -> Float[np.ndarray, "H W"]:
    """The image with all of it, or all in `box`, buried under scraps of itself.

    Scraps of many sizes that hide each other have much the statistics of photographs (the "dead
    leaves" model). They are turned, so that the object's arrangement is gone.
    """
    shape, result = np.array(image.size[::-1]), image.copy()
    first, last = (np.zeros(2), shape) if box is None else box.clip(0, shape)
    area = max(float(np.prod(last - first)), 1.0)
    result.paste(
        int(np.median(np.asarray(image))),
        tuple(np.rint([first[::-1], last[::-1]]).astype(int).ravel().tolist()),
    )
    covered = 0.0
    while covered < _COVER * area:
        share = _SMALLEST * (_LARGEST / _SMALLEST) ** rng.random()
        side = int(np.clip(share * area**0.5, 1, shape.min()))
        top, left = rng.integers(shape - side + 1).tolist()
        scrap = image.crop((left, top, left + side, top + side)).rotate(
            90 * int(rng.integers(1, 4))
        )
        shaded = np.asarray(scrap) * rng.uniform(0.3, 1) + rng.uniform(-60, 110)
        top, left = np.rint(rng.uniform(first, last) - side / 2).astype(int).tolist()
        scrap = Image.fromarray(shaded.clip(0, 255).astype(np.uint8))
        result.paste(scrap, (left, top), _outline(side, rng))
        covered += side**2
    return np.asarray(result, np.float32) / 255


def _outline(side: int, rng: np.random.Generator) -> Image.Image:
    """An upright rectangle, an ellipse or a polygon, with smooth edges."""
    mask = Image.new("L", (2 * side, 2 * side))
    draw, kind = ImageDraw.Draw(mask), rng.integers(3)
    if kind < 2:
        half = side * rng.permutation([1, rng.uniform(0.1, 1)])
        (draw.rectangle, draw.ellipse)[kind]([*(side - half), *(side + half)], 255)
    else:
        corners = side * np.exp(1j * np.sort(rng.uniform(0, 2 * np.pi, rng.integers(3, 7))))
        draw.polygon([(side + corner.real, side + corner.imag) for corner in corners], 255)
    return mask.reduce(2)
