"""From images to the scenes that a model of regions is trained and validated on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from PIL import Image
from threadpoolctl import threadpool_limits

from cmodel_jax.errors import require
from cmodel_jax.methods.calibration import set_aside
from cmodel_jax.progress import map_with_bar
from cmodel_jax.scenes import Scenes
from cmodel_jax.vision.images import Source, read_image
from cmodel_jax.vision.patches import PatchBasis
from cmodel_jax.vision.region_detector import RegionDetector, Sighting

FEWEST_IMAGES = 5

_SIGHTINGS, _MOST_COPIES = 500, 12  # a small set is filled up with altered copies of its images
_CHECKED_IMAGES = 60
_BASIS_IMAGES = 30
_ZOOMS, _STRETCH, _TILT = (0.65, 1.25), 0.08, 0.15


class Side(NamedTuple):
    """The images with the object, or those without."""

    scenes: Scenes  # two for each image in turn, the first upright; then those of altered copies
    source: Int[np.ndarray, "S"]  # each scene's image
    images: list[np.ndarray]
    is_held: Bool[np.ndarray, "I"]
    tested: Int[np.ndarray, "T"]  # one of each held-out shot
    is_used: Bool[np.ndarray, "I"]

    @property
    def train(self) -> Scenes:
        return self.scenes[(self.is_used & ~self.is_held)[self.source]]

    @property
    def held(self) -> Scenes:
        """Those of other images, or the same if there are too few."""
        return self.scenes[self._checked[self.source]]

    @property
    def unused(self) -> Scenes:
        """Those of other kinds, or that lack the object."""
        return self.scenes[(~self.is_used & ~self.is_held)[self.source]]

    @property
    def held_images(self) -> list[np.ndarray]:
        return [self.images[i] for i in np.flatnonzero(self._checked)[:_CHECKED_IMAGES]]

    @property
    def originals(self) -> Scenes:
        return self.scenes[np.arange(len(self.images)) * 2]

    @property
    def _checked(self) -> Bool[np.ndarray, "I"]:
        held = self.is_used & self.is_held
        return held if held.any() else self.is_used

    def of_types(self, types: Sequence[int]) -> "Side":
        return self._replace(scenes=self.scenes.of_types(types))


class Examples(NamedTuple):
    detector: RegionDetector
    positive: Side
    negative: Side

    def of_types(self, types: Sequence[int]) -> "Examples":
        """With the points of these types only, which are renumbered in the order given."""
        detector = replace(self.detector, kinds=tuple(self.detector.kinds[t] for t in types))
        return Examples(detector, self.positive.of_types(types), self.negative.of_types(types))

    def among(self, images: Bool[np.ndarray, "I"]) -> "Examples":
        """With only these images of the object. If all of them are held out, they are not."""
        held = self.positive.is_held & (images & ~self.positive.is_held).any()
        return self._replace(positive=self.positive._replace(is_used=images, is_held=held))


def gather(
    images: Sequence[Source],
    background: Sequence[Source],
    kinds: tuple[str, ...],
    rng: np.random.Generator,
    regions: int,
    dimensions: int,
    oriented: bool,
    max_side: int,
) -> Examples:
    require(background, "this method needs background images")
    require(len(images) >= FEWEST_IMAGES, f"this method needs at least {FEWEST_IMAGES} images")
    require(1 <= regions <= 1000, f"regions must be from 1 to 1000, not {regions}")
    require(1 <= dimensions <= 256, f"dimensions must be from 1 to 256, not {dimensions}")
    both = [
        map_with_bar("Reading", lambda source: read_image(source, max_side).pixels, each)
        for each in (images, background)
    ]

    def some_patches(gray: list[np.ndarray], name: str) -> np.ndarray:
        def patches(i: int) -> np.ndarray:
            return Sighting(gray[i], kinds, regions, oriented).patches()

        chosen = rng.permutation(len(gray))[:_BASIS_IMAGES].tolist()
        found = np.concatenate(map_with_bar("Patches", patches, chosen))
        require(
            len(found) >= len(chosen), f"the {name} have too few regions: they are blank or tiny"
        )
        return found

    own = some_patches(both[0], "images of the object")
    basis = PatchBasis.fit(own, some_patches(both[1], "background images"), dimensions)
    detector = RegionDetector(kinds, regions, oriented, basis)
    return Examples(
        detector, _side(both[0], detector, False, rng), _side(both[1], detector, True, rng)
    )


def _side(
    gray: list[np.ndarray], detector: RegionDetector, may_mirror: bool, rng: np.random.Generator
) -> Side:
    """Each image is seen upright and tilted. If they are few, so are stretched copies."""
    held, tested = set_aside(gray, rng)
    count = max(len(gray), min(_SIGHTINGS, _MOST_COPIES * len(gray)))
    source, copy = np.arange(count) % len(gray), np.arange(count) // len(gray)
    low, high = np.log(_ZOOMS)
    zooms = np.exp(rng.uniform(low, high, (count, 1)) + rng.normal(0, _STRETCH, (count, 2)))
    tilts = rng.normal(0, _TILT, count)

    def scenes(i: int) -> Scenes:
        image = gray[source[i]]
        if copy[i]:
            height, width = np.maximum(np.rint(zooms[i] * image.shape), 1).astype(int)
            image = np.asarray(
                Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC)
            )
        seen = detector.sight(image[:, ::-1] if may_mirror and copy[i] % 2 else image)
        both = Scenes.concatenate([detector.describe(seen, turn) for turn in (0, tilts[i])])
        return replace(both, attributes=np.float32(both.attributes))  # they are most of the memory

    with threadpool_limits(1):  # the images keep the cores busy
        every = Scenes.concatenate(map_with_bar("Regions", scenes, range(count)))
    return Side(every, source.repeat(2), gray, held, tested, np.ones(len(gray), bool))
