"""A rigid stand-in for a motif, whose score at a pose costs one look-up for each part."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit, logit

from cmodel_jax.inference.local.field import Field
from cmodel_jax.inference.local.rotations import best_turns

GATE = 4.5  # deviations: a point further from a part is no candidate for it

_TURN_SPANS = {2: 2 * np.pi, 3: (8 * np.pi**2) ** (2 / 3) / (2 * np.pi)}  # as variances


class Matches(NamedTuple):
    centres: Float[np.ndarray, "M D"]
    turns: Float[np.ndarray, "M D D"]
    rows: Int[np.ndarray, "M F"]  # of each part's nearest point, or -1
    shares: Float[np.ndarray, "M F"]  # the probability that it is the part's
    gains: Float[np.ndarray, "M"]  # the clutter's intensity there, over its mean
    scores: Float[np.ndarray, "M"]  # log odds

    def at(self, index: np.ndarray | slice) -> "Matches":
        return Matches(*(each[index] for each in self))

    @property
    def weights(self) -> Float[np.ndarray, "M"]:
        return expit(self.scores)

    def in_frame(self, points: Float[np.ndarray, "M n D"]) -> Float[np.ndarray, "M n D"]:
        return (points - self.centres[:, None]) @ self.turns

    def placed(self, shape: Float[np.ndarray, "F D"]) -> Float[np.ndarray, "M F D"]:
        return self.centres[:, None] + shape @ self.turns.mT


class Template(NamedTuple):
    """Each part lies in a round Gaussian about its place, given the pose of the whole."""

    types: Int[np.ndarray, "F"]
    mean: Float[np.ndarray, "F D"]  # centred
    std: Float[np.ndarray, "F"]
    presence: Float[np.ndarray, "F"]
    intensities: Float[np.ndarray, "T"]  # of the clutter
    rate: float  # instances per unit of volume
    rotates: bool = False
    dispersion: float = 0.0  # of the clutter, as in `Field.dispersion`

    @property
    def radius(self) -> float:
        return float((np.linalg.norm(self.mean, axis=1) + 2 * self.std).max())

    @property
    def anchors(self) -> int:
        """The parts that it takes to fix a pose."""
        return min(self.mean.shape) if self.rotates else 1

    def of_parts(self, parts: np.ndarray) -> "Template":
        types, mean, std, presence = (values[parts] for values in self[:4])  # type: ignore[index]
        return self._replace(types=types, mean=mean - mean.mean(0), std=std, presence=presence)

    def with_part(self, kind: int, place: np.ndarray, std: float, presence: float) -> "Template":
        mean = np.vstack([self.mean, place])
        return self._replace(
            types=np.append(self.types, kind),
            mean=mean - mean.mean(0),
            std=np.append(self.std, std),
            presence=np.append(self.presence, presence),
        )

    def posed(self, points: Float[np.ndarray, "M F D"], shares: np.ndarray) -> tuple:
        """The centres and turns that fit these points best."""
        weights, dims = self._weights(shares), self.mean.shape[1]
        weights = weights / weights.sum(1, keepdims=True)
        centres, middles = np.einsum("mf,mfd->md", weights, points), weights @ self.mean
        if not self.rotates:
            return centres - middles, np.broadcast_to(np.eye(dims), (len(points), dims, dims))
        turns = best_turns(((points - centres[:, None]) * weights[..., None]).mT @ self.mean)
        return centres - np.einsum("mab,mb->ma", turns, middles), turns

    def looked_up(self, field: Field, matches: Matches, lenience: float = 1.0) -> Matches:
        """The parts at these poses. Distances count `lenience` times less."""
        places, std = matches.placed(self.mean), lenience * self.std
        found = [field.nearest(t, places[:, f], GATE * std[f]) for f, t in enumerate(self.types)]
        distances, rows = (np.hstack(each) for each in zip(*found, strict=True))
        peak = -self.mean.shape[1] * np.log(self.std * np.sqrt(2 * np.pi))
        peak += logit(self.presence) - np.log(self.intensities[self.types])
        odds = peak - (distances / std) ** 2 / 2 - np.log(matches.gains)[:, None]
        for f in np.flatnonzero(np.bincount(self.types)[self.types] > 1):  # one part to a point
            rivals = (rows == rows[:, f, None]) & (np.arange(len(peak)) != f)
            odds[(rivals & (odds >= odds[:, f, None])).any(1), f] = -np.inf
        return self.scored(matches._replace(rows=rows, shares=expit(odds.clip(max=30))))

    def refitted(self, field: Field, matches: Matches, lenience: float = 1.0) -> Matches:
        centres, turns = self.posed(field.points[matches.rows], matches.shares)
        return self.looked_up(field, matches._replace(centres=centres, turns=turns), lenience)

    def scored(self, matches: Matches) -> Matches:
        """The sum over each part's presence, times the volume of the poses that fit as well."""
        weights, dims = self._weights(matches.shares), self.mean.shape[1]
        total = weights.sum(1)
        scores = np.log(self.rate) + dims / 2 * np.log(2 * np.pi / total)
        scores += (np.log1p(-self.presence) - np.log1p(-matches.shares)).sum(1)
        if self.rotates:
            first = weights @ self.mean
            scatter = np.tensordot(weights, self.mean[:, :, None] * self.mean[:, None], 1)
            scatter -= first[:, :, None] * first[:, None] / total[:, None, None]
            trace = np.einsum("maa->m", scatter)[:, None, None]
            inertia = trace if dims == 2 else trace * np.eye(3) - scatter
            narrowing = np.linalg.det(np.eye(inertia.shape[1]) + _TURN_SPANS[dims] * inertia)
            scores -= np.log(narrowing.clip(1)) / 2
        is_fixed = (matches.shares > 0.02).sum(1) >= max(self.anchors, 2)
        return matches._replace(scores=np.where(is_fixed, scores, -np.inf))

    def among_crowds(self, field: Field, matches: Matches) -> Matches:
        """With the gain that each one's surroundings suggest, under a Gamma prior."""
        if not self.dispersion:
            return matches
        counts, volumes = field.crowd(matches.centres, self.radius)
        others = (counts - matches.shares.sum(1) / 2).clip(0)
        expected = volumes * self.intensities.sum()
        return matches._replace(
            gains=(1 + self.dispersion * others) / (1 + self.dispersion * expected)
        )

    def _weights(self, shares: np.ndarray) -> np.ndarray:
        return (shares + 1e-30) / self.std**2
