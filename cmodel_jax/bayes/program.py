"""The generative process as a NumPyro program (section 3.2.3 of the thesis)."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, Float

from cmodel_jax.bayes.named import on_device
from cmodel_jax.inference.potentials import presence_patterns
from cmodel_jax.model.clutter import Clutter, PoissonClutter
from cmodel_jax.model.component import as_floats
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.presence import IndependentPresence
from cmodel_jax.model.shape import Shape


def generate(
    model: Constellation, extent: Any, capacity: int, origin: Any = 0.0, with_object: Any = True
) -> Float[Array, "T capacity 1+D+A"]:
    """Draw one scene, padded as by `pad`. Each step is a site that handlers can read or set."""
    return warn_if_cut_short(steps(model, extent, capacity, origin, with_object))


def steps(model: Constellation, extent: Any, capacity: int, origin: Any, with_object: Any) -> Array:
    model = on_device(model)
    extent, types = jnp.atleast_1d(as_floats(extent)), model.clutter.n_types
    part_types, everyone = np.array(model.part_types), np.ones(len(model.part_types), bool)

    # The object: which parts are there, and where.
    if isinstance(model.presence, IndependentPresence):
        present = _site("present", dist.Bernoulli(model.presence.probs).to_event()) > 0
    else:
        pattern = _site("pattern", dist.Categorical(logits=model.presence.log_table()))
        present = jnp.asarray(presence_patterns(len(part_types)))[pattern]
    present &= jnp.asarray(with_object, bool)
    shape = _Step(model.shape.sample, lambda x: model.shape.log_density(x, jnp.asarray(everyone)))
    if type(model.shape).place is not Shape.place:  # it has a size or an angle too
        at = origin + _site("place", dist.Uniform(0, extent).to_event())
        x = _site("positions", _Step(lambda key: model.shape.place(key, present, at))) - origin
    elif model.shape.invariance == "translation":
        x = _site("positions", shape)
        x += _site("place", dist.Uniform(0, extent).to_event()) - x.mean(0)
    else:
        x = _site("positions", shape) + as_floats(np.asarray(model.shape.origin or 0.0)) - origin

    # The clutter: how many points of each type, and where.
    counts = _site("clutter_counts", _counts(model.clutter, jnp.log(extent).sum(keepdims=True)))
    kinds = np.repeat(np.arange(types), capacity)
    points = extent * _site("clutter_places", _places(model.clutter, kinds, len(extent)))

    # The hypothesis: each type's points come in a uniformly random order.
    points = jnp.concatenate([x, points])
    kinds = np.concatenate([part_types, kinds])
    real = jnp.concatenate([present, (np.arange(capacity) < counts[:, None]).ravel()])
    order = _site("order", dist.Uniform().expand(real.shape).to_event())
    rows = jnp.argsort(jnp.where(real & (kinds == np.arange(types)[:, None]), order, 2), 1)
    hypothesis = (rows[part_types] == np.arange(len(part_types))[:, None]).argmax(1)
    numpyro.deterministic("hypothesis", jnp.where(present, hypothesis, -1))

    if (attributes := model.attributes) is not None:
        part = jnp.where(np.arange(len(kinds)) < len(part_types), np.arange(len(kinds)), -1)
        drawn = _site("attributes", _Step(lambda k: attributes.sample(k, jnp.asarray(kinds), part)))
        points = jnp.hstack([points, drawn])

    totals = counts.at[part_types].add(present)[:, None, None]
    scene = jnp.concatenate([totals.repeat(capacity, 1), points[rows[:, :capacity]]], 2)
    scene = jnp.where(np.arange(capacity)[:, None] < totals, scene, 0)
    return jnp.asarray(numpyro.deterministic("scene", scene))


def warn_if_cut_short(padded: Array) -> Array:
    """Call it once for a batch: under `vmap`, a callback is compiled for every scene."""
    jax.debug.callback(_warn_of_overflow, padded[..., 0].max(initial=0), padded.shape[-2])
    return padded


class _Step(dist.Distribution):
    """A component's own sampler, and its density if it gives one."""

    def __init__(self, draw: Callable[[Any], Array], log_density: Callable | None = None) -> None:
        self.draw, self.log_density = draw, log_density
        super().__init__(event_shape=jax.eval_shape(draw, jax.random.key(0)).shape)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return dist.constraints.independent(dist.constraints.real, len(self.event_shape))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, int(np.prod(sample_shape)))
        return jax.vmap(self.draw)(keys).reshape(self.shape(sample_shape))

    def log_prob(self, value: Any) -> Array:
        if self.log_density is None:
            raise NotImplementedError("this step only samples: score with SceneDistribution")
        return self.log_density(value)


def _site(name: str, distribution: dist.Distribution) -> Array:
    return jnp.asarray(numpyro.sample(name, distribution))


def _counts(clutter: Clutter, log_area: Array) -> dist.Distribution:
    if type(clutter).sample_counts is Clutter.sample_counts:
        return dist.Poisson(jnp.exp(clutter.log_mean_counts(log_area))[0]).to_event()
    return _Step(lambda key: clutter.sample_counts(key, log_area)[0])


def _places(clutter: Clutter, types: np.ndarray, dims: int) -> dist.Distribution:
    if type(clutter).sample_places is PoissonClutter.sample_places:
        return dist.Uniform().expand((len(types), dims)).to_event()
    return _Step(lambda key: clutter.sample_places(key, jnp.asarray(types), dims))


def _warn_of_overflow(most: Any, capacity: Any) -> None:
    if most > capacity:
        message = f"a sampled scene has more than capacity={capacity} points of one type"
        warnings.warn(f"{message}, and is cut short: raise it", RuntimeWarning, stacklevel=1)
