"""A detector of points and a constellation, applied to images."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Layout, layout_for_at_most
from cmodel_jax.model.presence import JointPresence
from cmodel_jax.recognizers.points import BATCH, Located, Look, PointRecognizer
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.detector import TemplateDetector
from cmodel_jax.vision.images import WorkingImage, rescale


@dataclass(frozen=True, eq=False)
class SparseRecognizer(PointRecognizer):
    """Parts lie on the points that `detector` finds in the image, resized by each of `scales`."""

    detector: TemplateDetector
    model: Constellation  # its types are the detector's
    scales: tuple[float, ...]

    def _look(self, image: WorkingImage, top: int | None) -> Look:
        copies = [rescale(image.pixels, scale) for scale in self.scales]
        return image, Scenes.concatenate([self.detector(copy) for copy in copies])

    @functools.cached_property
    def _layout(self) -> Layout:
        return layout_for_at_most(
            self.detector.count, self.model.part_types, BATCH * len(self.scales)
        )

    @functools.cached_property
    def _visible_model(self) -> Constellation:
        """The model given that some part is found, whose best hypothesis always has a place."""
        log_table = np.array(self.model.presence.log_table(), float)
        log_table[0] = -np.inf
        table = softmax(log_table).reshape((2,) * len(self.model.part_types))
        return eqx.tree_at(lambda model: model.presence, self.model, JointPresence(table))

    def _log_ratios(self, scenes: Sequence[Scenes]) -> Float[np.ndarray, "I scales"]:
        filled = Scenes.concatenate([*scenes, *[scenes[0]] * (BATCH - len(scenes))])
        log_ratio = self.model.log_ratio(self.model.plan(filled, layout=self._layout))
        return np.array(log_ratio, float).reshape(BATCH, -1)[: len(scenes)]

    def _locate(self, looks: Sequence[Look], log_ratios: np.ndarray) -> list[Located | None]:
        """At the best scale."""
        chosen = [
            scenes[[np.where(scenes.sizes, own, -np.inf).argmax()]]
            for (_, scenes), own in zip(looks, log_ratios, strict=True)
        ]

        def located(look: Look, scene: Scenes, best: np.ndarray, positions: np.ndarray) -> Located:
            (image, every), extent = look, scene.extent[0]
            return Located(
                image.to_original(self.detector.box_around(positions), extent),
                image.to_original(positions, extent),
                best >= 0,
                image.to_original(every.points, every.extent[every.scene_index]),
            )

        found = self._visible_model.locate(Scenes.concatenate(chosen), layout=self._layout)
        return list(map(located, looks, chosen, *found, strict=True))
