"""Small scenes with a known object in them."""

import numpy as np
from skimage import data
from skimage.feature import hog
from skimage.transform import rescale, resize

OBJECT = rescale(data.camera()[80:200, 170:290] / 255, 0.35, anti_aliasing=True)
OTHER = resize(data.astronaut()[30:190, 140:300, 0], OBJECT.shape)
SIDE = len(OBJECT)


def scene(rng, *corners, shape=(80, 110), thing=OBJECT, dull=False):
    """Reading stretches gravel that is alone, unless a black and a white pixel keep it `dull`."""
    top, left = rng.integers(200, size=2)
    image = 0.3 + 0.4 * data.gravel()[top : top + shape[0], left : left + shape[1]] / 255
    for row, column in corners:
        image[row : row + len(thing), column : column + len(thing)] = thing
    if dull:
        image[0, 0], image[-1, -1] = 0, 1
    return (255 * (image + rng.normal(0, 0.01, shape)).clip(0, 1)).astype(np.uint8)


def inside(recognizer, points, corner, scale=1):
    """Dense parts also watch the outline, and a few of their forty may stray past it."""
    margin, share = {"weber": (5, 1), "dense": (12, 0.9)}[recognizer.method]
    offsets = np.array([p for p in points if p is not None]) / scale - corner
    is_near = ((offsets > -margin) & (offsets < SIDE + margin)).all(1)
    return is_near.mean() >= share and (np.abs(offsets.mean(0) - SIDE / 2) < SIDE / 2).all()


def scenes(rng, count, thing=OBJECT, dull=False):
    """With `thing` anywhere in each, or with nothing."""
    if thing is None:
        return [scene(rng, dull=dull) for _ in range(count)]
    corners = rng.integers((80 - len(thing), 110 - len(thing)), size=(count, 2))
    return [scene(rng, corner, thing=thing, dull=dull) for corner in corners]


def directions(image):
    return hog(image, 9, (8, 8), (1, 1), feature_vector=False)[:, :, 0, 0]
