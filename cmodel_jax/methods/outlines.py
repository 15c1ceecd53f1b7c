"""Learn each component's outline from where a recognizer finds its training objects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cmodel_jax.parallel import thread_map
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.outline import Outline
from cmodel_jax.vision.images import Source, read_image

_IMAGES = 80  # for each component, at most


def with_outlines(recognizer: Recognizer, images: Sequence[Source]) -> Recognizer:
    count = min(len(images), _IMAGES * recognizer.n_components)
    chosen = [images[i] for i in np.linspace(0, len(images) - 1, count, dtype=int)]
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
