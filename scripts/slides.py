"""The slides' three comparisons: star against full, more parts and regions, and exhaustive search.

All use Kadir-Brady regions, found once for each set. Errors are equal error rates on the test half.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from photographs import read_half

import cmodel_jax as cm
from cmodel_jax.methods.posed.examples import Examples, Side, gather
from cmodel_jax.methods.posed.recipe import DIMENSIONS, MAX_SIDE, REGIONS, STEPS, Recipe
from cmodel_jax.methods.posed.training import Grower
from cmodel_jax.methods.scale_invariant import joint_from
from cmodel_jax.parallel import thread_map
from cmodel_jax.ragged import ranks
from cmodel_jax.recognizers.regions import Summed

PARTS = 8
# The shape, its parts, and the regions in an image.
MODELS = [
    ("full", PARTS, REGIONS),
    *(("star", parts, REGIONS) for parts in (PARTS, 2, 4, 16)),
    *(("star", PARTS, regions) for regions in (20, 60)),
]


def strongest(scenes: cm.Scenes, count: int) -> cm.Scenes:
    return scenes.where(ranks(scenes.sizes) < count)


def with_regions(examples: Examples, count: int) -> Examples:
    sides = (
        Side(strongest(side.train, count), strongest(side.held, count), side.held_images)
        for side in examples[1:]
    )
    return Examples(replace(examples.detector, count=count), *sides)


def compare(data: Path, name: str, seed: int) -> None:
    train, test = (read_half(data, name, half, False) for half in ("train", "test"))
    recipe = Recipe("star", STEPS, None, np.random.default_rng(seed))
    settings = REGIONS, DIMENSIONS, False, MAX_SIDE
    every = gather(train.images, train.background, ("kadir-brady",), recipe.rng, *settings)
    sides = test.images, test.background
    scenes = [cm.Scenes.concatenate([*thread_map(every.detector, side)]) for side in sides]
    for shape, parts, regions in MODELS:
        examples = with_regions(every, regions)
        start = Grower(examples, recipe.rng).star([0], parts)
        trained = recipe.train(joint_from(start) if shape == "full" else start, examples)
        recognizer = recipe.finish(trained, MAX_SIDE)
        summed, own = Summed(recognizer.model, regions), [strongest(s, regions) for s in scenes]
        began = time.perf_counter()
        error = cm.metrics.roc(*map(summed.log_ratio, own)).equal_error_rate
        each = 1e3 * (time.perf_counter() - began) / sum(map(len, own))
        line = f"{name}, {shape}, {parts} parts, {regions} regions: {error:.1%}, sum {each:.2f} ms"
        if recognizer.exhaustive and (parts, regions) == (PARTS, REGIONS):
            error = cm.metrics.roc(*map(recognizer.exhaustive.score, sides)).equal_error_rate
            line += f"; exhaustive {error:.1%}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds SET/train and SET/test")
    parser.add_argument("--sets", nargs="+", default=["motorbikes", "faces"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for name in arguments.sets:
        compare(arguments.data, name, arguments.seed)


if __name__ == "__main__":
    main()
