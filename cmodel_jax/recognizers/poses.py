"""Search over angle and size, for any recognizer (section 3.3.2 of the thesis)."""

from collections.abc import Sequence

import numpy as np
from scipy.special import logsumexp

from cmodel_jax.errors import require
from cmodel_jax.recognizers.records import (
    FoundObject,
    Verdict,
    corners_of,
    each_once,
    found_object,
    places_of,
)
from cmodel_jax.vision.images import WorkingImage
from cmodel_jax.vision.poses import Pose

MAX_ANGLES = 360


def check_scales(scales: Sequence[float]) -> None:
    require(len(scales) and all(0 < s <= 4 for s in scales), "scales must be above 0 and up to 4")


def list_poses(angles: int, scales: Sequence[float]) -> list[Pose]:
    require(angles in range(1, MAX_ANGLES + 1), f"angles must be a count from 1 to {MAX_ANGLES}")
    check_scales(scales)
    return [
        Pose(2 * np.pi * k / angles, float(zoom)) for zoom in scales for k in range(int(angles))
    ]


def merged(
    image: WorkingImage, poses: Sequence[Pose], verdicts: Sequence[Verdict], top: int | None
) -> Verdict:
    """From the verdicts on the copies. Poses are equally likely, so the odds are their mean."""
    cost = float(np.log(len(poses)))
    every = [
        _in_original(image, pose, found, found["score"] - cost)
        for pose, (_, objects) in zip(poses, verdicts, strict=True)
        for found in objects
    ]
    scores = logsumexp([score for score, _ in verdicts], 0) - cost
    return scores, each_once(every, top)


def _in_original(image: WorkingImage, pose: Pose, found: FoundObject, score: float) -> FoundObject:
    """The box becomes that of the ellipse in it, which does not grow by being turned."""

    def back(points: np.ndarray) -> np.ndarray:
        return image.to_original(pose.back(points, image.pixels.shape))

    corners = corners_of(found)
    centre, *ends = back(
        corners.mean(0) + np.vstack([[0, 0], np.diag(np.ptp(corners, axis=0) / 2)])
    )
    half = np.hypot(*(ends - centre))
    points = back(places_of(found)).clip(0, np.subtract(image.original_shape, 1))
    present = np.isfinite(points).all(1)
    box = np.array([centre - half, centre + half])
    return found_object(image.original_shape, score, box, points, present, found["component"])
