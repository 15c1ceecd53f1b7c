"""Each feature as a call in Python and, if it has one, as a command."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cmodel_jax as cm
from timed.drawings import folder

EVERYTHING = "house+cart+fish+clutter"
EXTENT = 100, 100


class Ready(NamedTuple):
    call: Callable[[], Any]
    command: list[Any] | None = None


class Job(NamedTuple):
    """`prepare` takes the folder of inputs and a size. It is not timed."""

    prepare: Callable[[Path, int], Ready]
    unit: str
    small: int
    usual: int


def training(root: Path, count: int) -> tuple[Path, Path]:
    return folder(root, "house", count), folder(root, "clutter", count)


def model_file(root: Path, method: str = "dense") -> Path:
    if not (path := root / f"{method}.npz").exists():
        cm.learn(*training(root, 40), method=method, **OPTIONS[method]).save(path)
    return path


OPTIONS: dict[str, dict[str, int]] = {
    "dense": {},
    "weber": {"parts": 3},
    "scale-invariant": {},
    "star": {},
}


def learn(method: str, root: Path, count: int) -> Ready:
    images, background = training(root, count)
    options, output = OPTIONS[method] | {"method": method}, root / f"{method}.npz"
    output = root / "output.npz" if output.exists() else output
    flags = [f"--{name}={value}" for name, value in options.items()]
    return Ready(
        lambda: cm.learn(images, background, **options).save(output),
        ["learn", images, "--background", background, "-o", output, *flags],
    )


def detect(method: str, root: Path, count: int, varied: bool = False) -> Ready:
    model, images = model_file(root, method), folder(root, EVERYTHING, count, 1, varied)
    load = functools.cache(lambda: cm.load(model))
    return Ready(lambda: sum(1 for _ in load().iter_detect(images)), ["detect", model, images])


def masks(root: Path, count: int) -> Ready:
    model, images = model_file(root), folder(root, "house", count, 1)
    load = functools.cache(lambda: cm.load(model))
    return Ready(
        lambda: sum(load().mask(each["file"], each).any() for each in load().iter_detect(images)),
        ["detect", model, images, "--masks", root / "output"],
    )


def evaluate(root: Path, count: int) -> Ready:
    model, sides = model_file(root), [folder(root, k, count // 2, 1) for k in ("house", "clutter")]
    load = functools.cache(lambda: cm.load(model))
    return Ready(
        lambda: cm.metrics.roc(*map(load().score, sides)),
        ["evaluate", model, sides[0], "--background", sides[1]],
    )


def discover(root: Path, count: int) -> Ready:
    images = folder(root, "house+clutter", count, 1)
    return Ready(lambda: cm.discover(images), ["discover", images, "-o", root / "output"])


def merge(root: Path, count: int) -> Ready:
    models, output = [model_file(root)] * count, root / "output.npz"
    return Ready(
        lambda: cm.merge(map(cm.load, models)).save(output), ["merge", *models, "-o", output]
    )


def show(root: Path, count: int) -> Ready:
    model, output = root / f"merged-{count}.npz", root / "output.png"
    if not model.exists():
        cm.merge([cm.load(model_file(root))] * count).save(model)
    return Ready(
        lambda: cm.plot.save(cm.plot.summary(cm.load(model)), output), ["show", model, "-o", output]
    )


def on_points(
    call: Callable[..., Any], types: list[int], clutter: float = 4.0
) -> Callable[[Path, int], Ready]:
    """`call` takes a random model, scenes drawn from it, and as many of its clutter."""

    def prepare(root: Path, count: int) -> Ready:
        import jax

        parts, keys = len(types), jax.random.split(jax.random.key(9))
        mean = np.random.default_rng(9).uniform(0, 40, (parts, 2))
        counts = [clutter] * (max(types) + 1)
        model = cm.Constellation.create(types, mean, [1.5] * 2 * parts, [0.85] * parts, counts)
        scenes, _ = model.sample(keys[0], count, EXTENT)
        background, _ = model.sample(keys[1], count, EXTENT, with_object=False)
        # Scenes keep their plan, so each call gets a copy.
        return Ready(lambda: jax.block_until_ready(call(model, scenes[:], background[:], keys[0])))

    return prepare


def motifs(root: Path, count: int) -> Ready:
    sizes = {"spikes": count, "instances": count // 300, "seconds": count / 100}
    recording = cm.datasets.spike_sequences(9, **sizes).scenes
    return Ready(lambda: cm.fit(recording.windows(0.2), "auto").model.find(recording))


FOUR, TEN, SPARSE = [0, 0, 1, 2], [*range(10)], [3, 11, 17]
POINTS = {
    "log-ratio": (lambda m, s, *_: m.log_ratio(s), FOUR, 100, 10_000),
    "infer": (lambda m, s, *_: m.infer(s), FOUR, 100, 10_000),
    "find": (lambda m, s, *_: m.find(s), FOUR, 100, 1000),
    "search": (lambda m, s, *_: m.log_ratio(s, "pruned"), TEN, 100, 1000),
    "fit": (lambda _, s, *__: cm.fit(s, FOUR), FOUR, 50, 400),
    "mixture": (lambda _, s, *__: cm.fit(s, FOUR[1:], components=2), FOUR[1:], 50, 400),
    "select-parts": (lambda _, s, b, key: cm.select_parts(s, b, 3, key=key), SPARSE, 50, 200),
    "nuts": (lambda _, s, __, key: cm.bayes.nuts(s, FOUR[1:], key=key), FOUR[1:], 20, 50),
    "svi": (lambda _, s, __, key: cm.bayes.svi(s, FOUR[1:], key=key), FOUR[1:], 20, 200),
}
JOBS = {
    **{
        f"learn-{method}": Job(functools.partial(learn, method), "images a side", 40, usual)
        for method, usual in zip(OPTIONS, (400, 100, 100, 100), strict=True)
    },
    **{
        f"detect-{method}": Job(functools.partial(detect, method), "images", 1, usual)
        for method, usual in zip(OPTIONS, (1000, 100, 100, 100), strict=True)
    },
    **{
        f"{name}-{method}": Job(
            functools.partial(detect, method, varied=varied), "images", 200, 200
        )
        for method in OPTIONS
        for name, varied in (("one-size", False), ("many-sizes", True))
    },
    "masks": Job(masks, "images", 1, 50),
    "evaluate": Job(evaluate, "images", 20, 200),
    "discover": Job(discover, "images", 60, 120),
    "merge": Job(merge, "models", 2, 2),
    "show": Job(show, "models", 1, 2),
    **{
        name: Job(on_points(call, types), "scenes", *sizes)
        for name, (call, types, *sizes) in POINTS.items()
    },
    "motifs": Job(motifs, "points", 20_000, 100_000),
}
