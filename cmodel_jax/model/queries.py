"""What a model can say about scenes, by whichever method was planned."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cmodel_jax.errors import EstimateWarning
from cmodel_jax.inference.exact import Exact
from cmodel_jax.inference.plan import MAX_HYPOTHESES
from cmodel_jax.inference.potentials import LOG_ZERO, Evidence, presence_patterns, taken_earlier
from cmodel_jax.inference.star import StarSum
from cmodel_jax.inference.xla import is_traced, wide_jit
from cmodel_jax.model.choice import Method, exact_work
from cmodel_jax.model.data import Data
from cmodel_jax.model.planning import AnyScenes, PlannedScenes, plan_each
from cmodel_jax.scenes import Scenes

if TYPE_CHECKING:
    from cmodel_jax.model.constellation import Constellation

_AFFORDABLE = 4e9  # hypotheses: "auto" enumerates such a scene if search cannot certify it


class Posterior(NamedTuple):
    """What `Constellation.infer` finds, given that the object is there."""

    log_ratio: Float[np.ndarray, "I"]
    marginals: list[Float[np.ndarray, "F n"]]  # the probability that part f is point j
    best: Int[np.ndarray, "I F"]  # each part's point in the best hypothesis, or -1
    positions: Float[np.ndarray, "I F D"]  # of that point, or where the missing part is expected
    evidence: Evidence


def evidence(model: "Constellation", scenes: AnyScenes, method: Method) -> Evidence:
    return _joined(
        [_evidence_of(model, *pair, method) for pair in plan_each(model, scenes, method)]
    )


def log_ratios(
    model: "Constellation", scenes: AnyScenes, method: Method, with_clutter: bool
) -> Array:
    values, doubts = [], []
    for batch, planned in plan_each(model, scenes, method):
        found = _evidence_of(model, batch, planned, method)
        clutter = clutter_log_prob(model, planned) if with_clutter else 0
        values.append(found.log_ratio + clutter)
        doubts += [found.certified] if may_estimate(planned) else []
    if doubts:
        warn_of_estimates((~_joined(doubts)).sum())
    return jax.device_put(_joined(values))


def clutter_log_prob(model: "Constellation", planned: PlannedScenes) -> Array:
    return planned.join(planned.map(_clutter_log_prob, model))


def marginals(
    model: "Constellation", scenes: Scenes, planned: PlannedScenes
) -> tuple[Evidence, list[np.ndarray]]:
    shares, tables = planned.map(_marginals, model), []
    for (_, table), sizes in zip(shares, _by_share(scenes.sizes, planned), strict=True):
        tables += np.split(np.asarray(table), np.cumsum(sizes), 1)[:-1]
    return planned.join([share[0] for share in shares]), tables


def infer(model: "Constellation", scenes: Scenes, method: Method) -> Posterior:
    planned = model.plan(scenes, method)
    found, tables = marginals(model, scenes, planned)
    best, positions = locate(model, scenes, planned)
    if len(redo := _worth_enumerating(model, scenes, method, found)):
        exact = infer(model, scenes[redo], "exact")
        best[redo], positions[redo] = exact.best, exact.positions
        for whole, part in zip(found, exact.evidence, strict=True):
            whole[redo] = part
        for i, table in zip(redo, exact.marginals, strict=True):
            tables[i] = table
    if may_estimate(planned):
        warn_of_estimates((~found.certified).sum())
    return Posterior(np.asarray(found.log_ratio), tables, best, positions, found)


def locate(
    model: "Constellation", scenes: Scenes, planned: PlannedScenes
) -> tuple[np.ndarray, np.ndarray]:
    best, positions, centres = planned.join(planned.map(_locate, model))
    starts = np.concatenate([np.cumsum(s) - s for s in _by_share(scenes.sizes, planned)])
    best, positions = np.where(best >= 0, best - starts[:, None], -1), positions.astype(float)
    if model.shape.invariance == "translation":
        positions += centres[:, None]
    positions += model.shape.origin or 0
    positions[best >= 0] = scenes.points[(best + scenes.starts[:, None])[best >= 0]]
    return best, positions


def counting_log_ratio(model: "Constellation", scenes: Scenes | PlannedScenes) -> Array:
    planned = model.plan(scenes)
    return jnp.asarray(planned.join(planned.map(_counting_log_ratio, model)))


def may_estimate(planned: PlannedScenes) -> bool:
    """Not the star's sum with shared types, an approximation that was asked for by name."""
    if isinstance(planned.method, StarSum):
        return len(set(planned.part_types)) == len(planned.part_types)
    return not isinstance(planned.method, Exact)


