"""A NumPyro distribution over scenes, whose density is the sum over hypotheses."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro import handlers

from cmodel_jax.bayes.named import on_device
from cmodel_jax.bayes.padding import unpad
from cmodel_jax.bayes.program import steps, warn_if_cut_short
from cmodel_jax.errors import require
from cmodel_jax.inference.exact import log_evidence
from cmodel_jax.inference.potentials import LOG_PADDING
from cmodel_jax.inference.xla import is_traced
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data, layout_for_at_most, pack
from cmodel_jax.scenes import Scenes


class SceneDistribution(dist.Distribution):
    """Scenes that hold the object. An event is one scene, as `pad` gives it.

    Observations that are constants are planned once, and cost what `model.log_prob` does. Traced
    ones, such as a subsampled plate's, cost as if every type had `capacity` points.

    Parameters
    ----------
    extent, origin : (D,), or with leading axes for a batch
    capacity : the most points of one type in a scene
    """

    support = dist.constraints.independent(dist.constraints.real, 3)
    pytree_data_fields = ("model", "extent", "origin")

    def __init__(self, model: Constellation, extent: Any, capacity: int, origin: Any = 0.0) -> None:
        xp: Any = jnp if any(map(is_traced, jax.tree.leaves((extent, origin)))) else np
        self.model = model = on_device(model)
        self.extent, self.origin = xp.broadcast_arrays(
            xp.atleast_1d(xp.asarray(extent, float)), xp.asarray(origin, float)
        )
        dims = self.extent.shape[-1]
        model.check_dims(dims)
        require(capacity > 0, "capacity must be positive")
        event = (model.clutter.n_types, int(capacity), 1 + dims + _attribute_count(model))
        super().__init__(self.extent.shape[:-1], event)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        def one(key: Any, extent: Array, origin: Array) -> Array:
            program = handlers.block(handlers.seed(steps, key))
            return program(self.model, extent, self.event_shape[1], origin, True)

        batch = (*sample_shape, *self.batch_shape)
        keys = jax.random.split(key, math.prod(batch))
        padded = jax.vmap(one)(keys, *self._regions(batch, jnp))
        return warn_if_cut_short(padded.reshape(self.shape(sample_shape)))

    def log_prob(self, value: Any) -> Array:
        types, _, width = self.event_shape
        require(
            hasattr(value, "shape") and value.ndim > 2 and value.shape[-3] == types,
            f"scenes must come from cm.bayes.pad, with the model's {types} types",
        )
        require(
            value.shape[-1] >= width, "the scenes lack coordinates or attributes of the model's"
        )
        batch = np.broadcast_shapes(self.batch_shape, value.shape[:-3])
        xp: Any = jnp if any(map(is_traced, (value, self.extent, self.origin))) else np
        value = xp.broadcast_to(xp.asarray(value), batch + value.shape[-3:])
        arrays = (value.reshape(-1, *value.shape[-3:]), *self._regions(batch, xp))
        if xp is jnp:
            return _padded_log_prob(self.model, *arrays).reshape(batch)
        scenes = _scenes(*((a.astype(float).tobytes(), a.shape) for a in arrays))
        return self.model.log_prob(scenes).reshape(batch)

    def _regions(self, batch: tuple[int, ...], xp: Any) -> list[Any]:
        dims = self.extent.shape[-1]
        both = (self.extent, self.origin)
        return [xp.broadcast_to(xp.asarray(a), (*batch, dims)).reshape(-1, dims) for a in both]


def _attribute_count(model: Constellation) -> int:
    """It matters only for sampling, so attributes without a sampler count as none."""
    if model.attributes is None:
        return 0
    one = jnp.zeros(1, int)
    try:
        return jax.eval_shape(model.attributes.sample, jax.random.key(0), one, one).shape[1]
    except NotImplementedError:
        return 0


@functools.lru_cache(maxsize=8)
def _scenes(*arrays: tuple[bytes, tuple[int, ...]]) -> Scenes:
    """Kept, because scenes keep their plan."""
    padded, extent, origin = (np.frombuffer(content).reshape(shape) for content, shape in arrays)
    return unpad(padded, extent, origin)


@jax.jit
def _padded_log_prob(
    model: Constellation, value: Array, extent: Array, origin: Array
) -> Float[Array, "I"]:
    """Plan for full scenes, and give the rows that are not points no weight."""
    dims, real = extent.shape[1], value[..., :1] > 0
    positions, counts = value[..., 1 : 1 + dims], real.sum((2, 3))
    centres = (positions * real).sum((1, 2)) / jnp.maximum(counts.sum(1, keepdims=True), 1)
    data = replace(
        _full(model.part_types, value.shape[:3], dims),
        points=((positions - centres[:, None, None]) * real).reshape(-1, dims),
        places=jnp.where(real, positions / extent[:, None, None], 0.5).reshape(-1, dims),
        attributes=value[..., 1 + dims :].reshape(real.size, value.shape[-1] - 1 - dims),
        point_weight=real.ravel().astype(value.dtype),
        centres=centres + (origin - np.asarray(model.shape.origin or 0.0)),
        counts=counts.astype(value.dtype),
        log_area=jnp.log(extent).sum(1),
    )
    potentials = model.potentials(data)
    potentials = replace(potentials, unary=jnp.where(real.ravel(), potentials.unary, LOG_PADDING))
    log_prob = log_evidence(potentials, data.plan) + model.clutter_log_prob(data)  # type: ignore[arg-type]
    return jnp.where(value[..., 0].max((1, 2)) > value.shape[2], jnp.nan, log_prob)


def _full(part_types: tuple[int, ...], shape: tuple[int, ...], dims: int) -> Data:
    count, types, capacity = shape
    scenes = unpad(np.ones((*shape, 1 + dims)), np.ones(dims))
    layout = layout_for_at_most(capacity, part_types, count)._replace(points=math.prod(shape))
    return jax.tree.map(jnp.asarray, pack(scenes, part_types, types, layout))
