"""What every method's result offers: scores and detections for images."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit, logsumexp, softmax

from cmodel_jax import storage
from cmodel_jax.errors import InputError, require
from cmodel_jax.model.assignment import UNDECIDED, Assignment, decide
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import track
from cmodel_jax.recognizers.outline import Outline
from cmodel_jax.recognizers.poses import list_poses, merged
from cmodel_jax.recognizers.records import Detection, Verdict
from cmodel_jax.recognizers.report import Report
from cmodel_jax.vision.images import Source, WorkingImage, list_images, one_image, read_image
from cmodel_jax.vision.poses import Pose

_UPRIGHT = [Pose()]

OnError = Callable[[InputError], None] | None


@dataclass(frozen=True, eq=False)
class Recognizer:
    """What `cm.learn` returns. Images are a folder, a file, an array, or a list of those.

    The score is the log odds of the object at even prior odds: `slope` * log R + `intercept`.
    """

    method: str
    max_side: int  # larger images shrink to this
    slope: float
    intercept: float
    history: Float[np.ndarray, "iterations"]  # of the objective that learning raised
    _: KW_ONLY
    report: Report | None = None
    outlines: tuple[Outline | None, ...] = ()  # of each component that was seen

    batch_size: ClassVar[int] = 1

    @property
    def n_components(self) -> int:
        return 1

    def score(
        self, images: Any, *, angles: int = 1, scales: Sequence[float] = (1.0,)
    ) -> Float[np.ndarray, "I"]:
        """The log odds that each image shows the object. The options are those of `detect`."""
        return logsumexp(self._component_scores(images, list_poses(angles, scales)), 1)

    def assign(
        self, images: Any, *, angles: int = 1, scales: Sequence[float] = (1.0,)
    ) -> Assignment:
        """Whether each image shows an object, and of which component."""
        scores = self._component_scores(images, list_poses(angles, scales))
        return Assignment.of(expit(logsumexp(scores, 1)), softmax(scores, 1))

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
        on_error: OnError = None,
        *,
        angles: int = 1,
        scales: Sequence[float] = (1.0,),
        responsibilities: bool = False,
    ) -> Iterator[Detection]:
        """`detect`, in constant memory. `on_error` is told of unreadable images, if given.

        With `responsibilities`, the records also hold what `assign` says.
        """
        require(top is None or top > 0, "top must be at least 1")
        verdicts = self._tracked(images, top, on_error, list_poses(angles, scales))
        return (_record(*each, responsibilities) for each in verdicts)

    def mask(self, image: Any, record: Detection | None = None) -> Int[np.ndarray, "H W"]:
        """0 for the background, and k + 1 on the object k of `record`, by default `detect`'s."""
        source = one_image(image)
        seen, objects = (
            read_image(source, self.max_side),
            (record or self.detect(source)[0])["objects"],
        )
        labels = np.zeros(seen.original_shape, np.min_scalar_type(len(objects)))
        for k, found in reversed(list(enumerate(objects, 1))):
            own = self.outlines[found["component"]] if self.outlines else None
            labels[(own or Outline.of_boxes([found])).mask(seen, found) > 0.5] = k
        return labels

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    def _look(self, image: WorkingImage, top: int | None) -> Any:
        """The work on one image, which runs on threads."""
        raise NotImplementedError

    def _judge(self, looks: Sequence[Any], top: int | None) -> Sequence[Verdict]:
        """Any work that is left, on up to `batch_size` images at once."""
        return looks

    def _look_in_poses(
        self, image: WorkingImage, poses: Sequence[Pose], top: int | None
    ) -> list[Any]:
        """`_look` at each copy of the image, as if the copy were an original."""
        copies = (pose.applied(image.pixels).clip(0, 1) for pose in poses)
        return [self._look(WorkingImage(copy, copy.shape), top) for copy in copies]

    def _component_scores(self, images: Any, poses: list[Pose]) -> Float[np.ndarray, "I K"]:
        scores = [score for _, (score, _) in self._tracked(images, 0, None, poses)]
        return np.array(scores).reshape(-1, self.n_components)

    def _tracked(
        self, images: Any, top: int | None, on_error: OnError, poses: list[Pose]
    ) -> Iterator[tuple[Source, Verdict]]:
        sources = list_images(images)
        yield from track(self._verdicts(sources, top, on_error, poses), "Detecting", len(sources))

    def _verdicts(
        self, sources: list[Source], top: int | None, on_error: OnError, poses: list[Pose]
    ) -> Iterator[tuple[Source, Verdict]]:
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

        seen, size = filter(None, thread_map(look, sources)), self.batch_size
        for batch in itertools.batched(seen, max(size // len(poses), 1), strict=False):
            looks = [each for *_, own in batch for each in own]
            shares = (self._judge(own, top) for own in itertools.batched(looks, size, strict=False))
            verdicts = itertools.chain.from_iterable(shares)
            for source, image, _ in batch:
                own = list(itertools.islice(verdicts, len(poses)))
                yield source, own[0] if poses == _UPRIGHT else merged(image, poses, own, top)


def _record(source: Source, verdict: Verdict, with_responsibilities: bool) -> Detection:
    scores, file = np.atleast_1d(verdict[0]), str(source) if isinstance(source, Path) else None
    score = float(logsumexp(scores))
    record = Detection(file=file, score=score, probability=float(expit(score)), objects=verdict[1])
    if with_responsibilities:
        shares = softmax(scores)
        record["responsibilities"], component = shares.tolist(), int(decide(shares))
        record["component"] = None if component == UNDECIDED else component
    return record
