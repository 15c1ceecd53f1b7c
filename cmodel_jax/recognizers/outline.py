"""A foreground probability map, learned without masks and anchored on the parts (section 7.7)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.special import expit
from skimage import transform

from cmodel_jax.parallel import thread_map
from cmodel_jax.recognizers.records import FoundObject, corners_of, places_of
from cmodel_jax.vision.images import WorkingImage, rescale
from cmodel_jax.vision.segmentation import Pictures
from cmodel_jax.vision.warp import Warp

_LEARNING_SIDE, _MASK_SIDE = 64, 128  # of a square with the frame's area, in its pixels
_FRAME = 1.6  # times the span of the parts and the box
_FEWEST_PARTS = 3  # with fewer, the box is the anchor
_ROUNDS, _MASK_ROUNDS = 10, 4

Find = tuple[WorkingImage, FoundObject]


@dataclass(frozen=True, eq=False)
class Outline:
    """`anchors` are the parts' mean places on the map, and NaN for a part that was never found."""

    probability: Float[np.ndarray, "H W"]
    anchors: Float[np.ndarray, "F 2"]
    box: Float[np.ndarray, "2 2"]  # the mean of the objects' boxes, on the map

    @classmethod
    def of_boxes(cls, objects: Sequence[FoundObject]) -> "Outline":
        """The mean arrangement, with a round blob in its box."""
        clearest = max(objects, key=lambda found: np.isfinite(places_of(found)).sum())
        frame = cls(np.zeros((0, 0)), places_of(clearest), corners_of(clearest))
        for _ in range(3):
            warps = [Warp.through(*frame._pairs(found)[::-1]) for found in objects]
            places = np.ma.masked_invalid(
                [w(places_of(f), False) for w, f in zip(warps, objects, strict=True)]
            )
            centre, half = np.median(
                [
                    (
                        w(corners_of(f).mean(0), False),
                        np.ptp(corners_of(f), axis=0) / 2 * abs(w.gain),
                    )
                    for w, f in zip(warps, objects, strict=True)
                ],
                0,
            )
            box = np.array([centre - half, centre + half + 1e-3])
            frame = replace(frame, anchors=np.ma.median(places, 0).filled(np.nan), box=box)
        every = np.vstack([frame.anchors, frame.box])
        low, high = np.nanmin(every, 0), np.nanmax(every, 0)
        span = _FRAME * np.maximum(high - low, (high - low).max() / 8)
        zoom = _LEARNING_SIDE / np.sqrt(span.prod())
        anchors, box = ((a - (low + high - span) / 2) * zoom for a in (frame.anchors, frame.box))
        grid = np.indices(np.ceil(span * zoom).astype(int)).transpose(1, 2, 0)
        radius = np.linalg.norm((grid - box.mean(0)) / np.ptp(box, axis=0) * 2, axis=2)
        return cls(expit(2.5 * (0.9 - radius)), anchors.astype("f"), box.astype("f"))

    @classmethod
    def learn(cls, finds: Sequence[Find]) -> "Outline":
        """In one frame, segment each image by the map, and average those into the next map."""
        frame = cls.of_boxes([found for _, found in finds])
        grid = np.indices(frame.probability.shape).transpose(1, 2, 0)

        def in_frame(find: Find) -> np.ndarray:
            warp = Warp.through(*frame._pairs(find[1]))
            return _sampled(find[0], warp(grid), abs(warp.gain))

        pictures = Pictures(np.array(list(thread_map(in_frame, finds))))
        prior = figures = frame.probability
        for _ in range(_ROUNDS):
            figures = pictures.figure(prior, figures)
            # What no image shows is no part of the object.
            prior = gaussian_filter(
                (figures * pictures.inside).sum(0) / (pictures.inside.sum(0) + 1), 0.7
            )
            prior /= prior.max() + 1e-6  # or a faint object would fade away
        return replace(frame, probability=prior.astype(np.float32))

    def mask(self, image: WorkingImage, found: FoundObject) -> Float[np.ndarray, "H W"]:
        """Each pixel's probability of showing this object, at the size of the original."""
        probability, (anchors, places) = np.asarray(self.probability), self._pairs(found)
        corners = np.indices((2, 2)).reshape(2, -1).T * probability.shape
        reach = Warp.through(anchors, places)(corners, bend=False)
        first = np.floor(reach.min(0)).clip(0, np.subtract(image.original_shape, 1)).astype(int)
        last = np.ceil(reach.max(0)).clip(first + 1, image.original_shape).astype(int)
        pitch = max(np.sqrt(np.ptp(reach, axis=0).prod()) / _MASK_SIDE, 1)
        size = np.ceil((last - first) / pitch).astype(int)
        grid = first + (np.indices(size).transpose(1, 2, 0) + 0.5) * (last - first) / size - 0.5
        on_map = Warp.through(places, anchors)(grid).transpose(2, 0, 1)
        prior = figure = map_coordinates(probability, on_map, order=1)
        pictures = Pictures(_sampled(image, grid, pitch)[None])
        for _ in range(_MASK_ROUNDS):
            figure = pictures.figure(prior, figure)
        whole = np.zeros(image.original_shape, np.float32)
        enlarged = transform.resize(figure[0], last - first, mode="edge")
        whole[first[0] : last[0], first[1] : last[1]] = enlarged
        return whole

    def _pairs(self, found: FoundObject) -> tuple[np.ndarray, np.ndarray]:
        """Points on the map, and where the object has them."""
        anchors, places = np.asarray(self.anchors), places_of(found)
        both = np.isfinite(anchors + places).all(1)
        if both.sum() >= _FEWEST_PARTS and np.ptp(places[both], axis=0).any():
            return anchors[both], places[both]
        return _four_corners(np.asarray(self.box)), _four_corners(corners_of(found))


def _four_corners(box: Float[np.ndarray, "2 2"]) -> Float[np.ndarray, "4 2"]:
    """Two would turn a box of other proportions."""
    return np.array([(row, column) for row in box[:, 0] for column in box[:, 1]])


def _sampled(image: WorkingImage, points: np.ndarray, pitch: float) -> np.ndarray:
    """At points of the original that lie `pitch` apart. NaN outside it."""
    pixels = rescale(
        image.pixels, min(image.original_shape[0] / len(image.pixels) / max(pitch, 1), 1)
    )
    at = (points + 0.5) * np.divide(pixels.shape, image.original_shape) - 0.5
    values = map_coordinates(pixels, at.transpose(2, 0, 1), order=1, mode="nearest")
    return np.where(((at >= -0.5) & (at <= np.subtract(pixels.shape, 0.5))).all(2), values, np.nan)
