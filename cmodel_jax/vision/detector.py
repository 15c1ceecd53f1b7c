"""Turn an image into a scene: a typed point at each strong peak of a template's correlation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.correlation import Peaks, find_peaks, high_pass

_SEPARATION = 0.6  # between one template's peaks, in template widths


@dataclass(frozen=True, eq=False)
class TemplateDetector:
    """Type t is the template `vocabulary[chosen[t]]`. A point's attribute is its response."""

    vocabulary: tuple[Float[np.ndarray, "s s"], ...]  # of any sizes
    thresholds: Float[np.ndarray, "V"]  # of correlation
    chosen: tuple[int, ...]
    count: int  # the most points of one type in an image
    high_pass: float | None  # the filter's width in pixels, if there is one

    @property
    def templates(self) -> list[Float[np.ndarray, "s s"]]:
        return [np.asarray(self.vocabulary[v]) for v in self.chosen]

    def __call__(self, image: np.ndarray) -> Scenes:
        return self.to_scenes([self.peaks(image)], [image.shape])

    def peaks(self, image: np.ndarray) -> Peaks:
        filtered, templates = high_pass(image, self.high_pass), self.templates
        sizes = np.array([len(template) for template in templates])
        points = np.zeros((len(sizes), self.count, 2), np.int32)
        response = np.zeros((len(sizes), self.count), np.float32)
        for size in np.unique(sizes):
            types = np.flatnonzero(sizes == size)
            alike = np.array([templates[t] for t in types])
            points[types], response[types] = find_peaks(
                filtered, alike, self.count, _SEPARATION * size
            )
        return Peaks(points, response)

    def to_scenes(self, peaks: Sequence[Peaks], shapes: Sequence[tuple[int, ...]]) -> Scenes:
        thresholds = np.asarray(self.thresholds)[list(self.chosen), None]
        kept = [(each, each.response > thresholds) for each in peaks]
        return Scenes.from_points(
            [each.points[strong] for each, strong in kept],
            [np.nonzero(strong)[0] for _, strong in kept],
            np.array(shapes),
            # Fisher's transform makes correlations more nearly Gaussian.
            attributes=[np.arctanh(each.response[strong].clip(max=0.99)) for each, strong in kept],
        )

    def with_thresholds(self, background: Sequence[Peaks], rate: float) -> "TemplateDetector":
        """Set each threshold so that a background image gives `rate` points on average."""
        responses = -np.sort(-np.concatenate([each.response for each in background], 1), 1)
        thresholds = np.array(self.thresholds)
        thresholds[list(self.chosen)] = responses[:, int(rate * len(background))].clip(0)
        return replace(self, thresholds=thresholds)