def warn_of_estimates(count: Any) -> None:
    if is_traced(count):
        jax.debug.callback(warn_of_estimates, count)
    elif count:
        message = (
            f"log R is an estimate for {int(count)} of the scenes, where it could not be certified"
        )
        warnings.warn(f"{message}: model.evidence gives its error", EstimateWarning, stacklevel=4)


def _evidence_of(
    model: "Constellation", scenes: Scenes | PlannedScenes, planned: PlannedScenes, method: Method
) -> Evidence:
    found = planned.join(planned.map(batch_evidence, model))
    if isinstance(scenes, Scenes) and len(redo := _worth_enumerating(model, scenes, method, found)):
        for whole, part in zip(found, evidence(model, scenes[redo], "exact"), strict=True):
            whole[redo] = part
    return found


def _worth_enumerating(
    model: "Constellation", scenes: Scenes, method: Method, found: Evidence
) -> np.ndarray:
    if method != "auto" or is_traced(found.log_ratio) or found.certified.all():
        return np.zeros(0, int)
    work = exact_work(model, scenes)
    redo = np.flatnonzero(~found.certified & (work <= _AFFORDABLE))
    return redo[np.cumsum(work[redo]) <= MAX_HYPOTHESES]


def _by_share(values: np.ndarray, planned: PlannedScenes) -> list[np.ndarray]:
    return np.split(values, np.cumsum(planned.sizes))[:-1]


def _joined(batches: list[Any]) -> Any:
    def join(*leaves: Any) -> Any:
        return jnp.concatenate(leaves) if is_traced(leaves[0]) else np.concatenate(leaves)

    return jax.tree.map(join, *batches) if len(batches) > 1 else batches[0]


@wide_jit
def batch_evidence(model: "Constellation", method: Any, data: Data) -> Evidence:
    return method.evidence(model.potentials(data), data.plan)


@jax.jit
def _clutter_log_prob(model: "Constellation", method: Any, data: Data) -> Array:
    return model.clutter_log_prob(data)


@jax.jit
def _counting_log_ratio(model: "Constellation", method: Any, data: Data) -> Array:
    """Equation 4.6: each present part brings the points left of its type, over their mean."""
    types, potentials = np.array(model.part_types), model.potentials(data)
    rates = jnp.exp(-model.clutter.log_intensity(data) - data.log_area[data.scene])
    totals = jnp.zeros_like(data.counts).at[data.scene, data.types].add(rates * data.point_weight)
    each = totals / jnp.maximum(data.counts, 1)

    def log_ways(kinds: Any, taken: Any) -> Array:
        left = data.counts[:, kinds] - taken
        return jnp.where(left > 0, jnp.log(jnp.where(left > 0, left * each[:, kinds], 1)), LOG_ZERO)

    if potentials.patterns is not None:
        present = presence_patterns(len(types))
        earlier = taken_earlier(types)
        terms = jnp.where(
            present,
            log_ways(types[None], earlier) + potentials.presence[:, 1],
            potentials.presence[:, 0],
        )
        return jax.nn.logsumexp(terms.sum(2) + potentials.patterns, 1)
    total = jnp.zeros(len(data.counts))
    for t in np.unique(types):
        log_sums = total[:, None] * 0  # by the number of this type's points taken so far
        for missing, seen in potentials.presence[types == t]:
            more = log_sums + seen + log_ways(t[None], np.arange(log_sums.shape[1]))
            fewer = log_sums + missing
            log_sums = jnp.hstack(
                [fewer[:, :1], jnp.logaddexp(fewer[:, 1:], more[:, :-1]), more[:, -1:]]
            )
        total += jax.nn.logsumexp(log_sums, 1)
    return total


@wide_jit
def _marginals(model: "Constellation", method: Any, data: Data) -> tuple[Evidence, Array]:
    potentials = model.potentials(data)

    def total(unary: Array) -> tuple[Array, Evidence]:
        found = method.evidence(replace(potentials, unary=unary), data.plan)
        return (found.log_ratio * data.scene_weight).sum(), found

    return jax.grad(total, has_aux=True)(potentials.unary)[::-1]


@wide_jit
def _locate(model: "Constellation", method: Any, data: Data) -> tuple[Array, Array, Array]:
    potentials = model.potentials(data)
    best = method.best(potentials, data.plan)
    positions = jax.vmap(model.shape.expected_positions)(potentials.positions(best), best >= 0)
    return best, positions, potentials.centres
