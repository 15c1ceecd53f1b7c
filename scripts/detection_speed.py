"""Time a model's detection beside DINOv2-small's forward pass, on the same images and cores."""

import argparse
import time
from pathlib import Path

import numpy as np

import cmodel_jax as cm
from cmodel_jax.parallel import thread_map
from cmodel_jax.vision.images import list_images, read_image
from cmodel_jax.vision.pyramid import Pyramid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    arguments = parser.parse_args()
    recognizer, network = cm.load(arguments.model), cm.Dinov2()
    files = list_images(arguments.images)[:60]
    images = [read_image(file, recognizer.max_side).pixels for file in files]

    def forward(image: np.ndarray) -> np.ndarray:
        return Pyramid(image, network).level(1.0)

    jobs = {
        "detection, all at once": lambda: recognizer.detect(images),
        "DINOv2, all at once": lambda: list(thread_map(forward, images)),
        "detection, one a call": lambda: [recognizer.detect(image) for image in images],
        "DINOv2, one a call": lambda: [forward(image) for image in images],
    }
    for name, job in jobs.items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
        print(f"{name}: {1e3 * min(seconds) / len(images):.1f} ms an image")


if __name__ == "__main__":
    main()
