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
from scipy.special import expit, logsumexp, softmax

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
from cmodel_jax.vision.images import Source, WorkingImage, list_images, read_image, rescale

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


Seen = tuple[Source, WorkingImage, Scenes]  # with a scene for each scale


@dataclass(frozen=True, eq=False)
class Recognizer:
    """What `cm.learn` returns. Images are a folder, a file, an array, or a list of those.

    The score is the log odds of the object at even prior odds: `slope` * log R + `intercept`,
    where R is the mean over copies of the image resized by each of `scales`.
    """

    method: str
    detector: TemplateDetector
    model: Constellation  # its types are the detector's
    max_side: int  # larger images shrink to this
    scales: tuple[float, ...]
    slope: float
    intercept: float
    history: Float[np.ndarray, "iterations"]  # of EM's objective

    def score(self, images: Any) -> Float[np.ndarray, "I"]:
        """The log odds that each image shows the object."""
        batches = self._batches(list_images(images), None)
        ratios = (self._log_ratios([seen[2] for seen in batch]) for batch in batches)
        return np.array([score for each in ratios for score in self._scores(each)])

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
            log_ratios = self._log_ratios(scenes)
            scores = self._scores(log_ratios).tolist()
            objects = self._objects(working, scenes, log_ratios, top)
            for source, score, found in zip(sources, scores, objects, strict=True):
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
            copies = [rescale(image.pixels, scale) for scale in self.scales]
            return source, image, Scenes.concatenate([self.detector(copy) for copy in copies])

        seen = filter(None, track(thread_map(look, sources), "Detecting", len(sources)))
        while batch := list(itertools.islice(seen, _BATCH)):
            yield batch

    @functools.cached_property
    def _layout(self) -> Layout:
        return layout_for_at_most(
            self.detector.count, self.model.part_types, _BATCH * len(self.scales)
        )

    @functools.cached_property
    def _visible_model(self) -> Constellation:
        """The model given that some part is found, whose best hypothesis always has a place."""
        log_table = np.append(-np.inf, np.asarray(self.model.presence.log_table())[1:])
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
        margin = np.array([[len(template) / 2] for template in self.detector.templates])

        def has_more(i: int) -> bool:
            wanted = self._scores(log_ratios[i]) > 0 if top is None else len(objects[i]) < top
            return bool(wanted) and len(scenes[i].points) > 0

        while active := list(filter(has_more, active)):
            levels = [np.where(scenes[i].sizes, log_ratios[i], -np.inf).argmax() for i in active]
            chosen = [scenes[i][[level]] for i, level in zip(active, levels, strict=True)]
            located = self._visible_model.locate(Scenes.concatenate(chosen), layout=self._layout)
            for i, scene, best, positions in zip(active, chosen, *located, strict=True):
                image, extent = images[i], scene.extent[0]
                corners = np.array([(positions - margin).min(0), (positions + margin).max(0)])
                corners = image.to_original(corners, extent)
                points = image.to_original(positions, extent).round(2).tolist()
                objects[i].append(
                    FoundObject(
                        score=float(self._scores(log_ratios[i])),
                        box=(corners + 0.5).clip(0, image.original_shape).ravel().round(2).tolist(),
                        component=0,
                        parts=[p if j >= 0 else None for p, j in zip(points, best, strict=True)],
                    )
                )
                every = image.to_original(scenes[i].points, scenes[i].extent[scenes[i].scene_index])
                scenes[i] = scenes[i].where(((every < corners[0]) | (every > corners[1])).any(1))
            log_ratios[active] = self._log_ratios([scenes[i] for i in active])
        return objects
