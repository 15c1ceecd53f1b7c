"""Correlating a vocabulary, beside OpenCV and scikit-image."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from cmodel_jax.parallel import thread_map
from timed.drawings import SHAPE, drawing

TEMPLATES, SIDE, IMAGES, ROUNDS = 100, 11, 4, 5


def correlation() -> None:
    import cv2
    from skimage.feature import match_template

    from cmodel_jax.vision.correlation import correlate

    rng = np.random.default_rng(0)
    templates = rng.random((TEMPLATES, SIDE, SIDE), np.float32)
    ways: dict[str, Callable[[np.ndarray], Any]] = {
        "ours": lambda image: correlate(image, templates),
        "OpenCV": lambda i: [cv2.matchTemplate(i, t, cv2.TM_CCOEFF_NORMED) for t in templates],
        "scikit-image": lambda image: [match_template(image, t) for t in templates],
    }
    print(f"| image | images at a time | ours, ms | x {' | x '.join([*ways][1:])} |")
    for shape, count in (SHAPE, IMAGES), ((468, 705), 2):
        pictures = [np.asarray(drawing("house", shape, rng)) / 255 for _ in range(count)]
        images = [np.float32(each + rng.normal(0, 0.1, shape)) for each in pictures]
        theirs = np.dstack(ways["OpenCV"](images[0]))
        np.testing.assert_allclose(ways["ours"](images[0]), theirs, atol=0.01)
        for name, mapper in ("one", map), ("two", lambda f, each: thread_map(f, each, alone=0)):
            seconds = np.zeros((ROUNDS if shape == SHAPE else 2, len(ways)))
            for turn, k in np.ndindex(seconds.shape):
                start = time.perf_counter()
                list(mapper([*ways.values()][k], images))
                seconds[turn, k] = (time.perf_counter() - start) / count
            ours, *others = seconds.min(0)
            ratios = " | ".join(f"{other / ours:.1f}" for other in others)
            print(f"| {shape[0]} x {shape[1]} | {name} | {1e3 * ours:.1f} | {ratios} |", flush=True)
