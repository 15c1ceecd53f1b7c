"""A detector of points and a constellation, applied to images."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp, softmax

from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Layout, layout_for_at_most
from cmodel_jax.model.presence import JointPresence
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.records import FoundObject, Verdict, found_object, wants_more
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.detector import TemplateDetector
from cmodel_jax.vision.images import WorkingImage, rescale

_BATCH = 16  # images per call of the model, which is compiled once


@dataclass(frozen=True, eq=False)
class SparseRecognizer(Recognizer):
    """Parts lie on the points that `detector` finds in the image, resized by each of `scales`.

    R is the mean over those copies.
    """

    detector: TemplateDetector
    model: Constellation  # its types are the detector's
    scales: tuple[float, ...]

    batch_size: ClassVar[int] = _BATCH

    def _look(self, image: WorkingImage, top: int | None) -> tuple[WorkingImage, Scenes]:
        copies = [rescale(image.pixels, scale) for scale in self.scales]
        return image, Scenes.concatenate([self.detector(copy) for copy in copies])

    def _judge(self, looks: Sequence[Any], top: int | None) -> list[Verdict]:
        images, scenes = zip(*looks, strict=True)
        log_ratios = self._log_ratios(scenes)
        objects = self._objects(images, scenes, log_ratios, top)
        return list(zip(self._scores(log_ratios).tolist(), objects, strict=True))

    @functools.cached_property
    def _layout(self) -> Layout:
        return layout_for_at_most(
            self.detector.count, self.model.part_types, _BATCH * len(self.scales)
        )

    @functools.cached_property
    def _visible_model(self) -> Constellation:
        """The model given that some part is found, whose best hypothesis always has a place."""
        log_table = np.array(self.model.presence.log_table(), float)
        log_table[0] = -np.inf
        table = softmax(log_table).reshape((2,) * len(self.model.part_types))
        return eqx.tree_at(lambda model: model.presence, self.model, JointPresence(table))

    def _log_ratios(self, scenes: Any) -> Float[np.ndarray, "I scales"]:
        filled = Scenes.concatenate([*scenes, *scenes[:1] * (_BATCH - len(scenes))])
        log_ratio = self.model.log_ratio(self.model.plan(filled, layout=self._layout))
        return np.array(log_ratio, float).reshape(_BATCH, -1)[: len(scenes)]

    def _scores(self, log_ratios: np.ndarray) -> np.ndarray:
        return self.slope * (logsumexp(log_ratios, -1) - np.log(len(self.scales))) + self.intercept

    def _objects(
        self, images: tuple[WorkingImage, ...], scenes: Any, log_ratios: np.ndarray, top: int | None
    ) -> list[list[FoundObject]]:
        """Take the best hypothesis at the best scale, remove the points in its box, and repeat."""
        objects: list[list[FoundObject]] = [[] for _ in scenes]
        scenes, log_ratios, active = list(scenes), log_ratios.copy(), list(range(len(scenes)))

        def has_more(i: int) -> bool:
            wanted = wants_more(len(objects[i]), float(self._scores(log_ratios[i])), top)
            return wanted and len(scenes[i].points) > 0

        while active := list(filter(has_more, active)):
            levels = [np.where(scenes[i].sizes, log_ratios[i], -np.inf).argmax() for i in active]
            chosen = [scenes[i][[level]] for i, level in zip(active, levels, strict=True)]
            located = self._visible_model.locate(Scenes.concatenate(chosen), layout=self._layout)
            for i, scene, best, positions in zip(active, chosen, *located, strict=True):
                image, extent = images[i], scene.extent[0]
                corners = image.to_original(self.detector.box_around(positions), extent)
                points = image.to_original(positions, extent)
                score = float(self._scores(log_ratios[i]))
                objects[i].append(
                    found_object(image.original_shape, score, corners, points, best >= 0)
                )
                every = image.to_original(scenes[i].points, scenes[i].extent[scenes[i].scene_index])
                scenes[i] = scenes[i].where(((every < corners[0]) | (every > corners[1])).any(1))
            log_ratios[active] = self._log_ratios([scenes[i] for i in active])
        return objects
