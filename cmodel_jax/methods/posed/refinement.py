"""Gradient steps on the error of classification, with log R as the logit."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data
from cmodel_jax.model.queries import batch_evidence
from cmodel_jax.model.star import StarShape
from cmodel_jax.parallel import thread_map
from cmodel_jax.recognizers.regions import Summed
from cmodel_jax.scenes import Scenes

_BATCHES = 2  # in one step
_RATE, _DECAY = 0.06, 0.025
_MARGIN = 2.0  # the sides' medians start at this logit, and at its negative
_NOISE = 0.4  # added to descriptors, against overfitting
_SPREAD = 0.3  # bounds the log of the change in a deviation, which easy sets would let drift
_ADAM = optax.scale_by_adam(0.8, 0.99)


class Change(NamedTuple):
    """From the model that EM found."""

    look: Array
    log_std: Array
    offset: Array  # in standard deviations
    log_spread: Array
    threshold: Array


_PACE = Change(look=1, log_std=0.3, offset=0.5, log_spread=0.5, threshold=3)  # type: ignore[arg-type]


def refine(
    summed: Summed, positive: Scenes, negative: Scenes, steps: int, rng: np.random.Generator
) -> Summed:
    """Moves the appearance and the shape. The result is still a normalised model."""
    model: Any = summed.model
    scenes, half = Scenes.concatenate([positive, negative]), summed.layout.scenes // 2
    count = -(-max(len(positive), len(negative)) // half)
    sides = rng.permutation(len(positive)), len(positive) + rng.permutation(len(negative))
    order = np.hstack([np.resize(side, (count, half)) for side in sides])
    batches = [summed.plan(scenes[rows]).batches[0] for rows in order[: steps * _BATCHES]]
    ratios = summed.log_ratio(scenes[order[:8].ravel()]).reshape(-1, 2, half)
    high, low = np.median(ratios, (0, 2))
    line = np.array([high + low, max(high - low, 4) / _MARGIN], "f4") / 2
    looks, mean = model.attributes.part_mean, model.shape.mean
    change = Change(
        *jax.device_put([np.zeros_like(a) for a in (looks, looks, mean, mean, line[0])])
    )
    noise = _NOISE * rng.standard_normal((2 * summed.layout.points, looks.shape[1]), np.float32)
    fixed = jax.device_put(model), summed.method, line, jax.device_put(noise)

    def gradient(job: tuple[Data, int]) -> Change:
        return jax.device_get(_gradient.on_one_thread(change, *job, *fixed))  # type: ignore[attr-defined]

    state = _ADAM.init(change)
    turns = np.hstack(
        [rng.permutation(len(batches)) for _ in range(steps * _BATCHES // len(batches) + 1)]
    )
    for step in range(steps):
        jobs = [
            (batches[b], int(rng.integers(summed.layout.points)))
            for b in turns[step * _BATCHES :][:_BATCHES]
        ]
        slopes = jax.tree.map(lambda *a: sum(a), *thread_map(gradient, jobs, alone=step == 0))
        change, state = _update(change, state, slopes, _RATE * min(1, 2 * (1 - step / steps)))
    changed = jax.device_get(_changed(model, change))
    if summed.is_star:
        apart = model.shape.kept_apart(changed.shape, model.part_types)
        changed = replace(changed, shape=jax.device_get(apart))
    return replace(summed, model=changed)


@jax.jit
def _update(change: Change, state: Any, slopes: Change, rate: float) -> tuple[Change, Any]:
    steps, state = _ADAM.update(slopes, state)
    moved = jax.tree.map(
        lambda a, pace, b: a - rate * (pace * b + _DECAY * a), change, _PACE, steps
    )
    return moved._replace(log_spread=moved.log_spread.clip(-_SPREAD, _SPREAD)), state


@jax.jit
def _changed(model: Any, change: Change) -> Constellation:
    shape, looks, spread = model.shape, model.attributes, jnp.exp(change.log_spread)
    std = jnp.sqrt(jnp.diag(shape.cov).clip(1e-12)).reshape(spread.shape)
    values = {
        "attributes.part_mean": looks.part_mean + change.look,
        "attributes.part_std": looks.part_std * jnp.exp(change.log_std),
        "shape.mean": shape.mean + change.offset * std,
    }
    if isinstance(shape, StarShape):
        values["shape.variance"] = shape.variance * spread**2
    else:
        values["shape.cov"] = shape.cov * jnp.outer(spread, spread)
    return eqx.tree_at(operator.attrgetter(*values), model, tuple(values.values()))


@wide_jit
def _gradient(
    change: Change,
    data: Data,
    first: Array,
    model: Constellation,
    method: Any,
    line: Array,
    noise: Array,
) -> Change:
    """The first half of the scenes have the object. Their noise starts at its row `first`."""
    noisy = data.attributes + jax.lax.dynamic_slice_in_dim(noise, first, len(data.attributes))
    data = replace(data, attributes=noisy)
    signs = jnp.repeat(jnp.array([1, -1]), len(data.counts) // 2)

    def loss(change: Change) -> Array:
        log_ratio = batch_evidence(_changed(model, change), method, data).log_ratio
        return jax.nn.softplus(signs * (change.threshold - (log_ratio - line[0]) / line[1])).mean()

    return jax.grad(loss)(change)
