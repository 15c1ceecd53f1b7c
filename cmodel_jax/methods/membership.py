"""Which images hold the object, judged by how their scores compare with those of clutter."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import rankdata, t

from cmodel_jax.recognizers.report import LEVEL, Report

BACKGROUND, TWINS = "held-out background", "images turned upside down"

_FREEDOM, _ITERATIONS = 4, 40
_LEAST_SCALE = 0.05  # of all the scores' deviation
_LEAST_GAIN = 3.0  # in log likelihood, for a share below 1
_FEWEST_CLUTTER, _FEWEST_KEPT = 5, 3
_LOW_SHARE, _FEWEST_AGAIN = 0.8, 5
_SHUFFLES = 9999
_FEWEST_FOR_NO, _FEWEST_FOR_NEAR_MISS, _NEAR_MISS = 5, 10, 0.1  # images a side, and a p-value
_UPRIGHT_GAIN = 1.5  # deviations: any upright photograph beats its twin a little


def object_probabilities(scores: np.ndarray, clutter: np.ndarray) -> Float[np.ndarray, "I"]:
    """For images of which an unknown share holds the object. Their mean is that share.

    The scores are a mixture of two Student's t distributions, one of which `clutter` follows too.
    All are 1 unless that fits clearly better than a share of 1.
    """
    everywhere = np.ones(len(scores))
    if len(clutter) < _FEWEST_CLUTTER or (scores > np.quantile(clutter, 0.9)).sum() < _FEWEST_KEPT:
        return everywhere
    every = np.append(scores, clutter).astype(float)
    least = _LEAST_SCALE * every.std() + 1e-9

    def fitted(start: np.ndarray) -> tuple[float, np.ndarray]:
        """EM, for the log likelihood and the probabilities."""
        owned = np.append(start, np.zeros(len(clutter)))
        trust = np.ones((2, len(every)))
        for _ in range(_ITERATIONS):
            shares = np.array([1 - owned, owned])
            centres = np.average([every] * 2, 1, shares * trust + 1e-12)[:, None]
            squares = np.average(trust * (every - centres) ** 2, 1, shares + 1e-12)
            scales = np.sqrt(squares[:, None] + least**2)
            trust = (_FREEDOM + 1) / (_FREEDOM + ((every - centres) / scales) ** 2)
            share = owned[: len(scores)].mean()
            weights = np.array([[1 - share], [share]])
            # Beyond the two centres, the tails must not turn the order of the scores around.
            between = scores.clip(centres[0], max(centres))
            terms = weights * t.pdf(between, _FREEDOM, centres, scales)
            owned[: len(scores)] = terms[1] / terms.sum(0)
        densities = t.pdf(every, _FREEDOM, centres, scales)
        mixed = (weights * densities[:, : len(scores)]).sum(0)
        return np.log(np.append(mixed, densities[0, len(scores) :])).sum(), owned[: len(scores)]

    whole, (partial, owned) = fitted(everywhere)[0], fitted(scores > np.quantile(clutter, 0.9))
    return owned if partial - whole > _LEAST_GAIN else everywhere


def worth_learning(scores: np.ndarray, clutter: np.ndarray) -> Bool[np.ndarray, "I"]:
    """The images that probably hold the object, or all if hardly any do."""
    likely = object_probabilities(scores, clutter) > 0.5
    return likely if likely.sum() >= _FEWEST_KEPT else np.ones(len(scores), bool)


class Attempt[T](NamedTuple):
    learned: T
    scores: Float[np.ndarray, "I"]  # of all the images, by what was learned
    clutter: Float[np.ndarray, "J"]  # and of the held-out background
    tries: int = 1  # that it was the best of


def learn_from_members[T](
    learn: Callable[[np.ndarray], Attempt[T]], kinds: Bool[np.ndarray, "K I"], tested: np.ndarray
) -> tuple[T, Report]:
    """Learn from each kind's images, and again without those that lack the object, if many do."""
    attempt = learn(kinds)
    told = report(attempt.scores, tested, attempt.clutter, BACKGROUND, attempt.tries)
    fewer = kinds & (told.probabilities > 0.5)
    if told.share < _LOW_SHARE and fewer.sum(1).min() >= _FEWEST_AGAIN:
        attempt = learn(fewer)
        probabilities = object_probabilities(attempt.scores, attempt.clutter)
        told = replace(told, probabilities=probabilities.astype(np.float32))
    return attempt.learned, told


def p_value(scores: np.ndarray, clutter: np.ndarray) -> float:
    """The chance of ranks so high if the scores were clutter's.

    Savage's weights favour the top ranks, which suits an object that only some images hold.
    """
    count = len(scores) + len(clutter)
    weights = -np.log1p(-rankdata(np.append(scores, clutter)) / (count + 1))
    rng, least = np.random.default_rng(0), weights[: len(scores)].sum() - 1e-9
    shuffles = (rng.permutation(weights)[: len(scores)].sum() for _ in range(_SHUFFLES))
    return float((sum(each >= least for each in shuffles) + 1) / (_SHUFFLES + 1))


def report(
    scores: np.ndarray, tested: np.ndarray, clutter: np.ndarray, against: str, tries: int = 1
) -> Report:
    """`tested` indexes distinct unseen images, which chose the best of so many `tries`."""
    fewest = min(len(tested), len(clutter))
    margin = _UPRIGHT_GAIN * clutter.std() if against == TWINS else 0
    raw = p_value(scores[tested], clutter + margin) if fewest else 1.0
    corrected = min(raw * tries, 1.0)
    is_refuted = corrected > LEVEL and fewest >= (
        _FEWEST_FOR_NEAR_MISS if raw <= _NEAR_MISS else _FEWEST_FOR_NO
    )
    chance = corrected if is_refuted or corrected <= LEVEL else None
    probabilities = np.zeros(len(scores)) if is_refuted else object_probabilities(scores, clutter)
    return Report(probabilities.astype(np.float32), chance, len(tested), against)
