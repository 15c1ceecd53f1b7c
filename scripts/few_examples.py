"""Learning from 3, 5 and 10 scenes: maximum likelihood against the posterior predictive.

The error is the equal error rate on new scenes. The prior is the default, or is fitted to the
models of other classes.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import cmodel_jax as cm
from cmodel_jax.learning.trials import clutter_of
from cmodel_jax.model.data import data_without_plan, lay_out
from cmodel_jax.vision.images import list_images, read_image

SIZES, EXTENT = (3, 5, 10), (147.0, 223.0)
OTHER_SETS = ("cars-parked", "cars-road", "motorbikes", "airplanes")


class Task(NamedTuple):
    reference: cm.Constellation  # the true model, or one learned from up to 100 training images
    train: cm.Scenes
    test: Any  # scenes, or their plan
    has_object: np.ndarray  # of the test scenes
    held: dict[str, Any]  # parameters that every learner is told


def random_class(rng: np.random.Generator, parts: int = 4) -> cm.Constellation:
    axes, _ = np.linalg.qr(rng.normal(size=(2 * parts, 2 * parts)))
    std = 4 * rng.lognormal(0, 0.3) * rng.uniform(0.5, 1.5, 2 * parts)
    values = rng.uniform(-30, 30, (parts, 2)), (axes * std**2) @ axes.T
    others = rng.uniform(0.7, 0.95, parts), rng.uniform(2, 4, parts)
    return cm.Constellation.create(range(parts), *values, *others)


def synthetic(draws: int, seed: int) -> tuple[cm.bayes.Priors, Iterator[Task]]:
    """A new class for each draw. The prior is from ten others, each fitted to 200 scenes."""
    rng = np.random.default_rng(seed)

    def sample(model: cm.Constellation, n: int, with_object: Any = True) -> cm.Scenes:
        return model.sample(jax.random.key(rng.integers(2**31)), n, EXTENT, with_object)[0]

    def task() -> Task:
        truth, has_object = random_class(rng), np.arange(400) < 200
        return Task(truth, sample(truth, 10), sample(truth, 400, has_object), has_object, {})

    others = [cm.fit(sample(random_class(rng), 200), range(4)).model for _ in range(10)]
    tasks = [task() for _ in range(draws)]
    layout = lay_out([each.test for each in tasks], tuple(range(4)))  # to compile once
    planned = (each._replace(test=each.reference.plan(each.test, layout=layout)) for each in tasks)
    return cm.bayes.priors_from_models(others, np.prod(EXTENT)), planned


def photographs(
    recognizer: Callable[[str], cm.Recognizer], data: Path, name: str, draws: int, seed: int
) -> Iterator[Task]:
    """The parts' detectors come from the reference, and the clutter from the background.

    Shape, presence and the parts' responses are learned from the few.
    """
    rng, own = np.random.default_rng(seed), recognizer(name)

    def detect(folder: Path) -> cm.Scenes:
        images = (read_image(file, own.max_side).pixels for file in list_images(folder))
        return cm.Scenes.concatenate([own.detector(image) for image in images])

    train, background = detect(data / name / "train"), detect(data / "background/train")
    test = [detect(data / folder / "test") for folder in (name, "background")]
    clutter, attributes = clutter_of(own.model, data_without_plan(background, own.model.part_types))
    held = {"clutter_mean": attributes.clutter_mean, "clutter_std": attributes.clutter_std}
    held["clutter"] = clutter.counts * train.extent.prod(1).mean() / np.exp(clutter.log_area)
    has_object, test = np.repeat([True, False], list(map(len, test))), cm.Scenes.concatenate(test)
    for _ in range(draws):
        yield Task(own.model, train[rng.permutation(len(train))[:10]], test, has_object, held)


def errors(task: Task, size: int, priors: cm.bayes.Priors) -> list[float]:
    scenes, types = task.train[:size], task.reference.part_types
    plain, informed = cm.bayes.Priors(**task.held), priors.replace(**task.held)
    settings = {"chains": 1, "warmup": 50, "draws": 150, "max_tree_depth": 6}
    learned = [
        task.reference,
        cm.fit(scenes, types, priors=plain).model,
        cm.bayes.nuts(scenes, types, priors=plain, **settings),
        cm.fit(scenes, types, priors=informed).model,
        cm.bayes.nuts(scenes, types, priors=informed, **settings),
    ]
    scores = (np.asarray(each.log_ratio(task.test, "exact")) for each in learned)
    curves = (cm.metrics.roc(s[task.has_object], s[~task.has_object]) for s in scores)
    return [curve.equal_error_rate for curve in curves]


def report(name: str, priors: cm.bayes.Priors, tasks: Iterator[Task]) -> None:
    found = []
    for task in tasks:
        found.append([errors(task, size, priors) for size in SIZES])
        print(f"{name}: {len(found)} draws", end="\r", file=sys.stderr)
    for size, (best, plain, *others) in zip(SIZES, 100 * np.mean(found, 0), strict=True):
        cells = (f"{error:.1f} ({(plain - error) / (plain - best):.0%})" for error in others)
        print(f"| {name} | {size} | {best:.1f} | {plain:.1f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="holds SET/train and SET/test; else synthetic")
    parser.add_argument("--sets", nargs="+", default=["faces", "leaves"])
    parser.add_argument("--models", type=Path, default=Path(), help="keeps the sets' recognizers")
    parser.add_argument("--draws", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    data, draws, seed = arguments.data, arguments.draws, arguments.seed
    warnings.simplefilter("ignore", cm.ConvergenceWarning)  # the chains are short on purpose

    def recognizer(name: str) -> cm.Recognizer:
        if not (path := arguments.models / f"{name}.npz").exists():
            images = list_images(data / name / "train")[:100]
            cm.learn(images, data / "background/train", method="weber", parts=4).save(path)
        return cm.load(path)

    print("In brackets: the share of maximum likelihood's excess error that is removed.")
    print("| set | scenes | reference | ML | predictive | mode, class prior | predictive, ditto |")
    if data is None:
        report("synthetic", *synthetic(draws, seed))
        return
    priors = cm.bayes.priors_from_models([recognizer(name) for name in OTHER_SETS])
    for name in arguments.sets:
        report(name, priors, photographs(recognizer, data, name, draws, seed))


if __name__ == "__main__":
    main()
