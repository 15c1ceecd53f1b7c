"""Soft detection in shape space (section 9.7 of the thesis).

The goodness of a constellation is the sum of its parts' responses, plus `weight` times the log
ratio of its shape's density to that of points scattered at random (equation 9.3).
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from cmodel_jax.inference.potentials import LOG_ZERO
from cmodel_jax.model.attributes import GaussianAttributes
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Layout, layout_for_at_most
from cmodel_jax.model.offset_normal import OffsetNormalShape
from cmodel_jax.model.presence import IndependentPresence
from cmodel_jax.model.shape import Shape
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.records import FoundObject, Verdict, found_object, wants_more
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.correlation import Peaks
from cmodel_jax.vision.detector import TemplateDetector
from cmodel_jax.vision.images import WorkingImage

Approach = Literal["A1", "A2", "A3"]

_TURNS, _SIZES = np.radians([-20, -10, 0, 10, 20]), 7  # of the rigid shape
_CLIMBERS, _STEPS, _STRIDE = 8, 40, 1.0  # the stride is in pixels, and shrinks


class Match(NamedTuple):
    points: Float[np.ndarray, "F 2"]
    responses: float  # their sum
    shape: float  # the log ratio


class _WeightedShape(Shape):
    """The shape's term of the goodness. Every part must be present, and the size in its range."""

    shape: OffsetNormalShape
    weight: Array

    def log_density(self, x: Array, present: Array) -> Array:
        fits = present.all() & self.shape.has_size(x, present)
        return jnp.where(fits, self.weight * self.shape.log_shape_ratio(x), LOG_ZERO)


@dataclass(frozen=True, eq=False)
class SoftRecognizer(Recognizer):
    """The score is a line through the goodness of the constellation that `approach` finds.

    A1 takes the best among the responses' peaks. A2 takes the mean shape, at its best place, angle
    and size. A3 completes pairs of peaks by the mean shape, and climbs the goodness from the best.
    """

    detector: TemplateDetector
    shape: OffsetNormalShape
    weight: float
    approach: Approach

    def match(self, pixels: np.ndarray) -> Match | None:
        """The best constellation in a gray image that spans [0, 1]."""
        return self._matcher(pixels)(np.zeros(pixels.shape, bool))

    def _matcher(self, pixels: np.ndarray) -> Callable[[np.ndarray], Match | None]:
        """The maps and peaks serve however many objects are then hidden in turn."""
        return functools.partial(
            self._match, self.detector.maps(pixels), self.detector.peaks(pixels)
        )

    def _match(self, maps: np.ndarray, peaks: Peaks, hidden: np.ndarray) -> Match | None:
        maps, usable = np.where(hidden, 0, maps), peaks.response > 0
        usable &= ~hidden[peaks.points[..., 0] * usable, peaks.points[..., 1] * usable]
        if not usable.any():
            return None
        found = None if self.approach == "A2" else self._among_peaks(maps, peaks.points, usable)
        # The rigid search also stands in where no choice of peaks has the shape's size.
        points = self._rigid(maps) if found is None else found
        padded = np.pad(maps, [(0, 0), *((0, -side % 64) for side in hidden.shape)])
        if self.approach == "A3":
            candidates = np.where(usable[..., None], peaks.points, points[:, None])
            points = _climb(self.shape, self.weight, padded, points, candidates)
        responses, shape = _terms(self.shape, padded, points)
        return Match(
            np.clip(points, 0, np.subtract(hidden.shape, 1)), float(responses), float(shape)
        )

    def goodness(self, match: Match | None) -> float:
        return match.responses + self.weight * match.shape if match else 0.0

    @functools.cached_property
    def _model(self) -> tuple[Constellation, Layout]:
        """Its log weight is the goodness: N(r; 1, 1) / N(r; 0, 1) is a constant times e^r."""
        parts = tuple(range(len(self.shape.mean)))
        ones = jnp.ones((len(parts), 1))
        model = Constellation(
            parts,
            _WeightedShape(self.shape, jnp.float32(self.weight), invariance="translation"),
            IndependentPresence(ones[:, 0]),
            PoissonClutter(ones[:, 0]),
            GaussianAttributes(ones, ones, 0 * ones, ones),
        )
        return model, layout_for_at_most(self.detector.count, parts, 1)

    def _among_peaks(
        self, maps: np.ndarray, peaks: np.ndarray, usable: np.ndarray
    ) -> np.ndarray | None:
        (model, layout), types, points = self._model, np.nonzero(usable)[0], peaks[usable]
        responses = maps[types, *points.T]
        scene = Scenes.from_points([points], [types], maps.shape[1:], attributes=[responses])
        (best,), _ = model.locate(scene, layout=layout)
        found = points[best].astype(np.float32)
        return found if (best >= 0).all() and _has_size(self.shape, found) else None

    def _rigid(self, maps: np.ndarray) -> np.ndarray:
        mean = np.asarray(self.shape.mean) @ [1, 1j]
        sizes = np.geomspace(*self.shape.sizes, _SIZES + 2)[1:-1]
        figures = np.outer(np.outer(sizes, np.exp(1j * _TURNS)), mean - mean.mean())
        offsets = np.stack([figures.real, figures.imag], 2)
        reach, (height, width) = int(abs(offsets).max()) + 1, maps.shape[1:]
        padded = np.pad(maps, [(0, 0), (reach, reach), (reach, reach)])

        def best_place(figure: np.ndarray) -> tuple[float, np.ndarray]:
            shifted = zip(padded, np.rint(figure).astype(int) + reach, strict=True)
            total = np.sum([own[r : r + height, c : c + width] for own, (r, c) in shifted], 0)
            return total.max(), figure + np.unravel_index(total.argmax(), total.shape)

        return max(map(best_place, offsets), key=lambda found: found[0])[1].astype(np.float32)

    def _look(self, image: WorkingImage, top: int | None) -> Verdict:
        hidden, best_outside = np.zeros(image.pixels.shape, bool), self._matcher(image.pixels)
        match = best_outside(hidden)
        score = rest = self.slope * self.goodness(match) + self.intercept
        objects: list[FoundObject] = []
        while match and wants_more(len(objects), rest, top):
            corners = self.detector.box_around(match.points)
            box, points = map(image.to_original, (corners, match.points))
            objects.append(
                found_object(image.original_shape, rest, box, points, np.ones(len(points), bool))
            )
            (first, left), (last, right) = np.rint(corners).clip(0).astype(int)
            if hidden[first:last, left:right].all() or len(objects) == top:
                break
            hidden[first:last, left:right] = True
            match = best_outside(hidden)
            rest = min(rest, self.slope * self.goodness(match) + self.intercept)
        return score, objects


