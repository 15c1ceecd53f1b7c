"""Images that stand in for those of the thesis's sets that cannot be had."""

from pathlib import Path

import numpy as np
from matplotlib import font_manager
from photographs import Half, pick
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import map_coordinates

from cmodel_jax.vision.images import list_images, read_image, rescale

OTHER_LETTERS = "TTTAAAOOOIIINNNSSHHRRDDLLCUMWFGYPBVK"  # about as common as in English
_PITCH, _FINER = (18, 14), 4  # of rows and columns in pixels; letters are drawn finer, and shrunk
_SCENE, _HEAD = (147, 223), (100, 76)


def letters(count: int, rng: np.random.Generator) -> Half:
    """Fifteen capitals with an E, or without. Each has its own size, slant and place."""
    file = font_manager.findfont("DejaVu Sans")
    fonts = [ImageFont.truetype(file, _FINER * size) for size in (13, 14, 15)]

    def window(with_e: bool) -> np.ndarray:
        text = rng.choice(list(OTHER_LETTERS), (3, 5))
        if with_e:
            text.flat[rng.integers(text.size)] = "E"
        page = Image.new("L", (6 * _FINER * _PITCH[1], 4 * _FINER * _PITCH[0]))
        for (row, column), letter in np.ndenumerate(text):
            glyph = Image.new("L", (20 * _FINER, 20 * _FINER))
            font = fonts[rng.integers(len(fonts))]
            ImageDraw.Draw(glyph).text((10 * _FINER, 10 * _FINER), letter, 255, font, "mm")
            centre = np.multiply((row + 1, column + 1), _PITCH) + rng.normal(0, 0.7, 2)
            top, left = np.rint(_FINER * (centre - 10)).astype(int).tolist()
            page.paste(255, (left, top), glyph.rotate(rng.normal(0, 4), Image.Resampling.BICUBIC))
        paper = 1 - np.asarray(page.reduce(_FINER)) / 255
        return (paper + rng.normal(0, 0.03, paper.shape)).astype(np.float32)

    sides = [[window(with_e) for _ in range(count)] for with_e in (True, False)]
    return Half(sides[0], np.full((count, 2, 2), np.nan), sides[1])


def heads(faces: Half, degrees: list[int], rng: np.random.Generator) -> Half:
    """Each face is wrapped on an ellipsoid, turned by one of `degrees` and pasted on clutter.

    The back of a head repeats the edge of its face's box.
    """
    down, across = np.meshgrid(*(np.linspace(-1, 1, side) for side in _HEAD), indexing="ij")
    radii = np.sqrt(1 - down**2) + 1e-6
    longitude = np.arcsin((across / radii).clip(-1, 1))
    opacity = ((1 - np.hypot(down, across)) * 25).clip(0, 1)

    def turned(image: np.ndarray, box: np.ndarray, angle: float) -> np.ndarray:
        frontal = np.sin((longitude - np.radians(angle)).clip(-np.pi / 2, np.pi / 2)) * radii
        at = box.mean(0) + np.stack([down, frontal], 2) * np.ptp(box, axis=0) / 2
        head = map_coordinates(image, at.transpose(2, 0, 1), order=1, mode="nearest")
        return pasted(head, pick(faces.background, _SCENE, rng), rng, opacity)

    angles = np.resize(degrees, len(faces.images))
    return faces._replace(images=list(map(turned, faces.images, faces.boxes, angles, strict=True)))


def cars_from_the_side(data: Path, rear: Half, half: int, rng: np.random.Generator) -> Half:
    """UIUC's crops, enlarged and pasted on clutter; as are its crops with no car, on half of it."""

    def on(folder: str, grounds: list[np.ndarray]) -> list[np.ndarray]:
        files = np.array_split(list_images(data / "cars-side" / folder), 2)[half]
        crops = (rescale(read_image(file).pixels, 1.8) for file in files)
        return [pasted(crop, ground, rng) for ground, crop in zip(grounds, crops, strict=False)]

    images = on("train", [pick(rear.background, _SCENE, rng) for _ in rear.images])
    return Half(images, rear.boxes, on("background", rear.background[::2]) + rear.background[1::2])


def pasted(
    patch: np.ndarray, ground: np.ndarray, rng: np.random.Generator, opacity: np.ndarray | int = 1
) -> np.ndarray:
    scene = ground.copy()
    top, left = rng.integers(np.subtract(scene.shape, patch.shape) + 1)
    window = scene[top : top + patch.shape[0], left : left + patch.shape[1]]
    window += opacity * (patch - window)
    return scene
