"""Turn an image into a scene: a typed point at each strong peak of a template's correlation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from skimage import transform

from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.correlation import Peaks, correlate, find_peaks, high_pass
from cmodel_jax.vision.images import rescale

LEVEL_STEP = 2**0.5  # each level of the pyramid is smaller by this

_SEPARATION = 0.6  # between one template's peaks, in template widths


def at_level(image: np.ndarray, level: int) -> np.ndarray:
    return rescale(image, LEVEL_STEP ** -float(level)) if level else image


@dataclass(frozen=True, eq=False)
class TemplateDetector:
    """Type t is the template `vocabulary[chosen[t]]`. A point's attribute is its response."""

    vocabulary: tuple[Float[np.ndarray, "s s"], ...]  # of any sizes
    thresholds: Float[np.ndarray, "V"]  # of correlation
    chosen: tuple[int, ...]
    count: int  # the most points of one type in an image
    high_pass: float | None  # the filter's width in pixels, if there is one
    levels: tuple[int, ...]  # of the pyramid, on which each of the vocabulary is matched
    by_orientation: bool  # and not by gray levels
    soft: bool  # whether points keep their response

    @property
    def templates(self) -> list[Float[np.ndarray, "s s"]]:
        return [np.asarray(self.vocabulary[v]) for v in self.chosen]

    @property
    def widths(self) -> Float[np.ndarray, "T"]:
        """Of the templates, in the image's pixels."""
        return np.array(
            [len(self.vocabulary[v]) * LEVEL_STEP ** self.levels[v] for v in self.chosen]
        )

    def box_around(self, points: Float[np.ndarray, "T 2"]) -> Float[np.ndarray, "2 2"]:
        """The corners of the box that holds each type's template at its point."""
        margin = self.widths[:, None] / 2
        return np.array([(points - margin).min(0), (points + margin).max(0)])

    def __call__(self, image: np.ndarray) -> Scenes:
        return self.to_scenes([self.peaks(image)], [image.shape])

    def peaks(self, image: np.ndarray) -> Peaks:
        points = np.zeros((len(self.chosen), self.count, 2), np.int32)
        response = np.zeros((len(self.chosen), self.count), np.float32)
        for types, alike, copy in self._groups(image):
            separation = _SEPARATION * alike.shape[1]
            found, response[types] = find_peaks(
                copy, alike, self.count, separation, self.by_orientation
            )
            points[types] = (found + 0.5) * np.divide(image.shape, copy.shape)
        return Peaks(points, response)

    def maps(self, image: np.ndarray) -> Float[np.ndarray, "T H W"]:
        """Each type's response about each pixel, and 0 where its template does not fit."""
        maps = np.zeros((len(self.chosen), *image.shape), np.float32)
        for types, alike, copy in self._groups(image):
            inner = correlate(copy, alike, by_orientation=self.by_orientation)
            half = alike.shape[1] // 2
            own = np.zeros((*copy.shape, len(types)), np.float32)
            own[half:, half:][: inner.shape[0], : inner.shape[1]] = inner
            if copy.shape != image.shape:
                own = transform.resize(own, image.shape, mode="edge")
            maps[types] = own.transpose(2, 0, 1)
        return maps

    def _groups(self, image: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The types of each level and size, their templates, and the image that those see."""
        templates = self.templates
        kinds = np.array([(self.levels[v], len(self.vocabulary[v])) for v in self.chosen])
        copies = {k: high_pass(at_level(image, k), self.high_pass) for k in set(kinds[:, 0])}
        for kind in np.unique(kinds, axis=0):
            types = np.flatnonzero((kinds == kind).all(1))
            yield types, np.array([templates[t] for t in types]), copies[kind[0]]

    def to_scenes(self, peaks: Sequence[Peaks], shapes: Sequence[tuple[int, ...]]) -> Scenes:
        thresholds = np.asarray(self.thresholds)[list(self.chosen), None]
        kept = [(each, each.response > thresholds) for each in peaks]
        # Fisher's transform makes correlations more nearly Gaussian.
        responses = [np.arctanh(each.response[strong].clip(max=0.99)) for each, strong in kept]
        return Scenes.from_points(
            [each.points[strong] for each, strong in kept],
            [np.nonzero(strong)[0] for _, strong in kept],
            np.array(shapes),
            attributes=responses if self.soft else None,
        )

    def with_thresholds(self, background: Sequence[Peaks], rate: float) -> "TemplateDetector":
        """Set each threshold so that a background image gives `rate` points on average."""
        responses = -np.sort(-np.concatenate([each.response for each in background], 1), 1)
        thresholds = np.array(self.thresholds)
        thresholds[list(self.chosen)] = responses[:, int(rate * len(background))].clip(0)
        return replace(self, thresholds=thresholds)
