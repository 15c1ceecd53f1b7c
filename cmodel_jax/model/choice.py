"""Choose how to sum the hypotheses."""

import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Int

from cmodel_jax.errors import require
from cmodel_jax.inference import star
from cmodel_jax.inference.exact import Exact
from cmodel_jax.inference.plan import MAX_HYPOTHESES, MAX_PARTS
from cmodel_jax.inference.pruned import Search
from cmodel_jax.inference.scenewise import SceneWise
from cmodel_jax.inference.shortlist import Shortlist
from cmodel_jax.inference.xla import is_traced, is_tracing
from cmodel_jax.model.shape import NormalShape
from cmodel_jax.model.star import StarShape
from cmodel_jax.scenes import Scenes

if TYPE_CHECKING:
    from cmodel_jax.model.constellation import Constellation

Method = str | SceneWise | Shortlist
Sum = Exact | SceneWise | Shortlist

_NAMES = ("auto", "exact", "pruned", "star")
_SEARCH = Search()
# In hypotheses' worth of time: searching one scene, and compiling the search.
_SEARCH_WORK, _COMPILE_WORK = 3e6, 2e10
_POSED_WORK = 100  # such hypotheses go through the general kernel


def choose_method(
    model: "Constellation", scenes: Scenes, method: Method, search: Search | None, reuse: int
) -> Sum:
    """`search` replaces the one that "auto" takes, and `reuse` is how often the sum will run."""
    is_given = isinstance(method, SceneWise | Shortlist)
    require(is_given or method in _NAMES, f"method is {method!r}, not in {_NAMES}")
    is_normal = isinstance(model.shape, NormalShape)
    if method == "exact" or (method == "auto" and not is_normal):
        return Exact()
    require(is_normal, "pruned search and the star's sum need a Gaussian shape")
    if method == "auto":
        return _fastest(model, scenes, reuse) or search or _SEARCH
    if method != "star":
        return _SEARCH if isinstance(method, str) else method
    require(isinstance(model.shape, StarShape), "the method 'star' needs a StarShape")
    if model.is_posed:
        return star.StarSum()
    found: Any = _star_sum(model.shape, scenes)
    require(found, "the star's grid cannot be chosen under jit: pass model.plan(scenes, 'star')")
    require(
        math.prod(found.cells) <= star.MAX_CELLS,
        f"the star needs a grid of more than {star.MAX_CELLS:,} cells here: use method='auto'",
    )
    return found


def part_counts(model: "Constellation", scenes: Scenes) -> Int[np.ndarray, "I F"]:
    """The candidates for each part. The scenes keep them."""
    key = (model.part_types, model.type_names, model.clutter.n_types)
    if key not in scenes.plans:
        counts = model.renumber(scenes).counts(model.clutter.n_types)
        scenes.plans[key] = counts[:, model.part_types]
    return scenes.plans[key]


def exact_work(model: "Constellation", scenes: Scenes) -> np.ndarray:
    """Each scene's hypotheses, plus its patterns' time in hypotheses. Infinite past the limit."""
    counts, parts = part_counts(model, scenes), len(model.part_types)
    if parts > MAX_PARTS:
        return np.full(len(counts), np.inf)
    return (counts + 1.0).prod(1) * (_POSED_WORK if model.is_posed else 1) + 100 * 2**parts


def _fastest(model: "Constellation", scenes: Scenes, reuse: int) -> Exact | star.StarSum | None:
    """A method that is right and beats search, if there is one."""
    parts = len(model.part_types)
    if parts <= MAX_PARTS:
        whitenings = 2**parts * 100 * parts**3
        work = exact_work(model, scenes).sum() + whitenings
        enough = np.inf if is_tracing(model) else _SEARCH_WORK * len(scenes) + _COMPILE_WORK / reuse
        if work <= min(enough, MAX_HYPOTHESES):
            return Exact()
    if (
        not isinstance(model.shape, StarShape)
        or model.is_posed
        or len(set(model.part_types)) < parts
    ):
        return None
    found = _star_sum(model.shape, scenes) if model.has_independent_parts else None
    return found if found and math.prod(found.cells) <= star.MAX_CELLS else None


def _star_sum(shape: Any, scenes: Scenes) -> star.StarSum | None:
    """With a grid that suits the shape as it is now, unless its values are not known."""
    values = [jax.lax.stop_gradient(a) if is_traced(a) else a for a in (shape.mean, shape.variance)]
    if any(map(is_traced, values)):
        return None
    if "span" not in scenes.plans:
        starts = scenes.starts[scenes.sizes > 0]
        low, high = (f.reduceat(scenes.points, starts) for f in (np.minimum, np.maximum))
        scenes.plans["span"] = (high - low).max(0, initial=0)
    mean, variance = (np.asarray(a, float)[shape.leaves] for a in values)
    cells = star.grid_cells(scenes.plans["span"] + np.ptp(mean, 0), variance)
    return star.StarSum(shape.landmark, cells)
