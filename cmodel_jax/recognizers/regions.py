"""A constellation of regions, applied to images."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cmodel_jax.inference.pruned import ONE_SAMPLE
from cmodel_jax.inference.scenewise import choice_width
from cmodel_jax.inference.shortlist import Shortlist
from cmodel_jax.inference.star import StarSum
from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data, Layout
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
_HOPELESS = 92.0  # a hypothesis whose log weight is so far below that of none is no object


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
        return self.solve(scenes)[0].astype(float)

    def solve(self, scenes: Scenes) -> tuple[Float[np.ndarray, "I"], Float[np.ndarray, "I F D"]]:
        """log R, and the points of the best hypothesis, with NaN for a missing part."""
        planned = self.plan(scenes)
        return planned.join(planned.map(_solve, self.model))


@wide_jit
def _solve(model: Constellation, method: Shortlist, data: Data) -> tuple[Array, Array]:
    """One program gives both, since it takes far longer to compile or load than to run."""
    potentials = model.potentials(data)
    plan = method.shorten(potentials, data.plan)  # type: ignore[arg-type]
    log_ratio, best = method.inner.ratio_and_best(potentials, plan, _HOPELESS)
    points = data.points[best] + data.centres[:, None]
    return log_ratio, jnp.where(best[..., None] >= 0, points, jnp.nan)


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
        def located(look: Look, parts: np.ndarray) -> Located | None:
            (image, scene), present = look, ~np.isnan(parts[:, 0])
            # A star needs a region for its landmark, and every region may be too unlike the parts.
            if not (present[0] if self._summed.is_star else present.any()):
                return None
            places = box_around(parts[present]), parts[:, :2], scene.points[:, :2]
            corners, parts, every = map(image.to_original, places)
            return Located(corners, parts, present, every)

        _, parts = self._summed.solve(Scenes.concatenate([scene for _, scene in looks]))
        return list(map(located, looks, parts.astype(float), strict=True))