@jax.jit
def _has_size(shape: OffsetNormalShape, points: Array) -> Array:
    return shape.has_size(points, jnp.ones(len(points), bool))


@jax.jit
def _terms(shape: OffsetNormalShape, maps: Array, points: Array) -> tuple[Array, Array]:
    """The responses are interpolated by cubic splines."""
    cells = jnp.floor(points).astype(int)[..., None] + jnp.arange(-1, 3)
    t = (points - jnp.floor(points))[..., None]
    spline = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
    weights = spline[0] + t * (spline[1] + t * (spline[2] + t * spline[3]))
    where = np.arange(len(maps))[:, None, None], cells[:, 0, :, None], cells[:, 1, None]
    values = maps.at[where].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return (values * weights[:, 0, :, None] * weights[:, 1, None]).sum(), shape.log_shape_ratio(
        points
    )


@jax.jit
def _climb(
    shape: OffsetNormalShape, weight: float, maps: Array, best: Array, peaks: Float[Array, "F n 2"]
) -> Array:
    def goodness(points: Array) -> Array:
        responses, ratio = _terms(shape, maps, points)
        return jnp.where(_has_size(shape, points), responses + weight * ratio, LOG_ZERO)

    def climb(points: Array) -> Array:
        def step(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            points, stride = carry
            value, slope = jax.value_and_grad(goodness)(points)
            moved = points + stride * slope / (abs(slope).max() + 1e-9)
            better = goodness(moved) > value
            return jnp.where(better, moved, points), stride * jnp.where(better, 1.2, 0.5)

        return lax.fori_loop(0, _STEPS, step, (points, jnp.float32(_STRIDE)))[0]

    parts, count, _ = peaks.shape
    pairs = np.array([*itertools.combinations(range(parts), 2)]).repeat(count**2, 0)
    choices = np.resize(np.indices((count, count)).reshape(2, -1).T, pairs.shape)
    is_first, is_second = (pairs[:, [k]] == np.arange(parts) for k in range(2))
    x = peaks[np.arange(parts), np.where(is_first, choices[:, :1], choices[:, 1:])]
    starts = jnp.vstack([best[None], jax.vmap(shape.expected_positions)(x, is_first | is_second)])
    ends = jax.vmap(climb)(starts[lax.top_k(jax.vmap(goodness)(starts), _CLIMBERS)[1]])
    return ends[jax.vmap(goodness)(ends).argmax()]
