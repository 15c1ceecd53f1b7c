"""Recognizers that were trained apart, as the components of one (experiment 5d)."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from cmodel_jax.errors import require
from cmodel_jax.model.assignment import as_weights
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.recognizers.base import OnError, Recognizer
from cmodel_jax.recognizers.records import FoundObject, Verdict, each_once
from cmodel_jax.vision.images import Source
from cmodel_jax.vision.poses import Pose


@dataclass(frozen=True, eq=False)
class MixedRecognizer(Recognizer):
    """Its odds are the weighted mean of its members'. Their components are numbered in turn."""

    members: tuple[Recognizer, ...]
    weights: Float[np.ndarray, "M"]

    @property
    def n_components(self) -> int:
        return sum(member.n_components for member in self.members)

    def _verdicts(
        self, sources: list[Source], top: int | None, on_error: OnError, poses: list[Pose]
    ) -> Iterator[tuple[Source, Verdict]]:
        handlers = [on_error] + [on_error and (lambda _: None)] * (len(self.members) - 1)
        streams = (
            member._verdicts(sources, top, handler, poses)
            for member, handler in zip(self.members, handlers, strict=True)
        )
        log_weights = np.log(np.asarray(self.weights, float).clip(1e-30))
        for row in zip(*streams, strict=True):
            scores: list[float] = []
            every: list[FoundObject] = []
            for log_weight, (_, (own, objects)) in zip(log_weights, row, strict=True):
                for found in objects:
                    found["score"] += float(log_weight)
                    found["component"] += len(scores)
                scores.extend(np.atleast_1d(own) + log_weight)
                every += objects
            yield row[0][0], (np.array(scores), each_once(every, top))


def merge(models: Iterable[Any], weights: Any = None) -> Any:
    """One mixture, from recognizers of any method or from models for points of the same types.

    `weights` say how common each one's object is; by default all are equally so.
    """
    models = list(models)
    if not any(isinstance(model, Recognizer) for model in models):
        return Mixture.merge(models, weights)
    alike = all(isinstance(model, Recognizer) for model in models)
    require(alike, "a model for points cannot be merged with one for images")
    methods = dict.fromkeys(model.method for model in models)
    return MixedRecognizer(
        method=" + ".join(methods),
        max_side=max(model.max_side for model in models),
        slope=1.0,
        intercept=0.0,
        history=np.concatenate([model.history for model in models]),
        members=tuple(replace(model, outlines=()) for model in models),
        weights=np.asarray(as_weights(weights, len(models))),
        outlines=tuple(own for m in models for own in m.outlines or [None] * m.n_components),
    )
