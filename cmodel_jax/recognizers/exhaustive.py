"""A star of regions, tried at every place and scale with no detector."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from cmodel_jax.inference.scale_space import Level, Star, best_cells, landmark_maps
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.records import FoundObject, Verdict, found_object, wants_more
from cmodel_jax.vision.images import WorkingImage, one_image, read_image
from cmodel_jax.vision.patches import LEVEL_STEP, GradientLevels, PatchBasis, box_around, energy
from cmodel_jax.vision.region_detector import LOG_RADIUS_SPAN

_FAINT = -20.0  # the log ratio of a patch that no detector would have taken


@dataclass(frozen=True, eq=False)
class ExhaustiveRecognizer(Recognizer):
    """Every patch of every level is projected on `basis`, and is a candidate for every part."""

    basis: PatchBasis
    model: Constellation  # a `PosedStar` with `Appearance`

    def ratio_maps(self, image: Any) -> list[Level]:
        """For each scale, the log ratio of each part's appearance to the background's.

        Lengths are in the pixels of the image after it has shrunk to `max_side`.
        """
        return self._levels(read_image(one_image(image), self.max_side).pixels)

    @functools.cached_property
    def _star(self) -> Star:
        shape: Any = self.model.shape
        arrays = shape.mean - shape.mean[0], shape.variance, self.model.presence.marginals()
        offset, variance, presence = (np.asarray(array, float) for array in arrays)
        return Star(offset, variance, presence, np.log(LEVEL_STEP))

    @functools.cached_property
    def _quadratics(self) -> np.ndarray:
        looks: Any = self.model.attributes
        return np.asarray(looks.log_ratio_coefficients(self.model.part_types))

    def _levels(self, pixels: np.ndarray) -> list[Level]:
        pyramid, levels = GradientLevels(pixels), []
        for k, (cells, radius) in enumerate(zip(pyramid.levels, pyramid.radii, strict=True)):
            if min(cells.shape[:2]) > 1:
                patches = pyramid.every_patch(k)
                flat = patches.reshape(-1, patches.shape[2])
                z, is_faint = self.basis(flat), energy(flat) < self.basis.least_energy
                maps = self._quadratics @ np.vstack([z.T**2, z.T, np.ones_like(z.T[:1])])
                maps[:, is_faint] = _FAINT
                pitch = pyramid.shape / cells.shape[:2]
                levels.append(Level(maps.reshape(-1, *patches.shape[:2]), pitch, radius))
        return levels

    def _look(self, image: WorkingImage, top: int | None) -> Verdict:
        """Take the best landmark, blank the maps in its object's box, and repeat."""
        levels = self._levels(image.pixels)
        score, best = self._sweep(levels, image.pixels.size)
        rest = score
        objects: list[FoundObject] = []
        while best and wants_more(len(objects), rest, top):
            positions, present = best_cells(levels, self._star, *best)
            corners = box_around(positions[present])
            box, points = (image.to_original(each - 0.5) for each in (corners, positions[:, :2]))
            objects.append(found_object(image.original_shape, rest, box, points, present))
            if len(objects) == top:
                break
            for level in levels:
                rows, columns = (
                    slice(*level.centres(a).searchsorted(corners[:, a])) for a in range(2)
                )
                level.log_ratios[:, rows, columns] = -np.inf
            rest, best = self._sweep(levels, image.pixels.size)
        return score, objects

    def _sweep(
        self, levels: list[Level], area: int
    ) -> tuple[float, tuple[Level, np.ndarray] | None]:
        """The score, and the best landmark's level and place, if there is any."""
        star = self._star
        pairs = zip(landmark_maps(levels, star), levels, strict=True)
        maps = [
            own + np.log(level.pitch.prod() / area * star.step / LOG_RADIUS_SPAN)
            for own, level in pairs
        ]
        unseen = np.log((1 - star.presence).clip(1e-30)).sum()
        score = (
            self.slope * float(logsumexp(np.hstack([unseen, *map(np.ravel, maps)])))
            + self.intercept
        )
        peaks = [own.max() for own in maps]
        if max(peaks, default=-np.inf) == -np.inf:
            return score, None
        k = int(np.argmax(peaks))
        cell = np.unravel_index(maps[k].argmax(), maps[k].shape)
        return score, (levels[k], np.add(cell, 1) * levels[k].pitch)
