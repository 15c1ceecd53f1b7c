"""What a recognizer reports."""

from typing import NotRequired, TypedDict

import numpy as np
from jaxtyping import Float

_OVERLAP = 0.3  # of the smaller box, past which two searches found one object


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
    # If asked for: as in `Assignment`, with None for undecided.
    responsibilities: NotRequired[list[float]]
    component: NotRequired[int | None]
    mask: NotRequired[str]  # the file that `cmodel detect --masks` wrote


# An image's score and objects. With several components, the odds are split among them.
Verdict = tuple[float | Float[np.ndarray, "K"], list[FoundObject]]


def found_object(
    shape: tuple[int, int],
    score: float,
    corners: Float[np.ndarray, "2 2"],
    points: Float[np.ndarray, "F 2"],
    present: np.ndarray,
    component: int = 0,
) -> FoundObject:
    """From positions in the pixels of an original of this shape."""
    return FoundObject(
        score=float(score),
        box=(corners + 0.5).clip(0, shape).ravel().round(2).tolist(),
        component=component,
        parts=[
            p if seen else None for p, seen in zip(points.round(2).tolist(), present, strict=True)
        ],
    )


def places_of(found: FoundObject) -> Float[np.ndarray, "F 2"]:
    """NaN for a part that was not found."""
    return np.array([part or [np.nan] * 2 for part in found["parts"]])


def corners_of(found: FoundObject) -> Float[np.ndarray, "2 2"]:
    """As `found_object` was given them."""
    return np.reshape(found["box"], (2, 2)) - 0.5


def wants_more(found: int, score: float, top: int | None) -> bool:
    """Whether to list one more object, of this score."""
    return bool(score > 0) if top is None else found < top


def each_once(every: list[FoundObject], top: int | None) -> list[FoundObject]:
    """From several searches of one image. The odds of those that found one object add up."""
    distinct: list[FoundObject] = []
    for found in sorted(every, key=_weakness):
        if same := next((better for better in distinct if _overlap(found, better)), None):
            same["score"] = float(np.logaddexp(same["score"], found["score"]))
        else:
            distinct.append(found)
    return best_of(distinct, top)


def best_of(objects: list[FoundObject], top: int | None) -> list[FoundObject]:
    ranked = enumerate(sorted(objects, key=_weakness))
    return [found for k, found in ranked if wants_more(k, found["score"], top)]


def _weakness(found: FoundObject) -> float:
    return -found["score"]


def _overlap(one: FoundObject, other: FoundObject) -> bool:
    boxes = np.reshape([one["box"], other["box"]], (2, 2, 2))
    shared = (boxes[:, 1].min(0) - boxes[:, 0].max(0)).clip(0).prod()
    return bool(shared > _OVERLAP * np.ptp(boxes, axis=1).prod(1).min())
