"""Measure pruned search, its estimates, learning twenty parts, and the star's growth."""

import argparse
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import cmodel_jax as cm

EXTENT = (147.0, 223.0)
ROUNDING = 2e-4  # of float32, in the exact sum as much as in the bounds


def random_model(
    seed: int, part_types: Sequence[int], clutter: float, sigma: float
) -> cm.Constellation:
    rng, size = np.random.default_rng(seed), 2 * len(part_types)
    axes, _ = np.linalg.qr(rng.normal(size=(size, size)))
    cov = (axes * (sigma * rng.uniform(0.5, 1.5, size)) ** 2) @ axes.T
    mean, counts = rng.uniform(-30, 30, (size // 2, 2)), [clutter] * (max(part_types) + 1)
    return cm.Constellation.create(part_types, mean, cov, [0.8] * (size // 2), counts)


def half_with_object(model: cm.Constellation, seed: int, n: int) -> cm.Scenes:
    return model.sample(jax.random.key(seed), n, EXTENT, with_object=np.arange(n) % 2 == 0)[0]


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(run()), time.perf_counter() - start


def accuracy(seed: int) -> None:
    """Six parts against exact enumeration: by default, and as estimates from 32 samples of 32."""
    print("| types | sigma | certified | largest error | outside bounds | covered | mean ratio |")
    for types in (range(6), [0, 0, 1, 1, 1, 2]):
        for sigma in (0.5, 3, 10, 25):
            model = random_model(seed, types, 12, sigma)
            scenes = half_with_object(model, seed, 300)
            truth = np.asarray(model.log_ratio(scenes, "exact"))
            found = model.evidence(scenes, "pruned")
            guess = model.evidence(scenes, cm.Search(budget=0, lanes=32))
            outside = sum(
                ((truth < e.lower - ROUNDING) | (truth > e.upper + ROUNDING)).sum()
                for e in (found, guess)
            )
            error = (guess.log_ratio - truth)[~guess.certified]
            covered = np.abs(error) <= 1.96 * guess.standard_error[~guess.certified] + 1e-4
            print(
                f"| {''.join('ABCDEF'[t] for t in types)} | {sigma} | {found.certified.mean():.0%}"
                f" | {np.abs(found.log_ratio - truth).max():.4f} | {outside}"
                f" | {covered.mean():.0%} of {len(error)} | {np.exp(error).mean():.3f} |",
                flush=True,
            )


def learn(seed: int) -> None:
    """Twenty parts, 30 candidates a type, 300 scenes."""
    truth = random_model(seed, range(20), 29.2, 3)
    scenes, _ = truth.sample(jax.random.key(seed), 300, EXTENT)
    result, seconds = timed(lambda: cm.fit(scenes, range(20)))
    print(f"learned in {seconds:.0f} s, {len(result.history)} iterations", flush=True)
    new, hypotheses = truth.sample(jax.random.key(seed + 1000), 100, EXTENT)
    for name, model in (("learned", result.model), ("true", truth)):
        (best, _), seconds = timed(lambda model=model: model.locate(new))
        right = (best == hypotheses)[hypotheses >= 0].mean()
        print(
            f"the {name} model names {right:.1%} of the visible parts, in {seconds:.0f} s",
            flush=True,
        )


def score(seed: int) -> None:
    """Twenty parts, 30 candidates a type: what the default method can certify."""
    for sigma in (3, 20):
        model = random_model(seed, range(20), 29.2, sigma)
        for with_object in (True, False):
            scenes, _ = model.sample(jax.random.key(seed), 20, EXTENT, with_object)
            model.evidence(scenes)
            found, seconds = timed(lambda model=model, scenes=scenes: model.evidence(scenes))
            print(
                f"sigma {sigma}, {'objects' if with_object else 'clutter'}: {50 * seconds:.0f} ms a"
                f" scene, {found.certified.mean():.0%} certified, median standard error of the rest"
                f" {np.median(found.standard_error[~found.certified].tolist() or 0):.3f}",
                flush=True,
            )


def star(seed: int) -> None:
    """The time to score as candidates, parts and scenes grow. Memory is the peak so far."""

    def batches(model: cm.Constellation, n: int) -> Iterator[cm.Scenes]:
        return (half_with_object(model, seed + i, min(n, 1000)) for i in range(max(n // 1000, 1)))

    print("| parts | candidates a type | scenes | ms a scene | peak GB |")
    sizes = [(30, 17, 1000), (30, 17, 10_000), (30, 17, 100_000)]
    for parts, candidates, n in [
        *sizes,
        (30, 125, 64),
        (30, 250, 64),
        (15, 500, 64),
        (30, 500, 64),
    ]:
        model = random_model(seed, range(parts), candidates, 3)
        model = replace(model, shape=cm.StarShape(model.shape.mean, np.full((parts, 2), 9.0)))
        model.log_ratio(batches(model, min(n, 1000)))
        seconds = timed(lambda model=model, n=n: model.log_ratio(batches(model, n)))[1]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"| {parts} | {candidates} | {n:,} | {1e3 * seconds / n:.1f} | {peak:.1f} |", flush=True
        )


def main() -> None:
    tasks = {task.__name__: task for task in (accuracy, learn, score, star)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments.seed)


if __name__ == "__main__":
    main()
