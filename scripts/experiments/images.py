"""Chapter 9 and figure 7.4, by Weber's method with the thesis's one size of patch and of image.

Unless a row says hard, points keep their responses as in 9.7, which the thesis's learning did not.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from photographs import Half, covered, read_half
from scipy.stats import spearmanr

import cmodel_jax as cm
from cmodel_jax.learning.trials import Trials
from cmodel_jax.methods.shape_space import in_shape_space
from cmodel_jax.metrics import Roc
from experiments import Row, stand_ins

IMAGES = 100  # of each side, in training
SETTINGS = {"method": "weber", "scales": (1,), "patch_sizes": (11,)}
ANGLES = [*range(-15, 106, 15)]
CHOICES, SHORTLIST = 60, 16  # for figure 7.4


class Result(NamedTuple):
    recognizer: Any
    train: Roc
    test: Roc

    @property
    def errors(self) -> str:
        return f"{self.train.equal_error_rate:.0%} / {self.test.equal_error_rate:.0%}"


@functools.cache
def halves(data: Path, name: str) -> tuple[Half, ...]:
    """For training and for testing. Heads are named with their angles: "heads 0 15"."""
    rng = np.random.default_rng(0)
    if name == "letter E":
        return stand_ins.letters(IMAGES, rng), stand_ins.letters(3 * IMAGES, rng)
    if name == "covered faces":
        return tuple(covered(half, rng) for half in halves(data, "faces"))
    if name.startswith("heads"):
        angles = [*map(int, name.split()[1:])]
        return tuple(stand_ins.heads(half, angles, rng) for half in halves(data, "faces"))
    if name in ("rear", "side", "rear and side"):
        rears = halves(data, "cars")
        sides = [stand_ins.cars_from_the_side(data, own, k, rng) for k, own in enumerate(rears)]
        return tuple(
            side._replace(images=rear.images * ("rear" in name) + side.images * ("side" in name))
            for rear, side in zip(rears, sides, strict=True)
        )
    folder = "cars-parked" if name == "cars" else name
    train, test = (read_half(data, folder, half, False) for half in ("train", "test"))
    own, other = (rng.permutation(len(side))[:IMAGES] for side in (train.images, train.background))
    images, background = [train.images[i] for i in own], [train.background[i] for i in other]
    return Half(images, train.boxes[own], background), test


def judged(recognizer: cm.Recognizer, sets: tuple[Half, ...]) -> Result:
    scores = ((recognizer.score(own.images), recognizer.score(own.background)) for own in sets)
    return Result(recognizer, *(cm.metrics.roc(*pair) for pair in scores))


@functools.cache
def learned(data: Path, name: str, parts: int, **changes: Any) -> Result:
    train, test = halves(data, name)
    options = SETTINGS | changes
    return judged(cm.learn(train.images, train.background, parts=parts, **options), (train, test))


def draw_curves(ax: Axes, results: dict[str, Result]) -> None:
    for label, result in results.items():
        ax.plot(result.test.false_alarm_rate, result.test.detection_rate, label=label)
    ax.set(xlabel="false-alarm rate", ylabel="detection rate")
    ax.legend()


def compared(figure: Figure, cases: dict[str, tuple[str, Result]]) -> Iterator[Row]:
    draw_curves(figure.subplots(), {name: result for name, (_, result) in cases.items()})
    return (Row(name, thesis, result.errors) for name, (thesis, result) in cases.items())


def predicted_error(figure: Figure, data: Path) -> Iterator[Row]:
    """Figure 7.4, for random choices among the templates that do best alone, with hard detection.

    Choices with two parts on one spot are left out, as they are in learning.
    """
    detector, rng = learned(data, "faces", 2).recognizer.detector, np.random.default_rng(0)
    detector = replace(detector, chosen=tuple(range(len(detector.vocabulary))), soft=False)
    train, test = halves(data, "faces")
    sides = train.images, test.images, test.background
    sets = [cm.Scenes.concatenate([*map(detector, side)]) for side in sides]
    for ax, parts, claim in zip(figure.subplots(1, 2), (2, 3), ("almost 2", "over 2"), strict=True):
        trials = Trials(*sets, parts, "auc", 2 / 3 * 11, jax.random.key(0))
        singles = trials([(t,) for t in np.unique(sets[0].types).tolist()])
        best = [each.types[0] for each in sorted(singles, key=lambda t: -t.score)[:SHORTLIST]]
        trials.criterion = "e_opt"
        tried = trials([tuple(rng.permutation(best)[:parts].tolist()) for _ in range(CHOICES)])
        tried = [each for each in tried if each.score > 0]
        predicted = np.array([1 - each.score for each in tried])
        errors = np.array([cm.metrics.roc(t.positive, t.negative).equal_error_rate for t in tried])
        ax.plot(predicted, errors, ".")
        ax.axline((0, 0), slope=1, color="gray", linestyle=":")
        ax.set(title=f"{parts} parts", xlabel="E_opt", ylabel="validation error")
        yield Row(f"{parts} parts: error over E_opt", claim, f"{np.median(errors / predicted):.1f}")
        ours = (
            f"rank correlation {spearmanr(predicted, errors).statistic:.2f}; E_opt's choice has"
            f" {errors[predicted.argmin()]:.0%}, the best {errors.min():.0%}"
        )
        yield Row(f"{parts} parts: choosing by E_opt", "a very good model", ours)


def number_of_parts(figure: Figure, data: Path, soft: bool) -> Iterator[Row]:
    thesis = {
        "faces": ["6% / 6%", "4% / 9%", "2% / 6%", "0% / 12%"],
        "cars": ["-", "-", "-", "- / 13%, the best"],
    }
    ax, counts = figure.subplots(), range(2, 6)
    for name, theirs in thesis.items():
        changes = {} if soft else {"soft": False, "high_pass": 4.0 if name == "cars" else None}
        results = [learned(data, name, parts, **changes) for parts in counts]
        ax.plot(counts, [1 - each.train.auc for each in results], ":", label=f"{name}, training")
        ax.plot(counts, [1 - each.test.auc for each in results], "o-", label=f"{name}, test")
        for parts, claim, result in zip(counts, theirs, results, strict=True):
            yield Row(f"{name}, {parts} parts", claim, result.errors)
    ax.set(xlabel="parts", ylabel="1 - area under the ROC curve", xticks=counts)
    ax.legend()


def parts_hard(figure: Figure, data: Path) -> Iterator[Row]:
    """Section 9.2, with hard detection and the cars high-pass filtered, as in the thesis."""
    return number_of_parts(figure, data, soft=False)


def parts_soft(figure: Figure, data: Path) -> Iterator[Row]:
    """Section 9.2, keeping the responses."""
    return number_of_parts(figure, data, soft=True)


def letter(figure: Figure, data: Path) -> Iterator[Row]:
    """Experiment 1c, with four parts, on rendered capitals in place of a cartoon's."""
    with_patches = functools.partial(learned, data, "letter E", 4)
    cases = {
        "5 pixels, hard": ("- / 6%", with_patches(patch_sizes=(5,), soft=False)),
        "5 pixels": ("-", with_patches(patch_sizes=(5,))),
        "11 pixels": ("-", with_patches()),
    }
    return compared(figure, cases)


