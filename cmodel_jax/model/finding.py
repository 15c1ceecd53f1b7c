"""Every object in each scene: take the best hypothesis, remove its points, and repeat."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int
from scipy.special import logsumexp

from cmodel_jax.model import queries
from cmodel_jax.model.choice import Method, choose_method
from cmodel_jax.model.planning import plan
from cmodel_jax.model.sites import Sought, all_instances, check_local, is_large
from cmodel_jax.ragged import ranks
from cmodel_jax.scenes import Scenes

if TYPE_CHECKING:
    from cmodel_jax.model.constellation import Constellation

_FEW_SCENES, _EMPTY_FOR_EACH = 20_000, 16


def find(
    models: Sequence["Constellation"],
    weights: Float[np.ndarray, "K"],
    scenes: Scenes,
    threshold: float,
    method: Method,
) -> dict[str, np.ndarray]:
    """The table of `Constellation.find`, for a mixture of these models."""
    if scenes.parents is not None or all(is_large(scenes, model) for model in models):
        for model in models:
            check_local(model)
        return find_locally([Sought(model) for model in models], scenes, threshold, method)
    parts, number = max(len(model.part_types) for model in models), ranks(scenes.sizes)
    sums = [choose_method(model, scenes, method, None, 1) for model in models]
    layouts: list[Any] = [None] * len(models)
    active, source = np.ones(len(scenes), bool), np.arange(len(scenes))
    rounds: list[tuple] = []
    while not rounds or active.any():
        # Finished scenes are emptied and only seldom dropped, so that rounds share compiled code.
        if len(scenes) > _FEW_SCENES + _EMPTY_FOR_EACH * active.sum():
            scenes, source = scenes[active], source[active]
            active, layouts = active[active], [None] * len(models)
        terms = np.zeros((len(models), len(scenes)))
        best = np.full((len(models), len(scenes), parts), -1)
        centres = np.zeros((len(models), len(scenes), scenes.dims))
        for k, model in enumerate(models):
            planned = plan(model, scenes, sums[k], previous=layouts[k])
            layouts[k], terms[k] = planned.layout, model.log_ratio(planned)
            best[k, :, : len(model.part_types)], positions = queries.locate(model, scenes, planned)
            centres[k] = positions.mean(1)
        terms += np.log(np.maximum(weights, 1e-30))[:, None]
        component, score = terms.argmax(0), logsumexp(terms, 0)
        best, centres = (each[component, np.arange(len(scenes))] for each in (best, centres))
        active &= (score > threshold) & (best >= 0).any(1)
        found, is_seen = np.flatnonzero(active), best[active] >= 0
        rows = (best[found] + scenes.starts[found, None])[is_seen]
        points = np.full(is_seen.shape, -1)
        points[is_seen] = number[rows]
        rounds.append((source[found], score[found], component[found], centres[found], points))
        keep = active[scenes.scene_index]
        keep[rows] = False
        scenes, number = scenes.where(keep), number[keep]

    return _table(*map(np.concatenate, zip(*rounds, strict=True)))


def find_locally(
    every: Sequence[Sought], scenes: Scenes, threshold: float, method: Method
) -> dict[str, np.ndarray]:
    """The same table, from scenes that are too large to be summed whole, or from their windows."""
    field, found, component = all_instances(every, scenes, method)
    (indices, parents), scene = field.scenes.numbers, field.scene_at(found.centres)
    centres = found.centres - field.corners[scene] + field.scenes.origin[scene]
    turned = {} if every[0].rotations is None else {"rotation": found.rotation}
    points = np.append(indices, -1)[found.rows]
    table = _table(parents[scene], found.scores, component, centres, points, **turned)
    return {name: values[table["score"] > threshold] for name, values in table.items()}


def points_of(table: Any) -> Int[np.ndarray, "M F"]:
    """The columns of the parts, from such a table or a data frame of it."""
    names = [
        name for name in getattr(table, "columns", table) if re.fullmatch(r"part\d+", str(name))
    ]
    return np.column_stack([np.asarray(table[name]) for name in names])


def _table(
    scene: np.ndarray,
    score: np.ndarray,
    component: np.ndarray,
    centres: np.ndarray,
    points: np.ndarray,
    **more: np.ndarray,
) -> dict[str, np.ndarray]:
    columns = {"scene": scene, "score": score, "component": component, **more}
    columns |= {f"x{d}": values for d, values in enumerate(centres.T)}
    columns |= {f"part{f}": values for f, values in enumerate(points.T)}
    order = np.lexsort((-score, scene))
    return {name: values[order] for name, values in columns.items()}
