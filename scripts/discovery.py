"""Measure mixtures, discovery, an unknown share, several objects, outlines and clutter counts."""

import argparse
import csv
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from photographs import pick, read_half
from skimage.transform import resize
from sklearn.metrics import adjusted_rand_score

import cmodel_jax as cm
from cmodel_jax.model.data import data_without_plan
from cmodel_jax.vision.detector import TemplateDetector
from cmodel_jax.vision.forstner import forstner_points
from cmodel_jax.vision.images import list_images, read_image
from cmodel_jax.vision.vocabulary import cluster_patches, patches_at

CATEGORIES = ("faces", "motorbikes", "cars-parked")


class Run(NamedTuple):
    data: Path
    seed: int
    half: str  # that is scored: "train" leaves the test halves unread

    def files(self, name: str, half: str = "train") -> list[Any]:
        return list_images(self.data / name / half)

    def table(self, name: str) -> list[list[str]]:
        return list(csv.reader((self.data / name).read_text().splitlines()))[1:]

    def learn(self, name: str, **options: Any) -> Any:
        return cm.learn(self.files(name), self.files("background"), seed=self.seed, **options)


def synthetic(run: Run) -> str:
    """Three components of three parts, among six points of clutter, in 600 scenes."""
    rng, weights, lines = np.random.default_rng(run.seed), [0.5, 0.3, 0.2], []
    means = rng.uniform(-8, 8, (3, 3, 2))
    each = [cm.Constellation.create([0, 1, 2], m, [0.25] * 6, [0.9] * 3, [2] * 3) for m in means]
    for held in 0.3, 0.6:
        scenes, _ = cm.Mixture(each, weights, held).sample(jax.random.key(run.seed), 600, (50, 50))
        model = cm.fit(scenes, [0, 1, 2], components="auto", share="learn").model
        found = np.array([own.shape.mean for own in model.components])
        gaps = np.abs(found[:, None] - (means - means.mean(1, keepdims=True))).max((2, 3))
        lines.append(
            f"share {model.share:.3f} for {held}, {len(found)} components, means within"
            f" {gaps.min(0).max():.2f} and weights within"
            f" {np.abs(model.weights[gaps.argmin(0)] - np.array(weights)).max():.2f}"
        )
    return "; ".join(lines)


def species(run: Run) -> str:
    files, known = run.files("leaves", run.half), dict(run.table("leaves/species.csv"))  # type: ignore[arg-type]
    truth = [known[f"{run.half}/{file.name}"] for file in files]
    assigned = run.learn("leaves", components=3).assign(files)
    best = adjusted_rand_score(truth, assigned.responsibilities.argmax(1))
    return (
        f"adjusted Rand index {best:.2f}; {adjusted_rand_score(truth, assigned.component):.2f}"
        f" with the {np.sum(assigned.component < 0)} undecided as a group of their own"
    )


def categories(run: Run) -> str:
    rng = np.random.default_rng(run.seed)
    files = [
        file
        for name in (*CATEGORIES, "background")
        for file in rng.choice(run.files(name, run.half), 60, replace=False)
    ]
    return _discovered(list(rng.permutation(files)), run.seed)


def nothing(run: Run) -> str:
    files = run.files("background", run.half)
    halves, alone = (cm.learn(files[::2], other, seed=run.seed) for other in (files[1::2], None))
    return (
        f"{_discovered(files, run.seed)}; half against half: {halves.report.verdict}"
        f" Half alone: {alone.report.verdict}"
    )


def _discovered(files: list[Any], seed: int) -> str:
    found = cm.discover(files, seed=seed)

    def origins(images: Any) -> dict[str, int]:
        return dict(Counter(file.parents[1].name for file in images).most_common())

    each = [origins(category.images) for category in found.categories]
    return f"categories {each}; left out {origins(found.left_out)}"


def share(run: Run) -> str:
    """The mixed-in images are half of the training background, and the rest are the negatives."""
    train, test = (read_half(run.data, "faces", h, run.half == "train") for h in ("train", "test"))
    rng = np.random.default_rng(run.seed)
    mixed_in, negatives = np.array_split(rng.permutation(len(train.background)), 2)
    faces = [train.images[i] for i in rng.permutation(len(train.images))[: len(mixed_in)]]
    lines = []
    for images in faces, faces + [train.background[i] for i in mixed_in]:
        recognizer = cm.learn(images, [train.background[i] for i in negatives], seed=run.seed)
        curve = cm.metrics.roc(*map(recognizer.score, (test.images, test.background)))
        wrong = len(set(recognizer.report.members) ^ set(range(len(faces))))
        lines.append(
            f"{len(images)} images: equal error {curve.equal_error_rate:.1%},"
            f" share {recognizer.report.share:.2f}, {wrong} misjudged"
        )
    return "; ".join(lines)


def cars(run: Run) -> str:
    crops, clutter = run.files("cars-side"), run.files("cars-side", "background")
    if run.half == "test":
        scenes, rows = run.files("cars-side", "test"), run.table("cars-side/boxes.csv")
        truth = [[box for file, *box in rows if Path(file).name == s.name] for s in scenes]
    else:
        scenes, truth = _streets(crops[400:], clutter[350:], np.random.default_rng(0))
        crops, clutter = crops[:400], clutter[:350]
    records = cm.learn(crops, clutter, seed=run.seed).detect(scenes, top=6)
    scored, total = [], sum(map(len, truth))
    for record, boxes in zip(records, truth, strict=True):
        left = list(np.array(boxes, float).reshape(-1, 2, 2))
        for found in record["objects"]:
            centre = np.reshape(found["box"], (2, 2)).mean(0)
            gaps = [np.hypot(*(4 * (centre - box.mean(0)) / np.ptp(box, axis=0))) for box in left]
            scored.append((found["score"], min(gaps, default=np.inf) <= 1))
            if scored[-1][1]:
                del left[np.argmin(gaps)]
    score, right = np.array(sorted(scored, reverse=True)).T
    counted = [sum(found["score"] > 0 for found in record["objects"]) for record in records]
    return (
        f"recall equals precision at {right[:total].mean():.1%}; at 0.5, recall"
        f" {right[score > 0].sum() / total:.1%} and precision {right[score > 0].mean():.1%},"
        f" and the count is right in {np.mean(np.equal(counted, [*map(len, truth)])):.0%}"
    )