def occlusion(figure: Figure, data: Path) -> Iterator[Row]:
    """Section 9.3."""
    cases = {
        "whole faces, 4 parts": ("2% / 6%", learned(data, "faces", 4)),
        "a quadrant hidden": ("10% / 18%", learned(data, "covered faces", 4)),
        "and parts of 9 pixels": ("11% / 20%", learned(data, "covered faces", 4, patch_sizes=(9,))),
    }
    return compared(figure, cases)


def several_scales(figure: Figure, data: Path) -> Iterator[Row]:
    """Section 9.4."""
    result = learned(data, "faces", 4, levels=6)
    cases = {
        "faces, 4 parts, one level": ("2% / 6%", learned(data, "faces", 4)),
        "six levels": ("often 0% / 12%", result),
    }
    yield from compared(figure, cases)
    levels = sorted(
        result.recognizer.detector.levels[v] + 1 for v in result.recognizer.detector.chosen
    )
    yield Row("the parts' levels, from 1", "mostly 2", ", ".join(map(str, levels)))


def views(figure: Figure, data: Path) -> Iterator[Row]:
    """Section 9.5, on photographs of faces that are wrapped on ellipsoids and turned."""
    thesis = {(0, 0): "-", (45, 45): "-", (90, 90): "-", (30, 60): "the best", (0, 90): "worse"}
    ax, tests = figure.subplots(), [halves(data, f"heads {angle}")[1] for angle in ANGLES]
    for (first, last), claim in thesis.items():
        recognizer = learned(data, heads(first, last), 3).recognizer
        clutter = recognizer.score(tests[0].background)
        curves = [cm.metrics.roc(recognizer.score(own.images), clutter) for own in tests]
        right = np.array([100 * (1 - curve.equal_error_rate) for curve in curves])
        name = f"trained on {first}" + f" to {last}" * (last > first) + " degrees"
        ax.plot(ANGLES, right, "o-", label=name)
        ours = f"{right.max():.0f}% at {ANGLES[right.argmax()]}; {right[1:-1].mean():.0f}%"
        yield Row(f"{name}: right at best; over 0 to 90", f"about 90%; {claim}", ours)
    ax.set(xlabel="degrees from frontal", ylabel="right, %")
    ax.legend()


