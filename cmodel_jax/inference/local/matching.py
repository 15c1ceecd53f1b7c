"""Every pose at which a template fits, in time that follows the number of points."""

import itertools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int
from scipy.special import expit

from cmodel_jax.errors import InputError
from cmodel_jax.inference.local.field import Field
from cmodel_jax.inference.local.template import Matches, Template
from cmodel_jax.ragged import pairs_of

FLOOR = -7.0  # log odds: weaker matches are dropped

_LENIENCE = 1.7, 1.2, 1.0  # while the pose settles
_TOLERANCE = 3.0  # deviations of the distance between two anchors
_CHUNK = 50_000  # poses
_PATTERNS, _UNCOVERED, _MOST_ANCHORS = 2000, 0.003, 16
_MOST_POSES = 300  # for each point


def search(template: Template, field: Field, most: float | None = None) -> Matches:
    """The best first, and no two with one point. It stops after `most` poses, if given."""
    found, tried = [], 0
    for parts, rows in _anchored(template, field):
        found.append(_settled(template, field, parts, rows))
        tried += len(rows)
        if most and tried > most:
            break
        if tried > _MOST_POSES * (len(field.points) + 10_000):
            raise InputError("the motif is too loose for points this dense: it fits anywhere")
    every = Matches(*map(np.concatenate, zip(*found, strict=True)))
    return exclusive(template, every, len(field.points))


def exclusive(template: Template, matches: Matches, points: int) -> Matches:
    """Each point goes to the best match that wants it. The others are scored without it."""
    kept, taken = [matches.at(slice(0))], np.zeros(points + 1, bool)
    while len(matches.scores):
        matches = matches.at(np.argsort(-matches.scores, kind="stable"))
        wants, rank = claims(matches), np.arange(len(matches.scores))
        rows = np.where(wants, matches.rows, -1)
        first = np.full(points + 1, len(rank))
        np.minimum.at(first, rows, rank[:, None])
        wins = ((first[rows] == rank[:, None]) | ~wants).all(1)
        kept.append(matches.at(wins))
        taken[rows[wins]], matches = True, matches.at(~wins)
        matches = template.scored(matches._replace(shares=matches.shares * ~taken[matches.rows]))
        matches = matches.at(matches.scores > FLOOR)
    every = Matches(*map(np.concatenate, zip(*kept, strict=True)))
    return every.at(np.argsort(-every.scores, kind="stable"))


def claims(matches: Matches) -> Bool[np.ndarray, "M F"]:
    return matches.shares >= np.minimum(matches.shares.max(1, keepdims=True), 0.5)


def _settled(template: Template, field: Field, parts: list[int], anchors: np.ndarray) -> Matches:
    rows, shares = (np.zeros((len(anchors), len(template.types)), kind) for kind in (int, float))
    rows[:, parts], shares[:, parts] = anchors, 1
    ones = np.ones(len(rows))
    matches = Matches(ones, ones, rows, shares, ones, ones)
    for step, lenience in enumerate(_LENIENCE):
        matches = template.refitted(field, matches, lenience)
        matches = matches.at(matches.scores > FLOOR)
        if step == 0:
            matches = template.among_crowds(field, matches)
    return matches


def _anchored(template: Template, field: Field) -> Iterator[tuple[list[int], np.ndarray]]:
    """Parts that fix a pose, and rows of points that are as far apart as they are."""

    def span(f: int, g: int) -> tuple[float, float]:
        distance = np.linalg.norm(template.mean[f] - template.mean[g])
        slack = _TOLERANCE * np.hypot(template.std[f], template.std[g])
        return distance - slack, distance + slack

    for parts in _covering(template):
        types, (first, *others) = template.types, parts
        pairs = [field.pairs(types[first], types[f], *span(first, f)) for f in others]
        rows = pairs[0].T if pairs else field.of_type(types[first])[0][:, None]
        fan = (
            1 + len(pairs[1][0]) // max(len(field.of_type(types[first])[0]), 1) if pairs[1:] else 1
        )
        for some in np.array_split(rows, 1 + len(rows) * fan // (_CHUNK * len(parts) ** 2)):
            yield parts, _closed(some, pairs[1], field, *span(*others)) if pairs[1:] else some


def _closed(
    sides: np.ndarray, others: np.ndarray, field: Field, low: float, high: float
) -> Int[np.ndarray, "M 3"]:
    """Triangles from two sides that start at one point."""
    other, side = pairs_of(others[0], sides[:, 0])
    rows = np.column_stack([sides[side], others[1, other]])
    third = np.linalg.norm(field.points[rows[:, 1]] - field.points[rows[:, 2]], axis=1)
    return rows[(third >= low) & (third <= high) & (rows[:, 1] != rows[:, 2])]


def _covering(template: Template) -> Iterator[list[int]]:
    """A few sets of anchors, of which nearly every instance that can be found shows one."""
    surest = np.argsort(-template.presence / template.std, kind="stable")[:_MOST_ANCHORS]
    sets = np.array(list(itertools.combinations(surest, template.anchors)))
    draws = np.random.default_rng(0).random((_PATTERNS, len(template.types)))
    shown = draws < template.presence.clip(0.3, 0.9)
    shown = shown[shown.sum(1) >= min(template.anchors + 1, len(template.types))]
    shows = shown[:, sets].all(2)
    # Anchors that lie near each other, or in a line, leave the turn unsure.
    sides = template.mean[sets[:, 1:]] - template.mean[sets[:, :1]]
    width = np.sqrt(np.linalg.det(sides @ sides.mT).clip(0)) + 1e-30
    firmness = np.minimum(width / np.quantile(width, 0.7), 1) + 1e-3
    while len(shows) > _UNCOVERED * len(shown) and shows.any():
        best = np.argmax(shows.sum(0) * firmness)
        yield sets[best].tolist()
        shows = shows[~shows[:, best]]


def likeliest_count(log_odds: np.ndarray) -> float:
    """The number of instances, by EM, from matches' log odds when one is expected in all."""
    count = len(log_odds) + 1.0
    for _ in range(30):
        count = expit(log_odds + np.log(count)).sum() + 0.5
    return float(count)
