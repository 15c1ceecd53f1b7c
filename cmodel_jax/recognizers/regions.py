"""A constellation of regions, applied to images."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from cmodel_jax.recognizers.exhaustive import ExhaustiveRecognizer
from cmodel_jax.recognizers.points import BATCH, Located, Look, PointRecognizer
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.images import WorkingImage
from cmodel_jax.vision.patches import box_around
from cmodel_jax.vision.poses import Pose
from cmodel_jax.vision.region_detector import RegionDetector, Sighting

_STAR_SUM = Shortlist(StarSum(), 47)
_JOINT_SUM = Shortlist(ONE_SAMPLE, 31)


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
class RegionRecognizer(PointRecognizer):
    """Parts lie on the regions that `detector` finds, and share their scale."""

    detector: RegionDetector
    model: Constellation  # its types are the detector's
    exhaustive: ExhaustiveRecognizer | None  # the same star without the detector, if it is a star
    trials: tuple[tuple[tuple[str, ...], float], ...]  # operators, and their held-out loss

    @functools.cached_property
    def _summed(self) -> Summed:
        return Summed(self.model, self.detector.count)

    def _look(self, image: WorkingImage, top: int | None) -> Look:
        return image, self.detector(image.pixels)

    def _look_in_poses(
        self, image: WorkingImage, poses: Sequence[Pose], top: int | None
    ) -> list[Look]:
        """Regions turn with the image, so they are found once and only described again."""

        @functools.cache
        def sight(zoom: float) -> Sighting:
            return self.detector.sight(Pose(0, zoom).applied(image.pixels))

        def look(pose: Pose) -> Look:
            seen = sight(pose.zoom)
            canvas = Pose(pose.angle).canvas(seen.levels.shape)
            blank = np.broadcast_to(np.float32(0), canvas)
            return WorkingImage(blank, canvas), self.detector.describe(seen, pose.angle)

        return list(map(look, poses))

    def _log_ratios(self, scenes: Sequence[Scenes]) -> Float[np.ndarray, "I 1"]:
        return self._summed.log_ratio(Scenes.concatenate(scenes))[:, None]

    def _locate(self, looks: Sequence[Look], log_ratios: np.ndarray) -> list[Located | None]:
        def located(look: Look, best: np.ndarray, positions: np.ndarray) -> Located | None:
            image, scene = look
            # A star needs a region for its landmark, and every region may be too unlike the parts.
            if best[0] < 0 if self._summed.is_star else (best < 0).all():
                return None
            places = box_around(positions[best >= 0]), positions[:, :2], scene.points[:, :2]
            corners, parts, every = map(image.to_original, places)
            return Located(corners, parts, best >= 0, every)

        found = self._summed.locate(Scenes.concatenate([scene for _, scene in looks]))
        return list(map(located, looks, *found, strict=True))
