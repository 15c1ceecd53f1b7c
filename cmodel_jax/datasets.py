"""Images to try the package on, made from the photographs that scikit-image ships."""

from typing import NamedTuple

import numpy as np
from skimage import data

from cmodel_jax.vision.images import read_image, rescale

# No photograph is in both halves, and none shows a human face.
_TRAIN_PHOTOGRAPHS = ("brick", "chelsea", "coins", "grass", "page", "rocket", "clock", "cell")
_TEST_PHOTOGRAPHS = ("coffee", "gravel", "immunohistochemistry", "moon", "text")
_TRAIN_FACES = 60  # of the 100
_FACE_SIDE = 75
_ZOOM = 1.5  # of the photographs, which would otherwise be far sharper than the enlarged faces
_SCENE_SHAPE = (120, 154)


class Split(NamedTuple):
    images: list[np.ndarray]  # each with one face
    background: list[np.ndarray]
    boxes: np.ndarray  # (top, left, bottom, right) of each face, for scoring only


def faces_in_clutter(seed: int = 0) -> tuple[Split, Split]:
    """A training and a test split that share neither a face nor a photograph.

    The faces are scikit-image's `lfw_subset`, from Labeled Faces in the Wild (Huang, Ramesh, Berg
    and Learned-Miller, 2007). Its crops without a face are pasted into the backgrounds in the same
    way, so that the pasting gives nothing away. Each crop is used twice, once mirrored.
    """
    rng = np.random.default_rng(seed)
    faces, others = np.split(data.lfw_subset(), 2)
    train, test = slice(_TRAIN_FACES), slice(_TRAIN_FACES, None)
    return (
        _split(faces[train], others[train], _TRAIN_PHOTOGRAPHS, rng),
        _split(faces[test], others[test], _TEST_PHOTOGRAPHS, rng),
    )


def _split(
    faces: np.ndarray, others: np.ndarray, names: tuple[str, ...], rng: np.random.Generator
) -> Split:
    photographs = [rescale(read_image(getattr(data, name)()).pixels, _ZOOM) for name in names]
    faces, others = (np.concatenate([crops, crops[..., ::-1]]) for crops in (faces, others))
    images, boxes = zip(*(_paste(face, photographs, rng) for face in faces), strict=True)
    background = [_paste(other, photographs, rng)[0] for other in others]
    return Split(list(images), background, np.array(boxes))


def _paste(
    crop: np.ndarray, photographs: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    photograph = photographs[rng.integers(len(photographs))]
    top, left = rng.integers(np.subtract(photograph.shape, _SCENE_SHAPE) + 1)
    scene = photograph[top : top + _SCENE_SHAPE[0], left : left + _SCENE_SHAPE[1]].copy()
    enlarged = rescale(crop.astype(np.float32), _FACE_SIDE / len(crop))
    fade = np.minimum(np.minimum(np.arange(_FACE_SIDE), np.arange(_FACE_SIDE)[::-1]) / 4, 1)
    top, left = corner = rng.integers(np.subtract(_SCENE_SHAPE, _FACE_SIDE) + 1)
    window = scene[top : top + _FACE_SIDE, left : left + _FACE_SIDE]
    window += np.outer(fade, fade) * (enlarged - window)
    return scene.clip(0, 1), np.append(corner, corner + _FACE_SIDE)
