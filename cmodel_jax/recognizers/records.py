"""What a recognizer reports."""

from typing import TypedDict

import numpy as np
from jaxtyping import Float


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


def wants_more(found: int, score: float, top: int | None) -> bool:
    """Whether to list one more object, of this score."""
    return bool(score > 0) if top is None else found < top
