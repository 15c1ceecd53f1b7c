"""Data to try the package on: images from those that scikit-image ships, and simulated points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation
from skimage import data

from cmodel_jax.scenes import Scenes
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


class Simulated(NamedTuple):
    scenes: Scenes  # one, in order of the first coordinate
    instances: np.ndarray  # (M, F): each part's point, or -1 where it is missing
    part_types: np.ndarray  # (F,)
    mean: np.ndarray  # (F, D)
    centres: np.ndarray  # (M, D)


def spike_sequences(
    seed: int = 0,
    *,
    spikes: int = 100_000,
    instances: int = 300,
    seconds: float = 1000.0,
    neurons: int = 100,
    parts: int = 8,
    span: float = 0.1,
    jitter: float = 0.002,
    presence: float = 0.8,
    bursts: float = 0.0,
    burst_width: float = 0.03,
) -> Simulated:
    """One recording, in which `parts` of the neurons now and then fire in order within `span`.

    The neurons' rates are log-normal. A share `bursts` of the other spikes falls in Gaussian bursts
    of 50 spikes on average, which all neurons share, each with a strength of its own.
    """
    rng = np.random.default_rng(seed)
    part_types, mean = (
        rng.permutation(neurons)[:parts],
        np.sort(rng.uniform(0, span, (parts, 1)), 0),
    )
    shown = rng.random((instances, parts)) < presence
    places = rng.uniform(0, seconds - span, (instances, 1, 1)) + mean
    count, rates = spikes - shown.sum(), rng.lognormal(0, 0.5, neurons)
    in_bursts, strengths = round(bursts * count), rates * rng.lognormal(0, 0.5, neurons)
    onsets = rng.uniform(0, seconds, in_bursts // 50 + 1)
    times = rng.normal(rng.choice(onsets, in_bursts), burst_width) % seconds
    times = np.append(times, rng.uniform(0, seconds, count - in_bursts))
    each = (strengths, in_bursts), (rates, count - in_bursts)
    types = np.concatenate([rng.choice(neurons, n, p=own / own.sum()) for own, n in each])
    motif = places, shown, part_types, mean
    return _among(times[:, None], types, [seconds], *motif, rng.normal(0, jitter, places.shape))


def complexes(
    seed: int = 0,
    *,
    points: int = 100_000,
    instances: int = 300,
    extent: tuple[float, ...] = (2000.0, 2000.0, 1000.0),
    types: int = 4,
    parts: int = 8,
    radius: float = 20.0,
    jitter: float = 1.0,
    presence: float = 0.8,
) -> Simulated:
    """One field of molecules, in two or three dimensions, with complexes at any angle."""
    rng, dims = np.random.default_rng(seed), len(extent)
    part_types, mean = np.arange(parts) % types, rng.normal(size=(parts, dims))
    mean *= radius * rng.uniform(0.6, 1, (parts, 1)) / np.linalg.norm(mean, axis=1, keepdims=True)
    about_z = Rotation.from_rotvec(rng.uniform(0, 2 * np.pi, (instances, 1)) * [0, 0, 1])
    turns = (about_z if dims == 2 else Rotation.random(instances, rng)).as_matrix()[:, :dims, :dims]
    places = rng.uniform(radius, np.subtract(extent, radius), (instances, 1, dims))
    shown = rng.random((instances, parts)) < presence
    clutter = rng.uniform(0, extent, (points - shown.sum(), dims))
    motif = places + mean @ turns.mT, shown, part_types, mean
    noise = rng.normal(0, jitter, motif[0].shape)
    return _among(clutter, rng.integers(types, size=len(clutter)), extent, *motif, noise)


def _among(
    clutter: np.ndarray,
    types: np.ndarray,
    extent: Sequence[float],
    places: np.ndarray,
    shown: np.ndarray,
    part_types: np.ndarray,
    mean: np.ndarray,
    noise: np.ndarray,
) -> Simulated:
    points = np.vstack([(places + noise)[shown], clutter])
    types, order = np.append(part_types[shown.nonzero()[1]], types), np.argsort(points[:, 0])
    instances = np.full(shown.shape, -1)
    instances[shown] = np.argsort(order)[: shown.sum()]
    scenes = Scenes.from_points([points[order]], [types[order]], extent)
    return Simulated(scenes, instances, part_types, mean - mean.mean(0), places.mean(1))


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
