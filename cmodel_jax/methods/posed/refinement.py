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
from cmodel_jax.progress import track
from cmodel_jax.parallel import thread_map
from cmodel_jax.recognizers.regions import Summed
from cmodel_jax.scenes import Scenes

S = dict(rate=0.02, decay=0.002, spread=3.0, noise=0.5, std=0.3, pres=3.0, shape=0.5, drop=0.0)

_BATCHES = 2  # in one step
_LOGIT = 8.0  # bounds the log odds of presence


class Change(NamedTuple):
    """From the model that EM found."""

    look: Array
    log_std: Array
    presence: Array
    offset: Array  # in standard deviations
    log_spread: Array
    threshold: Array


def refine(
    summed: Summed, positive: Scenes, negative: Scenes, steps: int, rng: np.random.Generator
) -> Summed:
    """The result is still a normalised model."""
    model: Any = summed.model
    scenes = Scenes.concatenate([positive, negative])
    size, labels = summed.layout.scenes, np.arange(len(scenes)) < len(positive)
    count = -(-max(len(positive), len(negative)) // (size // 2))
    order = np.hstack(
        [
            np.resize(rng.permutation(np.flatnonzero(side)), (count, size // 2))
            for side in (labels, ~labels)
        ]
    )
    batches = [summed.plan(scenes[rows]).batches[0] for rows in order]
    ratios = summed.log_ratio(scenes[order[:8].ravel()]).reshape(-1, 2, size // 2)
    middle = np.median(ratios, (0, 2))
    line = np.float32([middle.mean(), max(middle[0] - middle[1], 4) / 2 / S["spread"]])
    looks, mean = model.attributes.part_mean, model.shape.mean
    change = Change(*(np.zeros(a.shape, "f4") for a in (looks, looks, looks[:, 0], mean, mean, mean[0, 0])))
    noise = jax.device_put(S["noise"] * rng.standard_normal((2 * summed.layout.points, looks.shape[1]), np.float32))
    settings = {k: np.float32(v) for k, v in S.items()}

    def gradient(job: tuple) -> Change:
        return jax.device_get(_gradient.on_one_thread(change, model, summed.method, job[0], line, noise, job[1], settings))  # type: ignore[attr-defined]

    state = _ADAM.init(change)
    turns = np.concatenate([rng.permutation(count) for _ in range(-(-steps * _BATCHES // count))])
    for step in track(range(steps), "Refining", steps):
        own = turns[step * _BATCHES :][:_BATCHES]
        jobs = [(batches[b], rng.integers(summed.layout.points)) for b in own]
        slopes = jax.tree.map(lambda *a: sum(a), *thread_map(gradient, jobs, alone=step == 0))
        rate = S["rate"] * min(1, 2 * (1 - step / steps))
        change, state = _update(change, state, slopes, rate, settings)
    return replace(summed, model=jax.device_get(_changed(model, change)))


_ADAM = optax.scale_by_adam(0.8, 0.99)


@jax.jit
def _update(change: Change, state: Any, slopes: Change, rate: float, S) -> tuple[Change, Any]:
    steps, state = _ADAM.update(slopes, state)
    pace = Change(1, S["std"], S["pres"], S["shape"], S["shape"], 3)
    return Change(*(a - rate * (k * b + S["decay"] * 50 * a) for a, k, b in zip(change, pace, steps))), state


@jax.jit
def _changed(model: Any, change: Change) -> Constellation:
    odds = jax.scipy.special.logit(model.presence.probs) + change.presence
    spread, shape = jnp.exp(change.log_spread), model.shape
    second, factor = (
        ("variance", spread**2) if hasattr(shape, "variance") else ("cov", jnp.outer(spread, spread))
    )
    looks = model.attributes
    fields = ("attributes.part_mean", "attributes.part_std", "presence.probs", "shape.mean", f"shape.{second}")
    values = (
        looks.part_mean + change.look,
        looks.part_std * jnp.exp(change.log_std),
        jax.nn.sigmoid(odds.clip(-_LOGIT, _LOGIT)),
        shape.mean + change.offset * jnp.sqrt(jnp.diag(shape.cov)).reshape(spread.shape),
        getattr(shape, second) * factor,
    )
    return eqx.tree_at(operator.attrgetter(*fields), model, values)


@wide_jit
def _gradient(
    change: Change, model: Constellation, method: Any, data: Data, line: Array, noise: Array, first: Array, S
) -> Change:
    """The first half of the scenes have the object. Descriptors get noise, against overfitting."""
    noisy = data.attributes + jax.lax.dynamic_slice_in_dim(noise, first, len(data.attributes))
    data = replace(data, attributes=noisy)
    signs = jnp.repeat(jnp.array([1, -1]), len(data.counts) // 2)

    def loss(change: Change) -> Array:
        log_ratio = method.evidence(_changed(model, change).potentials(data), data.plan).log_ratio
        return jax.nn.softplus(signs * (change.threshold - (log_ratio - line[0]) / line[1])).mean()

    return jax.grad(loss)(change)
