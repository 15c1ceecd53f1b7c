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
from cmodel_jax.vision.images import WorkingImage, list_images, read_image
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
        return self._levels(read_image(list_images(image)[0], self.max_side).pixels)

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
        levels, star = self._levels(image.pixels), self._star
        unseen = np.log1p(-star.presence).sum()
        if not levels:
            return self._score([unseen]), []
        share = star.step / LOG_RADIUS_SPAN / image.pixels.size
        pairs = zip(landmark_maps(levels, star), levels, strict=True)
        terms = np.hstack(
            [own.ravel() + np.log(share * level.pitch.prod()) for own, level in pairs]
        )
        grids = (
            np.meshgrid(own.centres(0), own.centres(1), k, indexing="ij")
            for k, own in enumerate(levels)
        )
        places = np.hstack([np.reshape(grid, (3, -1)) for grid in grids]).T
        score = rest = self._score(np.append(terms, unseen))
        objects: list[FoundObject] = []
        while len(terms) and wants_more(len(objects), rest, top):
            best = places[terms.argmax()]
            positions, present = best_cells(levels, star, levels[int(best[2])], best[:2])
            corners = box_around(positions[present])
            box, points = (image.to_original(each - 0.5) for each in (corners, positions[:, :2]))
            objects.append(found_object(image.original_shape, rest, box, points, present))
            outside = ((places[:, :2] < corners[0]) | (places[:, :2] > corners[1])).any(1)
            terms, places = terms[outside], places[outside]
            rest = self._score(np.append(terms, unseen))
        return score, objects

    def _score(self, terms: Any) -> float:
        return self.slope * float(logsumexp(terms)) + self.intercept
