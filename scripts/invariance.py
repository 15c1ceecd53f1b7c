"""Test on faces that are rescaled or turned, and compare the ways of coping with that.

The background images get the same treatment as the faces.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from photographs import Half, read_half

import cmodel_jax as cm
from cmodel_jax.methods.shape_space import in_shape_space
from cmodel_jax.vision.poses import Pose

ANGLES = 24
CHANGES: dict[str, Callable[[np.random.Generator], Pose]] = {
    "as they are": lambda rng: Pose(),
    "rescaled": lambda rng: Pose(0, rng.uniform(0.6, 1.6)),
    "turned": lambda rng: Pose(rng.uniform(0, 2 * np.pi)),
}


def report(label: str, recognizer: Any, test: Half, changes: Any = CHANGES, **search: Any) -> None:
    for name in changes:
        rng = np.random.default_rng(0)
        sides = [
            [CHANGES[name](rng).applied(image).clip(0, 1) for image in side]
            for side in (test.images, test.background)
        ]
        start = time.perf_counter()
        positive, negative = (recognizer.score(side, **search) for side in sides)
        each = 1e3 * (time.perf_counter() - start) / sum(map(len, sides))
        print(
            f"{label}, {name}: {cm.metrics.roc(positive, negative).equal_error_rate:.1%}; at 0.5,"
            f" {np.mean(positive <= 0):.1%} missed and {np.mean(negative > 0):.1%} false alarms;"
            f" {each:.0f} ms an image",
            flush=True,
        )


def searched(learn: Callable[..., Any], test: Half, method: str) -> None:
    recognizer = learn(method=method)
    report(method, recognizer, test)
    report(f"{method} at {ANGLES} angles", recognizer, test, ["turned"], angles=ANGLES)


def oriented(learn: Callable[..., Any], test: Half) -> None:
    recognizer = learn(method="star", detectors="harris", oriented=True)
    report("star of oriented corners", recognizer, test)


def weber(learn: Callable[..., Any], train: Half, test: Half) -> None:
    """With five parts, in figure space and in shape space."""
    recognizer = learn(method="weber", parts=5, max_side=360)
    report("weber", recognizer, test)
    for approach in "A1", "A2", "A3":
        soft = in_shape_space(recognizer, approach, train.images, train.background)
        label = f"weber {approach}, weight {soft.weight:.3f}"
        report(label, soft, test, CHANGES if approach == "A1" else ["as they are"])


def main() -> None:
    ways = ["scale-invariant", "star", "oriented", "weber"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds faces/ and background/")
    parser.add_argument("--ways", nargs="+", choices=ways, default=ways)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    train, test = (read_half(arguments.data, "faces", half, False) for half in ("train", "test"))

    def learn(**options: Any) -> Any:
        start = time.perf_counter()
        recognizer = cm.learn(train.images, train.background, seed=arguments.seed, **options)
        print(f"{options}: learned in {time.perf_counter() - start:.0f} s", flush=True)
        return recognizer

    for way in arguments.ways:
        if way == "oriented":
            oriented(learn, test)
        elif way == "weber":
            weber(learn, train, test)
        else:
            searched(learn, test, way)


if __name__ == "__main__":
    main()
