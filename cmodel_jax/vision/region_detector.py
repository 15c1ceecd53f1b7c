"""Turn an image into a scene of posed points, with a descriptor for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.curves import curves
from cmodel_jax.vision.harris import harris
from cmodel_jax.vision.kadir_brady import kadir_brady
from cmodel_jax.vision.patches import GradientLevels, PatchBasis
from cmodel_jax.vision.poses import Pose
from cmodel_jax.vision.regions import LEAST_RADIUS, Regions

OPERATORS = {"kadir-brady": kadir_brady, "harris": harris, "curves": curves}
LEAST_LOG_RADIUS, LOG_RADIUS_SPAN = np.log(0.9 * LEAST_RADIUS), 3.5


class Sighting:
    """An image's regions of each kind, before they are described."""

    def __init__(self, image: np.ndarray, kinds: Sequence[str], count: int, oriented: bool) -> None:
        found = [OPERATORS[kind](image, count) for kind in kinds]
        self.types = np.repeat(np.arange(len(found)), [len(each.radii) for each in found])
        self.regions = Regions(*map(np.concatenate, zip(*found, strict=True)))
        self.levels = GradientLevels(image)
        self.angles = self.levels.orientations(self.regions) if oriented else None

    def patches(self) -> np.ndarray:
        return self.levels.patches(self.regions, self.angles)


@dataclass(frozen=True, eq=False)
class RegionDetector:
    """Type t is the operator `kinds[t]`. Points are (row, column, log radius), and if `oriented`
    the angle of the gradient, along which the patch is then taken."""

    kinds: tuple[str, ...]
    count: int  # the most regions of one kind in an image
    oriented: bool
    basis: PatchBasis

    def __call__(self, image: np.ndarray) -> Scenes:
        return self.describe(self.sight(image))

    def sight(self, image: np.ndarray) -> Sighting:
        return Sighting(image, self.kinds, self.count, self.oriented)

    def describe(self, seen: Sighting, turn: float = 0.0) -> Scenes:
        """With `turn`, as if the image were first put in the `Pose` of that angle."""
        where = Pose(turn).forward(seen.regions.points, seen.levels.shape)
        columns = [*where.T, np.log(seen.regions.radii)]
        extent, origin = [*seen.levels.shape, LOG_RADIUS_SPAN], [0, 0, LEAST_LOG_RADIUS]
        angles = np.full(len(where), -turn) if turn else None
        if seen.angles is not None:
            angles = seen.angles
            columns.append((angles + turn) % (2 * np.pi))
            extent, origin = [*extent, 2 * np.pi], [*origin, 0]
        descriptors = self.basis(seen.levels.patches(seen.regions, angles))
        points = np.stack(columns, 1)
        return Scenes.from_points(
            [points], [seen.types], extent, origin=origin, attributes=[descriptors]
        )
