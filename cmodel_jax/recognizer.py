"""A detector and a constellation, applied to images."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import equinox as eqx
import numpy as np
from jaxtyping import Float
from scipy.special import expit, softmax

from cmodel_jax import storage
from cmodel_jax.errors import InputError
from cmodel_jax.model.component import require
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Layout, layout_for_at_most
from cmodel_jax.model.presence import JointPresence
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import track
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.detector import TemplateDetector
from cmodel_jax.vision.images import Source, WorkingImage, list_images, read_image

_BATCH = 16  # images per call of the model, which is compiled once


class FoundObject(TypedDict):
    score: float
    box: list[float]  # (top, left, bottom, right), around the parts, missing ones included
    component: int
    parts: list[list[float] | None]  # (row, column), or None for a part that was not found


class Detection(TypedDict):
    file: str | None  # None for an array
    score: float
    probability: float
    objects: list[FoundObject]


Seen = tuple[Source, WorkingImage, Scenes]


@dataclass(frozen=True, eq=False)
class Recognizer:
    """What `cm.learn` returns. Images are a folder, a file, an array, or a list of those.

    The score is the log odds of the object at even prior odds: `slope` * log R + `intercept`.
    """

    method: str
    detector: TemplateDetector
    model: Constellation  # its types are the detector's
    max_side: int  # larger images shrink to this
    slope: float
    intercept: float
    history: Float[np.ndarray, "iterations"]  # of EM's objective

    def score(self, images: Any) -> Float[np.ndarray, "I"]:
        """The log odds that each image shows the object."""
        batches = self._batches(list_images(images), None)
        return np.array([s for batch in batches for s in self._scores([seen[2] for seen in batch])])

    def detect(self, images: Any, top: int | None = None) -> list[Detection]:
        """One record per image: its objects with a score above 0, or its `top` best however weak.

        Positions are in the pixels of the upright image as given.
        """
        return list(self.iter_detect(images, top))

    def iter_detect(
        self,
        images: Any,
        top: int | None = None,
        on_error: Callable[[InputError], None] | None = None,
    ) -> Iterator[Detection]:
        """`detect`, in constant memory. `on_error` is told of unreadable images, if given."""
        require(top is None or top > 0, "top must be at least 1")
        for batch in self._batches(list_images(images), on_error):
            sources, working, scenes = zip(*batch, strict=True)
            scores = self._scores(scenes)
            objects = self._objects(working, scenes, scores, top)
            for source, score, found in zip(sources, scores.tolist(), objects, strict=True):
                file = str(source) if isinstance(source, Path) else None
                yield Detection(
                    file=file, score=score, probability=float(expit(score)), objects=found
                )

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    def _batches(
        self, sources: list[Source], on_error: Callable[[InputError], None] | None
    ) -> Iterator[list[Seen]]:
        def look(source: Source) -> Seen | None:
            try:
                image = read_image(source, self.max_side)
            except InputError as error:
                if on_error is None:
                    raise
                on_error(error)
                return None
            return source, image, self.detector(image.pixels)

        seen = filter(None, track(thread_map(look, sources), "Detecting", len(sources)))
        while batch := list(itertools.islice(seen, _BATCH)):
            yield batch

    @functools.cached_property
    def _layout(self) -> Layout:
        return layout_for_at_most(self.detector.count, self.model.part_types, _BATCH)

    @functools.cached_property
    def _visible_model(self) -> Constellation:
        """The model given that some part is found, whose best hypothesis always has a place."""
        log_table = np.append(-np.inf, np.asarray(self.model.presence.log_table())[1:])
        table = softmax(log_table).reshape((2,) * len(self.model.part_types))
        return eqx.tree_at(lambda model: model.presence, self.model, JointPresence(table))

    def _scores(self, scenes: Any) -> Float[np.ndarray, "I"]:
        filled = Scenes.concatenate([*scenes, *scenes[:1] * (_BATCH - len(scenes))])
        log_ratio = self.model.log_ratio(self.model.plan(filled, self._layout))
        return self.slope * np.asarray(log_ratio, float)[: len(scenes)] + self.intercept

    def _objects(
        self, images: tuple[WorkingImage, ...], scenes: Any, scores: np.ndarray, top: int | None
    ) -> list[list[FoundObject]]:
        """Take each scene's best hypothesis, remove the points in its box, and look again."""
        objects: list[list[FoundObject]] = [[] for _ in scenes]
        scenes, scores, active = list(scenes), scores.copy(), list(range(len(scenes)))
        margin = np.array([[len(template) / 2] for template in self.detector.templates])

        def has_more(i: int) -> bool:
            wanted = scores[i] > 0 if top is None else len(objects[i]) < top
            return wanted and len(scenes[i].points) > 0

        while active := list(filter(has_more, active)):
            joined = Scenes.concatenate([scenes[i] for i in active])
            located = self._visible_model.locate(joined, self._layout)
            for i, best, positions in zip(active, *located, strict=True):
                corners = np.array([(positions - margin).min(0), (positions + margin).max(0)])
                box = (images[i].to_original(corners) + 0.5).clip(0, images[i].original_shape)
                points = images[i].to_original(positions).round(2).tolist()
                objects[i].append(
                    FoundObject(
                        score=float(scores[i]),
                        box=box.ravel().round(2).tolist(),
                        component=0,
                        parts=[p if j >= 0 else None for p, j in zip(points, best, strict=True)],
                    )
                )
                outside = (scenes[i].points < corners[0]) | (scenes[i].points > corners[1])
                scenes[i] = scenes[i].where(outside.any(1))
            scores[active] = self._scores([scenes[i] for i in active])
        return objects
