"""Learn from each set's training photographs, and measure the error on its test photographs.

A set's name may end in a trial: `faces:alone`, `faces:ten`, `faces:covered` or `faces:mosaic`.
`--exhaustive` also scores a star without its detectors.
"""

import argparse
import csv
import resource
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cmodel_jax as cm
from cmodel_jax.vision.images import list_images, read_image, rescale

SETS = "faces cars-parked leaves cars-road motorbikes airplanes leopards guitars horses"


class Half(NamedTuple):
    images: list[np.ndarray]
    boxes: np.ndarray  # (I, 2, 2), NaN where there is none
    background: list[np.ndarray]


def read_half(data: Path, name: str, half: str, validate: bool) -> Half:
    """With `validate`, the halves are the first 60% of the training files, and the rest."""

    def files(name: str) -> list[Any]:
        if not validate:
            return list_images(data / name / half)
        every = list_images(data / name / "train")
        cut = round(0.6 * len(every))
        return every[:cut] if half == "train" else every[cut:]

    table, own = data / name / "boxes.csv", files(name)
    rows = list(csv.reader(table.read_text().splitlines()))[1:] if table.exists() else []
    known = {Path(file).name: np.reshape(box, (2, 2)).astype(float) for file, *box in rows}
    boxes = np.array([known.get(file.name, np.full((2, 2), np.nan)) for file in own])
    images, background = (
        [read_image(f).pixels for f in each] for each in (own, files("background"))
    )
    return Half(images, boxes, background)


def pick(images: list[np.ndarray], shape: Any, rng: np.random.Generator) -> np.ndarray:
    """A random crop of this shape from a random image, enlarged if it is too small."""
    image = images[rng.integers(len(images))]
    if (factor := np.divide(shape, image.shape).max()) > 1:
        image = rescale(image, 1.01 * factor)
    top, left = rng.integers(np.subtract(image.shape, shape) + 1)
    return image[top : top + shape[0], left : left + shape[1]]


def in_mosaics(half: Half, rng: np.random.Generator) -> Half:
    """Each image at 0.7 to 1.4 of its size, anywhere in four backgrounds of its own size."""

    def paste(image: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        tiles = [[pick(half.background, image.shape, rng) for _ in "ab"] for _ in "ab"]
        mosaic, factor = np.block(tiles), 2 ** rng.uniform(-0.5, 0.5)
        pasted = rescale(image, factor).clip(0, 1)
        top, left = corner = rng.integers(np.subtract(mosaic.shape, pasted.shape) + 1)
        mosaic[top : top + pasted.shape[0], left : left + pasted.shape[1]] = pasted
        return mosaic, factor, corner

    images, factors, corners = zip(*map(paste, half.images), strict=True)
    boxes = half.boxes * np.reshape(factors, (-1, 1, 1)) + np.array(corners)[:, None]
    return Half(list(images), boxes, [paste(image)[0] for image in half.background])


def covered(half: Half, rng: np.random.Generator) -> Half:
    """A right angle about the box's centre, in any direction, is filled with background (9.3)."""

    def cover(image: np.ndarray, centre: np.ndarray) -> np.ndarray:
        angles = np.arctan2(*(np.indices(image.shape) - centre[:, None, None]))
        hidden = (angles + rng.uniform(0, 2 * np.pi)) % (2 * np.pi) < np.pi / 2
        return np.where(hidden, pick(half.background, image.shape, rng), image)

    centres = half.boxes.mean(1)
    background = [cover(image, centres[rng.integers(len(centres))]) for image in half.background]
    return Half(list(map(cover, half.images, centres, strict=True)), half.boxes, background)


def overlap(found: np.ndarray, true: np.ndarray) -> np.ndarray:
    shared = np.minimum(found[:, 1], true[:, 1]) - np.maximum(found[:, 0], true[:, 0])
    both, areas = shared.clip(0).prod(1), sum(np.ptp(b, axis=1).prod(1) for b in (found, true))
    return both / (areas - both)


def measure(trial: str, seed: int, arguments: argparse.Namespace) -> tuple[Any, str]:
    name, _, kind = trial.partition(":")
    rng = np.random.default_rng(seed)
    train, test = (
        read_half(arguments.data, name, h, arguments.validate) for h in ("train", "test")
    )
    if change := {"mosaic": in_mosaics, "covered": covered}.get(kind):
        train, test = change(train, rng), change(test, rng)
    images = train.images
    if kind == "ten":
        images = [images[i] for i in rng.choice(len(images), 10, replace=False)]
    options = {"method": arguments.method, "features": arguments.features, "seed": seed}
    start = time.perf_counter()
    recognizer = cm.learn(images, None if kind == "alone" else train.background, **options)
    seconds = time.perf_counter() - start
    records = recognizer.detect(test.images, top=1)
    positive = np.array([record["score"] for record in records])
    negative = recognizer.score(test.background)
    curve = cm.metrics.roc(positive, negative)
    line = (
        f"{trial}, seed {seed}: equal error {curve.equal_error_rate:.1%}; at 0.5,"
        f" {np.mean(positive <= 0):.1%} missed and {np.mean(negative > 0):.1%} false alarms"
    )
    if np.isfinite(test.boxes).all():
        boxes = [
            record["objects"][0]["box"] if record["objects"] else [0] * 4 for record in records
        ]
        line += (
            f"; IoU 0.5 on {np.mean(overlap(np.reshape(boxes, (-1, 2, 2)), test.boxes) >= 0.5):.0%}"
        )
    if trials := getattr(recognizer, "trials", None):
        line += f"; chose {' + '.join(trials[0][0])}"
    if arguments.exhaustive:
        scores = map(recognizer.exhaustive.score, (test.images, test.background))
        line += f"; exhaustive {cm.metrics.roc(*scores).equal_error_rate:.1%}"
    if arguments.crops:
        sizes = rng.uniform(0.5, 1, (len(negative), 2))
        crops = [
            pick([b], (s * b.shape).astype(int), rng)
            for b, s in zip(test.background, sizes, strict=True)
        ]
        line += f"; {np.mean(recognizer.score(crops) > 0):.1%} false alarms when cropped"
    if arguments.pictures:
        worst = [test.images[i] for i in np.argsort(positive)[:12]]
        worst += [test.background[i] for i in np.argsort(-negative)[:6]]
        sheet = cm.plot.contact_sheet(recognizer, worst + test.images[:: len(positive) // 6][:6])
        cm.plot.save(sheet, arguments.pictures / f"{name}-{kind}{seed}.png")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return recognizer, f"{line}; learned in {seconds:.0f} s; {peak:.1f} GB so far"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds SET/train and SET/test")
    parser.add_argument("--sets", nargs="+", default=SETS.split())
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--method", default="dense")
    parser.add_argument("--features")
    parser.add_argument("--validate", action="store_true", help="leave the test halves unread")
    parser.add_argument("--exhaustive", action="store_true")
    parser.add_argument("--crops", action="store_true", help="also score cropped backgrounds")
    parser.add_argument("--pictures", type=Path, help="a folder for sheets of the worst cases")
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        for trial in arguments.sets:
            print(measure(trial, seed, arguments)[1], flush=True)


if __name__ == "__main__":
    main()
