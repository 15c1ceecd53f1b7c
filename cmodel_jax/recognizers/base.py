"""What every method's result offers: scores and detections for images."""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypedDict

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from cmodel_jax import storage
from cmodel_jax.errors import InputError
from cmodel_jax.model.component import require
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import track
from cmodel_jax.vision.images import Source, WorkingImage, list_images, read_image


class FoundObject(TypedDict):
    score: float
    box: list[float]  # (top, left, bottom, right)
    component: int
    parts: list[list[float] | None]  # (row, column), or None for a part that was not found


class Detection(TypedDict):
    file: str | None  # None for an array
    score: float
    probability: float
    objects: list[FoundObject]


Verdict = tuple[float, list[FoundObject]]  # an image's score and objects


@dataclass(frozen=True, eq=False)
class Recognizer(abc.ABC):
    """What `cm.learn` returns. Images are a folder, a file, an array, or a list of those.

    The score is the log odds of the object at even prior odds: `slope` * log R + `intercept`,
    where R is the mean over resized copies of the image.
    """

    method: str
    max_side: int  # larger images shrink to this
    slope: float
    intercept: float
    history: Float[np.ndarray, "iterations"]  # of the objective that learning raised

    batch_size: ClassVar[int] = 1

    def score(self, images: Any) -> Float[np.ndarray, "I"]:
        """The log odds that each image shows the object."""
        return np.array([record["score"] for record in self._records(images, 0, None)])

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
        return self._records(images, top, on_error)

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    @abc.abstractmethod
    def _look(self, image: WorkingImage, top: int | None) -> Any:
        """The work on one image, which runs on threads."""

    def _judge(self, looks: Sequence[Any], top: int | None) -> Sequence[Verdict]:
        """Any work that is left, on up to `batch_size` images at once."""
        return looks

    def _found(
        self,
        image: WorkingImage,
        score: float,
        corners: Float[np.ndarray, "2 2"],
        points: Float[np.ndarray, "F 2"],
        present: np.ndarray,
        component: int = 0,
    ) -> FoundObject:
        """From positions in the original's pixels."""
        return FoundObject(
            score=float(score),
            box=(corners + 0.5).clip(0, image.original_shape).ravel().round(2).tolist(),
            component=component,
            parts=[
                p if seen else None
                for p, seen in zip(points.round(2).tolist(), present, strict=True)
            ],
        )

    def _records(
        self, images: Any, top: int | None, on_error: Callable[[InputError], None] | None
    ) -> Iterator[Detection]:
        def look(source: Source) -> tuple[Source, Any] | None:
            try:
                image = read_image(source, self.max_side)
            except InputError as error:
                if on_error is None:
                    raise
                on_error(error)
                return None
            return source, self._look(image, top)

        sources = list_images(images)
        seen = filter(None, track(thread_map(look, sources), "Detecting", len(sources)))
        while batch := list(itertools.islice(seen, self.batch_size)):
            names, looks = zip(*batch, strict=True)
            for source, (score, objects) in zip(names, self._judge(looks, top), strict=True):
                file = str(source) if isinstance(source, Path) else None
                yield Detection(
                    file=file, score=score, probability=float(expit(score)), objects=objects
                )


def wants_more(found: int, score: float, top: int | None) -> bool:
    """Whether to list one more object, of this score."""
    return bool(score > 0) if top is None else found < top
