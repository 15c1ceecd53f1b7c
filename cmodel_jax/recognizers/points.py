"""What the recognizers that first detect points share: objects are taken from them in turn."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import logsumexp

from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.records import FoundObject, Verdict, found_object, wants_more
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.images import WorkingImage

BATCH = 16  # images per call of the model, which is compiled once

Look = tuple[WorkingImage, Scenes]  # with a scene for each copy of the image that is searched


class Located(NamedTuple):
    """An image's best hypothesis, in the pixels of the original."""

    corners: Float[np.ndarray, "2 2"]
    parts: Float[np.ndarray, "F 2"]
    present: Bool[np.ndarray, "F"]
    candidates: Float[np.ndarray, "N 2"]  # all the points of its scenes


class PointRecognizer(Recognizer):
    """Its `_look` gives a `Look`. R is the mean over the copies."""

    batch_size: ClassVar[int] = BATCH

    def _log_ratios(self, scenes: Sequence[Scenes]) -> Float[np.ndarray, "I copies"]:
        raise NotImplementedError

    def _locate(self, looks: Sequence[Look], log_ratios: np.ndarray) -> list[Located | None]:
        """None where no hypothesis has a part."""
        raise NotImplementedError

    def _judge(self, looks: Sequence[Any], top: int | None) -> list[Verdict]:
        """Take the best hypothesis, remove the points in its box, and repeat."""
        images, scenes = map(list, zip(*looks, strict=True))
        log_ratios = self._log_ratios(scenes)
        scores, active = self._scores(log_ratios), list(range(len(scenes)))
        objects: list[list[FoundObject]] = [[] for _ in scenes]

        def has_more(i: int) -> bool:
            wanted = wants_more(len(objects[i]), float(self._scores(log_ratios[i])), top)
            return wanted and len(scenes[i].points) > 0

        while active := list(filter(has_more, active)):
            located = self._locate([(images[i], scenes[i]) for i in active], log_ratios[active])
            found = {i: best for i, best in zip(active, located, strict=True) if best}
            for i, (corners, parts, present, every) in found.items():
                shape, score = images[i].original_shape, float(self._scores(log_ratios[i]))
                objects[i].append(found_object(shape, score, corners, parts, present))
                scenes[i] = scenes[i].where(((every < corners[0]) | (every > corners[1])).any(1))
            if active := list(found):
                log_ratios[active] = self._log_ratios([scenes[i] for i in active])
        return list(zip(scores.tolist(), objects, strict=True))

    def _scores(self, log_ratios: Float[np.ndarray, "... copies"]) -> np.ndarray:
        mean = logsumexp(log_ratios, -1) - np.log(log_ratios.shape[-1])
        return self.slope * mean + self.intercept
