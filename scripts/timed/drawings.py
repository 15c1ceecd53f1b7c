"""Any number of distinct images: a house, a cart or a fish, drawn among random shapes."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SHAPE = 148, 223
# Each shape is a gray level, and a polygon's corners or an ellipse's box, as x and y in -1 to 1.
OBJECTS = {
    "house": [
        (200, [-0.7, -0.2, 0.7, -0.2, 0.7, 0.9, -0.7, 0.9]),
        (60, [-0.9, -0.2, 0, -0.9, 0.9, -0.2]),
        (40, [0.1, 0.3, 0.45, 0.3, 0.45, 0.9, 0.1, 0.9]),
        (90, [-0.5, 0.1, -0.15, 0.1, -0.15, 0.45, -0.5, 0.45]),
        (230, [-0.12, -0.6, 0.12, -0.36]),
    ],
    "cart": [
        (170, [-1, -0.1, -0.4, -0.1, -0.2, -0.6, 0.6, -0.6, 1, 0, 1, 0.4, -1, 0.4]),
        (50, [-0.1, -0.45, 0.45, -0.45, 0.6, -0.1, -0.2, -0.1]),
        (20, [-0.8, 0.2, -0.3, 0.7]),
        (20, [0.3, 0.2, 0.8, 0.7]),
        (240, [-0.65, 0.35, -0.45, 0.55]),
        (240, [0.45, 0.35, 0.65, 0.55]),
    ],
    "fish": [
        (70, [0.4, 0, 1, -0.6, 0.85, 0, 1, 0.5]),
        (70, [-0.4, -0.3, 0.1, -0.9, 0.3, -0.2]),
        (210, [-1, -0.45, 0.6, 0.5]),
        (30, [-0.75, -0.2, -0.55, 0]),
        (110, [-0.2, 0, 0.2, 0.1, 0, 0.35]),
    ],
}
_FINER = 2


def drawing(kind: str | None, shape: tuple[int, int], rng: np.random.Generator) -> Image.Image:
    size = _FINER * np.array(shape[::-1])
    image = Image.new("L", size.tolist(), 128)
    pen = ImageDraw.Draw(image)

    def draw(gray: float, points: np.ndarray) -> None:
        if len(points) == 2:
            pen.ellipse(np.sort(points, 0).ravel().tolist(), int(gray))
        else:
            pen.polygon(points.ravel().tolist(), int(gray))

    for radius in np.geomspace(0.5, 0.03, 120) * size.min():
        corners = rng.normal(0, radius, (rng.integers(2, 5), 2))
        draw(rng.integers(256), rng.uniform(0, size) + corners)
    if kind:
        radii = size.min() * rng.uniform(0.28, 0.36) * rng.uniform(0.92, 1.08, 2)
        centre = rng.uniform(radii, size - radii)
        for gray, outline in OBJECTS[kind]:
            points = np.reshape(outline, (-1, 2)) + rng.normal(0, 0.02, (len(outline) // 2, 2))
            draw(np.clip(gray + rng.normal(0, 15), 0, 255), centre + radii * points)
    return image.reduce(_FINER)


def folder(root: Path, kinds: str, count: int, seed: int = 0, varied: bool = False) -> Path:
    """JPEG files that show each of `kinds` in turn, such as "house+clutter". They are made once.

    If `varied`, no two have one size: each side is 0.5 to 1.5 of the usual one.
    """
    path = root / f"{kinds}-{count}-{seed}{'-varied' * varied}"
    if not path.exists():
        draft, names = path.with_suffix(".draft"), kinds.split("+")
        draft.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng([seed, *kinds.encode()])
        places = rng.choice(np.prod(SHAPE), count, replace=False)
        shapes = np.transpose(np.unravel_index(places, SHAPE)) + np.floor_divide(SHAPE, 2)
        for i, shape in enumerate(shapes if varied else [SHAPE] * count):
            kind = names[i % len(names)]
            drawing(kind if kind != "clutter" else None, shape, rng).save(draft / f"{i:05}.jpg")
        draft.rename(path)
    return path
