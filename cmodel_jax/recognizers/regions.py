"""A constellation of regions, applied to images."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Int

from cmodel_jax.inference.pruned import ONE_SAMPLE
from cmodel_jax.inference.scenewise import choice_width
from cmodel_jax.inference.shortlist import Shortlist
from cmodel_jax.inference.star import StarSum
from cmodel_jax.model import queries
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Layout
from cmodel_jax.model.planning import PlannedScenes
from cmodel_jax.model.posed import PosedStar
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.exhaustive import ExhaustiveRecognizer
from cmodel_jax.recognizers.records import FoundObject, Verdict, found_object, wants_more
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.images import WorkingImage
from cmodel_jax.vision.patches import box_around
from cmodel_jax.vision.poses import Pose
from cmodel_jax.vision.region_detector import RegionDetector, Sighting

_STAR_SUM = Shortlist(StarSum(), 47)
_JOINT_SUM = Shortlist(ONE_SAMPLE, 31)
BATCH = 16  # scenes per call of the model, which is compiled once


@dataclass(frozen=True, eq=False)
class Summed:
    """A model with its way of summing, for scenes of up to `regions` points of each type."""

    model: Constellation
    regions: int

    @property
    def is_star(self) -> bool:
        return isinstance(self.model.shape, PosedStar)

    @property
    def method(self) -> Shortlist:
        return _STAR_SUM if self.is_star else _JOINT_SUM

    @functools.cached_property
    def layout(self) -> Layout:
        points = BATCH * self.regions * self.model.clutter.n_types
        return Layout((), BATCH, points, choice_width(self.regions))

    def plan(self, scenes: Scenes) -> PlannedScenes:
        return self.model.plan(scenes, self.method, self.layout)

    def log_ratio(self, scenes: Scenes) -> Float[np.ndarray, "I"]:
        return np.array(self.model.evidence(self.plan(scenes)).log_ratio, float)

    def locate(self, scenes: Scenes) -> tuple[Int[np.ndarray, "I F"], Float[np.ndarray, "I F D"]]:
        """The best hypothesis that has some part, unless all are hopeless."""
        # In so small an area, even a poor hypothesis outweighs the one with no part.
        extent = scenes.extent * np.where(np.arange(scenes.dims) < 2, 1e-20, 1)
        return queries.locate(self.model, scenes, self.plan(replace(scenes, extent=extent)))


@dataclass(frozen=True, eq=False)
class RegionRecognizer(Recognizer):
    """Parts lie on the regions that `detector` finds, and share their scale."""

    detector: RegionDetector
    model: Constellation  # its types are the detector's
    exhaustive: ExhaustiveRecognizer | None  # the same star without the detector, if it is a star
    trials: tuple[tuple[tuple[str, ...], float], ...]  # operators, and their held-out loss

    batch_size: ClassVar[int] = BATCH

    @functools.cached_property
    def _summed(self) -> Summed:
        return Summed(self.model, self.detector.count)

    def _look(self, image: WorkingImage, top: int | None) -> tuple[WorkingImage, Scenes]:
        return image, self.detector(image.pixels)

    def _look_in_poses(
        self, image: WorkingImage, poses: Sequence[Pose], top: int | None
    ) -> list[Any]:
        """Regions turn with the image, so they are found once and only described again."""

        @functools.cache
        def sight(zoom: float) -> Sighting:
            return self.detector.sight(Pose(0, zoom).applied(image.pixels))

        def look(pose: Pose) -> tuple[WorkingImage, Scenes]:
            seen = sight(pose.zoom)
            canvas = Pose(pose.angle).canvas(seen.levels.shape)
            blank = np.broadcast_to(np.float32(0), canvas)
            return WorkingImage(blank, canvas), self.detector.describe(seen, pose.angle)

        return list(map(look, poses))

    def _judge(self, looks: Sequence[Any], top: int | None) -> list[Verdict]:
        """Take the best hypothesis, remove the regions in its box, and repeat."""
        images, scenes = map(list, zip(*looks, strict=True))
        scores = self._scores(scenes)
        objects: list[list[FoundObject]] = [[] for _ in scenes]
        rest, active = scores.copy(), list(range(len(scenes)))

        def has_more(i: int) -> bool:
            # A star needs a region for its landmark.
            usable = scenes[i].types == 0 if self._summed.is_star else scenes[i].types >= 0
            return bool(usable.any()) and wants_more(len(objects[i]), rest[i], top)

        while active := list(filter(has_more, active)):
            located = self._summed.locate(Scenes.concatenate([scenes[i] for i in active]))
            for i, best, positions in zip(active, *located, strict=True):
                if (best < 0).all():  # every region is too unlike the parts
                    scenes[i] = scenes[i].where(scenes[i].types < 0)
                    continue
                image, corners = images[i], box_around(positions[best >= 0])
                box, points = (image.to_original(each) for each in (corners, positions[:, :2]))
                objects[i].append(
                    found_object(image.original_shape, rest[i], box, points, best >= 0)
                )
                every = scenes[i].points[:, :2]
                scenes[i] = scenes[i].where(((every < corners[0]) | (every > corners[1])).any(1))
            rest[active] = self._scores([scenes[i] for i in active])
        return list(zip(scores.tolist(), objects, strict=True))

    def _scores(self, scenes: list[Scenes]) -> np.ndarray:
        return self.slope * self._summed.log_ratio(Scenes.concatenate(scenes)) + self.intercept