def _streets(crops: list[Any], clutter: list[Any], rng: np.random.Generator) -> tuple[list, list]:
    """Scenes for validation: one or two of the crops, on a patchwork of background crops."""
    tiles, scenes, truth = [read_image(file).pixels for file in clutter], [], []
    for own in np.array_split(rng.permutation(len(crops)), 3 * len(crops) // 4):
        scene = np.block([[tiles[i] for i in row] for row in rng.integers(len(tiles), size=(3, 3))])
        top, left, boxes = rng.integers(80), rng.integers(90), []
        for i in own:
            scene[top : top + 40, left : left + 100] = read_image(crops[i]).pixels
            boxes.append([top, left, top + 40, left + 100])
            left += rng.integers(90, 110)
        scenes.append(scene)
        truth.append(boxes)
    return scenes, truth


def outlines(run: Run) -> str:
    """Only the test half has masks. The fixed mask is their mean, at the best threshold."""
    test, rng = read_half(run.data, "horses", "test", False), np.random.default_rng(run.seed)
    masks = [read_image(file).pixels > 0.5 for file in run.files("horses", "masks")]
    recognizer, lines = run.learn("horses"), []
    for name, (images, truth) in (
        ("as they are", (test.images, masks)),
        (
            "in clutter",
            zip(
                *(_placed(*p, test.background, rng) for p in zip(test.images, masks, strict=True)),
                strict=True,
            ),
        ),
    ):
        own = [_iou(recognizer.mask(image) > 0, m) for image, m in zip(images, truth, strict=True)]
        mean = np.mean([resize(mask.astype(float), (200, 200)) for mask in truth], 0)
        stretched = [resize(mean, mask.shape) for mask in truth]
        fixed = max(
            np.mean([_iou(s > level, mask) for s, mask in zip(stretched, truth, strict=True)])
            for level in np.arange(0.05, 0.7, 0.05)
        )
        lines.append(f"{name}: mean IoU {np.mean(own):.2f}, and {fixed:.2f} for a fixed mask")
    return "; ".join(lines)


def _placed(image: np.ndarray, mask: np.ndarray, clutter: list, rng: Any) -> tuple[Any, Any]:
    """Anywhere in four backgrounds of its own size."""
    scene = np.block([[pick(clutter, image.shape, rng) for _ in "ab"] for _ in "ab"])
    where = tuple(slice(at := rng.integers(side + 1), at + side) for side in image.shape)
    whole = np.zeros(scene.shape, bool)
    scene[where], whole[where] = image, mask
    return scene, whole


def _iou(one: np.ndarray, other: np.ndarray) -> float:
    return float((one & other).sum() / max((one | other).sum(), 1))


def counts(run: Run) -> str:
    """Every peak of 50 templates in each background, with thresholds for 3.5 on average."""
    train, test = (read_half(run.data, "faces", h, run.half == "train") for h in ("train", "test"))
    patches = np.concatenate([patches_at(i, forstner_points(i).points, 11) for i in train.images])
    templates = tuple(cluster_patches(patches, 150, min_members=20, seed=run.seed))[:50]
    every = tuple(range(len(templates)))
    detector = TemplateDetector(
        templates, np.zeros(len(every)), every, 64, None, (0,) * len(every), False, False
    )
    detector = detector.with_thresholds(list(map(detector.peaks, train.background)), 3.5)
    seen, unseen = (cm.Scenes.concatenate(list(map(detector, h.background))) for h in (train, test))
    data, table = data_without_plan(unseen, (0,), len(every)), unseen.counts(len(every))
    poisson, dispersed = (
        float(kind.of(seen).log_prob(data)[: len(unseen)].mean()) / len(every)
        for kind in (cm.PoissonClutter, cm.OverdispersedClutter)
    )
    faces = cm.Scenes.concatenate(list(map(detector, train.images)))
    model = cm.select_parts(
        faces,
        seen,
        3,
        key=jax.random.key(run.seed),
        strategy="forward",
        shortlist=16,
        min_distance=7,
    ).model
    tested = cm.Scenes.concatenate(list(map(detector, test.images)))
    errors = [
        cm.metrics.roc(*map(replace(model, clutter=kind.of(seen)).log_ratio, (tested, unseen)))
        for kind in (cm.PoissonClutter, cm.OverdispersedClutter)
    ]
    return (
        f"variance over mean {np.median(table.var(0) / table.mean(0)):.1f}; over-dispersed clutter"
        f" gains {dispersed - poisson:.2f} in log likelihood for each type and image; equal error"
        f" {errors[0].equal_error_rate:.1%} with Poisson, {errors[1].equal_error_rate:.1%} with it"
    )


TRIALS = {
    f.__name__: f for f in (synthetic, species, categories, nothing, share, cars, outlines, counts)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds SET/train and SET/test")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validate", action="store_true", help="leave the test halves unread")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for name in arguments.trials:
            start = time.perf_counter()
            line = TRIALS[name](
                Run(arguments.data, seed, "train" if arguments.validate else "test")
            )
            print(f"{name}, seed {seed}: {line}; {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
