"""Dense constellations, applied to images."""

import functools
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, UInt8
from scipy.special import log_softmax

from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.model.dense import DenseConstellation, Grid
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.records import FoundObject, Verdict, best_of, found_object, wants_more
from cmodel_jax.recognizers.search import Hit, Search, window, window_size
from cmodel_jax.vision.features import Features
from cmodel_jax.vision.images import WorkingImage
from cmodel_jax.vision.pyramid import Pyramid

_OVERLAP = 0.2  # of the smaller box, past which two boxes are one object
_MARGIN = 28  # pixels after zooming: patches so far from its box still show an object

_locate = wide_jit(DenseConstellation.locate).on_one_thread  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class DenseRecognizer(Recognizer):
    """Parts may lie on any cell of `features`. Each view also stands for its mirror image."""

    features: Features
    views: tuple[DenseConstellation, ...]
    clutter_mean: Float[np.ndarray, "C"]
    top_zoom: float  # the search runs from this enlargement of the image down
    portraits: tuple[UInt8[np.ndarray, "H W"], ...]  # each view's training images, averaged

    @property
    def n_components(self) -> int:
        return len(self.views)

    @functools.cached_property
    def _search(self) -> Search:
        return Search(self.views, self.features, self.clutter_mean)

    @functools.cached_property
    def _window_size(self) -> np.ndarray:
        return window_size(self.views, self.features)

    def _look(self, image: WorkingImage, top: int | None) -> Verdict:
        pyramid = Pyramid(image.pixels, self.features)
        sweep = self._search.sweep(pyramid, self.top_zoom)
        score = self._score(sweep.log_ratio)
        objects: list[FoundObject] = []
        taken: list[np.ndarray] = []
        for hit in sweep.hits(_OVERLAP) if wants_more(0, score, top) else ():
            most = self._score(hit.log_ratio)
            if not wants_more(sum(found["score"] >= most for found in objects), most, top):
                break
            objects.append(self._object(image, pyramid, hit, taken))
            if objects[-1]["score"] > 0:
                margin = _MARGIN / hit.place.zoom
                taken.append(hit.corners + np.array([[-margin], [margin]]))
        return score + log_softmax(self.slope * sweep.view_log_ratios), best_of(objects, top)

    def _score(self, log_ratio: float) -> float:
        return self.slope * log_ratio + self.intercept

    def _object(
        self, image: WorkingImage, pyramid: Pyramid, hit: Hit, taken: list[np.ndarray]
    ) -> FoundObject:
        """What it sees in the boxes that are `taken` is no evidence for it."""
        size, place = self._window_size, hit.place
        grid = window(pyramid, place, size, self._search.mean)
        view, middle = self.views[hit.view], np.float32(size / 2)
        cells, present, log_ratio = map(np.asarray, _locate(view, grid, middle))
        lost = 0.0
        if taken:
            offsets = (
                np.indices(size.tolist()).transpose(1, 2, 0) + 0.5 - middle
            ) * self.features.cell
            at, boxes = place.moved(offsets).centre[:, :, None], np.array(taken)
            free = np.asarray(~((boxes[:, 0] < at) & (at < boxes[:, 1])).all(3).any(2))
            rest = Grid(grid.cells * free[..., None], grid.inside * free)
            lost = max(float(log_ratio) - float(_locate(view, rest, middle)[2]), 0)
        points = place.moved((cells - size / 2) * self.features.cell).centre
        points = points.clip(0.5, pyramid.shape - 0.5)
        corners, points = (image.to_original(each - 0.5) for each in (hit.corners, points))
        score = self._score(hit.log_ratio - lost)
        return found_object(image.original_shape, score, corners, points, present > 0.5, hit.view)
