"""Fit scenes drawn from the four models of the thesis's table 7.2, with `fit`'s defaults."""

import argparse
import time
from dataclasses import replace

import jax
import numpy as np

import cmodel_jax as cm

EXTENT = (10.0, 10.0)
# Part types, mean clutter count per type, presence probability, largest standard deviation.
MODELS = [
    ("ABC", 0.2, 1.0, 0.2),
    ("AAB", 1, 0.6, 1.5),
    ("AABC", 1, 0.6, 1.5),
    ("AABCD", 1.5, 0.8, 1.5),
]


def random_model(
    rng: np.random.Generator, types: str, clutter: float, presence: float, sigma: float
) -> cm.Constellation:
    parts = len(types)
    axes, _ = np.linalg.qr(rng.normal(size=(2 * parts, 2 * parts)))
    cov = (axes * (sigma * rng.uniform(0.3, 1, 2 * parts)) ** 2) @ axes.T
    mean = rng.uniform(2.5, 7.5, (parts, 2))
    return cm.Constellation.create(
        list(types), mean, cov, [presence] * parts, dict.fromkeys(types, clutter)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=200)
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    print("model  least gain  median gain  converged  largest fall  change in mm  seconds")
    for row in MODELS:
        gains, converged, falls, changes, seconds = [], [], [], [], []
        for draw in range(arguments.draws):
            truth = random_model(np.random.default_rng(draw), *row)
            scenes, _ = truth.sample(jax.random.key(draw), arguments.scenes, EXTENT)
            start = time.perf_counter()
            result = cm.fit(scenes, list(row[0]), key=jax.random.key(0))
            seconds.append(time.perf_counter() - start)
            gains.append(float((result.model.log_prob(scenes) - truth.log_prob(scenes)).sum()))
            converged.append(result.converged)
            falls.append(abs(np.diff(result.history).min(initial=0)))
            in_mm = replace(scenes, points=scenes.points * 1000, extent=scenes.extent * 1000)
            again = cm.fit(in_mm, list(row[0]), key=jax.random.key(0)).model
            changes.append(np.abs(again.log_ratio(in_mm) - result.model.log_ratio(scenes)).max())
        print(
            f"{row[0]:5}  {min(gains):10.1f}  {np.median(gains):11.1f}  {np.mean(converged):9.0%}"
            f"  {max(falls):12.1e}  {max(changes):12.1e}  {np.median(seconds):7.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