def heads(first: int, last: int) -> str:
    return " ".join(["heads", *map(str, range(first, last + 1, 15))])


def mixtures(figure: Figure, data: Path) -> Iterator[Row]:
    """Table 9.1, with three parts a component. Last is the detection rate at no false alarms."""
    thesis = {
        "rear and side": ("17% / 18%; 46%", "12% / 16%; 54%"),
        heads(0, 90): ("14% / 14%; 57%", "13% / 13%; 61%"),
        "leaves": ("8% / 16%; 59%", "8% / 16%; 60%"),
    }
    labels = "cars", "heads", "leaves"
    for ax, label, (name, claims) in zip(
        figure.subplots(1, 3), labels, thesis.items(), strict=True
    ):
        results = {"one": learned(data, name, 3), "two": learned(data, name, 3, components=2)}
        if label == "cars":
            apart = cm.merge(learned(data, own, 3).recognizer for own in ("rear", "side"))
            results["two, learned apart"] = judged(apart, halves(data, name))
            claims += ("- / 24%",)
        draw_curves(ax, results)
        ax.set_title(label)
        for claim, (count, result) in zip(claims, results.items(), strict=True):
            sure = result.test.detection_rate_at_zero_false_alarms
            yield Row(f"{label}, {count}", claim, f"{result.errors}; {sure:.0%}")


def soft_detection(figure: Figure, data: Path) -> Iterator[Row]:
    """Section 9.7, on the faces in place of a video, with the same three learned parts in each."""
    sets, hard = (
        halves(data, "faces"),
        learned(data, "faces", 3, matching="orientation", soft=False),
    )
    results = {"hard": hard} | {
        name: judged(
            in_shape_space(hard.recognizer, name, sets[0].images, sets[0].background), sets
        )
        for name in ("A1", "A3")
    }
    draw_curves(figure.subplots(), results)
    claims = "-", "clearly better, most at few false alarms", "no better than A1"
    for claim, (name, result) in zip(claims, results.items(), strict=True):
        sure = result.test.detection_rate_at_zero_false_alarms
        yield Row(name, claim, f"{result.errors}; {sure:.0%}")
