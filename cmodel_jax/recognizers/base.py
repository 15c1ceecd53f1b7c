"""What every method's result offers: scores and detections for images."""

import abc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from cmodel_jax import storage
from cmodel_jax.errors import InputError
from cmodel_jax.model.component import require
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import track
from cmodel_jax.recognizers.poses import list_poses, merged
from cmodel_jax.recognizers.records import Detection, Verdict
from cmodel_jax.vision.images import Source, WorkingImage, list_images, read_image
from cmodel_jax.vision.poses import Pose

_UPRIGHT = [Pose()]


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

    def score(
        self, images: Any, *, angles: int = 1, scales: Sequence[float] = (1.0,)
    ) -> Float[np.ndarray, "I"]:
        """The log odds that each image shows the object. The options are those of `detect`."""
        records = self._records(images, 0, None, list_poses(angles, scales))
        return np.array([record["score"] for record in records])

    def detect(
        self,
        images: Any,
        top: int | None = None,
        *,
        angles: int = 1,
        scales: Sequence[float] = (1.0,),
    ) -> list[Detection]:
        """One record per image: its objects with a score above 0, or its `top` best however weak.

        Positions are in the pixels of the upright image as given. The image is tried at so many
        `angles`, evenly spaced, and resized by each of `scales`.
        """
        return list(self.iter_detect(images, top, angles=angles, scales=scales))

    def iter_detect(
        self,
        images: Any,
        top: int | None = None,
        on_error: Callable[[InputError], None] | None = None,
        *,
        angles: int = 1,
        scales: Sequence[float] = (1.0,),
    ) -> Iterator[Detection]:
        """`detect`, in constant memory. `on_error` is told of unreadable images, if given."""
        require(top is None or top > 0, "top must be at least 1")
        return self._records(images, top, on_error, list_poses(angles, scales))

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    @abc.abstractmethod
    def _look(self, image: WorkingImage, top: int | None) -> Any:
        """The work on one image, which runs on threads."""

    def _judge(self, looks: Sequence[Any], top: int | None) -> Sequence[Verdict]:
        """Any work that is left, on up to `batch_size` images at once."""
        return looks

    def _look_in_poses(
        self, image: WorkingImage, poses: Sequence[Pose], top: int | None
    ) -> list[Any]:
        """`_look` at each copy of the image, as if the copy were an original."""
        copies = (pose.applied(image.pixels).clip(0, 1) for pose in poses)
        return [self._look(WorkingImage(copy, copy.shape), top) for copy in copies]

    def _records(
        self,
        images: Any,
        top: int | None,
        on_error: Callable[[InputError], None] | None,
        poses: list[Pose],
    ) -> Iterator[Detection]:
        def look(source: Source) -> tuple[Source, WorkingImage, list[Any]] | None:
            try:
                image = read_image(source, self.max_side)
            except InputError as error:
                if on_error is None:
                    raise
                on_error(error)
                return None
            if poses == _UPRIGHT:
                return source, image, [self._look(image, top)]
            return source, image, self._look_in_poses(image, poses, top)

        sources, size = list_images(images), self.batch_size
        seen = filter(None, track(thread_map(look, sources), "Detecting", len(sources)))
        while batch := list(itertools.islice(seen, max(size // len(poses), 1))):
            looks = [each for *_, own in batch for each in own]
            shares = (self._judge(looks[i : i + size], top) for i in range(0, len(looks), size))
            verdicts = itertools.chain.from_iterable(shares)
            for source, image, _ in batch:
                own = list(itertools.islice(verdicts, len(poses)))
                score, objects = own[0] if poses == _UPRIGHT else merged(image, poses, own, top)
                file = str(source) if isinstance(source, Path) else None
                yield Detection(
                    file=file, score=score, probability=float(expit(score)), objects=objects
                )
