"""Add a part to a fitted model, whose other parts keep what they have learned (7.8.1)."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.linalg import block_diag

from cmodel_jax.errors import require
from cmodel_jax.learning.alignment import Offsets, Peak
from cmodel_jax.learning.fitting import fit
from cmodel_jax.learning.runs import FitResult, plans_for_learning
from cmodel_jax.learning.units import require_points_of
from cmodel_jax.model import queries
from cmodel_jax.model.attributes import GaussianAttributes
from cmodel_jax.model.constellation import Constellation, number_parts
from cmodel_jax.model.presence import IndependentPresence, JointPresence
from cmodel_jax.model.shape import GaussianShape, NormalShape
from cmodel_jax.model.star import StarShape
from cmodel_jax.scenes import Scenes

_PRESENCE = 0.5
_MAX_PAIRS = 5_000_000


def grow(model: Constellation, scenes: Scenes, part_type: int | str, **options: Any) -> FitResult:
    """Fit the model with one more part, its last. `options` are those of `fit`.

    The part starts where the points of its type that no other part takes recur most, measured
    from where the model finds the object.
    """
    require(
        isinstance(model.shape, GaussianShape | StarShape)
        and isinstance(model.presence, IndependentPresence | JointPresence)
        and isinstance(model.attributes, GaussianAttributes | None),
        "grow cannot add a part to a shape, presence or attributes of your own",
    )
    require(not model.is_posed, "grow cannot add a part to a posed shape")
    ((new,), _) = number_parts([part_type], model.type_names)
    require(model.type_names or not isinstance(part_type, str), "the model's types are numbered")
    require(new < model.clutter.n_types, f"the model has no clutter of type {new}")
    own = model.renumber(scenes)
    require_points_of(own, [new], model.type_names)

    (planned,) = plans_for_learning(model, scenes, options.get("method", "auto"), 1)
    marginals = np.hstack(queries.marginals(model, scenes, planned)[1])
    anchor = int(np.argmax(marginals.sum(1))) if model.shape.invariance == "translation" else None
    rows = None if anchor is None else np.flatnonzero(marginals[anchor] > 1e-3)
    require(rows is None or len(rows), "the model finds none of its parts in these scenes")
    offsets = Offsets(own, rows, new, _MAX_PAIRS)
    weight = np.ones(len(scenes)) if rows is None else marginals[anchor, rows]
    peak = offsets.peak(weight, (1 - marginals.sum(0)).clip(0)[offsets.point])

    presence: Any = model.presence
    if isinstance(presence, JointPresence):
        presence = JointPresence(presence.table[..., None] * jnp.array([1 - _PRESENCE, _PRESENCE]))
    else:
        presence = IndependentPresence(jnp.append(presence.probs, _PRESENCE))
    attributes: Any = model.attributes
    if attributes is not None:
        attributes = replace(
            attributes,
            part_mean=jnp.vstack([attributes.part_mean, attributes.clutter_mean[new]]),
            part_std=jnp.vstack([attributes.part_std, attributes.clutter_std[new]]),
        )
    types, shape = (*model.part_types, new), _with_part(model.shape, anchor, peak)
    larger = Constellation(types, shape, presence, model.clutter, attributes, model.type_names)
    return fit(scenes, init=larger, **options)


def _with_part(shape: Any, anchor: int | None, peak: Peak) -> NormalShape:
    mean = np.asarray(shape.mean, float) + (shape.origin or 0)
    mean = np.vstack([mean, peak.offset + (0 if anchor is None else mean[anchor])])
    if isinstance(shape, StarShape):
        return StarShape(mean, np.vstack([shape.variance, peak.std**2]), shape.landmark)
    cov = block_diag(shape.cov, np.diag(peak.std**2))
    return GaussianShape(mean, cov.diagonal() if shape.diagonal else cov, shape.invariance)
