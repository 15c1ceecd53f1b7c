"""Learn each component's outline from where a recognizer finds its training objects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cmodel_jax.parallel import thread_map
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.outline import Outline
from cmodel_jax.vision.images import Source, evenly, read_image

_IMAGES = 80  # at most, times the number of components


def with_outlines(recognizer: Recognizer, images: Sequence[Source]) -> Recognizer:
    chosen = evenly(images, _IMAGES * recognizer.n_components)
    read = thread_map(lambda source: read_image(source, recognizer.max_side), chosen)
    records = recognizer.detect(chosen, top=1)
    every = [(image, f) for image, r in zip(read, records, strict=True) for f in r["objects"]]
    own = (
        [(image, found) for image, found in every if found["component"] == k]
        for k in range(recognizer.n_components)
    )
    changes: dict[str, Any] = {"outlines": tuple(Outline.learn(s) if s else None for s in own)}
    if exhaustive := getattr(recognizer, "exhaustive", None):
        changes["exhaustive"] = replace(exhaustive, **changes)
    return replace(recognizer, **changes)
