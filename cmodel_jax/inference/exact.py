"""Exact enumeration. Pure functions of potentials and a plan, for use under jit, vmap and grad."""

from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from cmodel_jax.inference import density_tiles, gaussian_tiles
from cmodel_jax.inference.plan import MISSING, Plan
from cmodel_jax.inference.potentials import Gaussian, Potentials


def log_evidence(potentials: Potentials, plan: Plan) -> Float[Array, "I"]:
    """The log of the sum of each scene's weights.

    Its gradient holds the posterior: with respect to `unary` the marginals, and with respect to
    `patterns` each pattern's probability. Points and centres are constants to it.
    """
    values = _kernel(potentials).log_sums(potentials, plan)
    scene, value, peak = _by_scene(values, potentials, plan)
    # Scenes that pad the plan have no tiles, and get 0.
    total = jax.ops.segment_sum(jnp.exp(value - peak[scene]), scene, len(peak))
    return jnp.where(total == 0, 0, peak + jnp.log(jnp.where(total == 0, 1, total)))


def best_hypothesis(potentials: Potentials, plan: Plan) -> Int[Array, "I F"]:
    """The point that each part takes in each scene's heaviest hypothesis, or -1."""
    values, chosen = zip(*_kernel(potentials).maxima(potentials, plan), strict=True)
    scene, value, peak = _by_scene(list(values), potentials, plan)
    parts = len(potentials.unary)
    tile = jnp.where(value == peak[scene], jnp.arange(len(value)), 0)
    winner = jnp.maximum(jax.ops.segment_max(tile, scene, len(peak)), 0)
    rows = [c.swapaxes(1, 2).reshape(-1, c.shape[1]) for c in chosen]
    rows = [jnp.pad(row, ((0, 0), (0, parts - row.shape[1]))) for row in rows]
    candidate = jnp.concatenate(rows)[winner]
    part = jnp.where(candidate > MISSING, plan.part[candidate], parts)
    best = jnp.full((len(peak), parts), -1, plan.point.dtype)
    return best.at[jnp.arange(len(peak))[:, None], part].set(plan.point[candidate], mode="drop")


def log_weight(potentials: Potentials, hypotheses: Int[Array, "I F"]) -> Float[Array, "I"]:
    """The log weight of one given hypothesis per scene."""
    present, parts = hypotheses >= 0, jnp.arange(hypotheses.shape[1])
    geometry = jax.vmap(potentials.geometry.log_density)(potentials.positions(hypotheses), present)
    pattern = (present << parts[::-1]).sum(1)
    unary = jnp.where(present, potentials.unary[parts, hypotheses], 0).sum(1)
    return geometry + unary + potentials.patterns[jnp.arange(len(pattern)), pattern]


def _kernel(potentials: Potentials) -> ModuleType:
    return gaussian_tiles if isinstance(potentials.geometry, Gaussian) else density_tiles


def _by_scene(values: list[Array], potentials: Potentials, plan: Plan) -> tuple[Array, ...]:
    """Each tile's scene and its value with the pattern's term, and each scene's largest."""
    scene = jnp.concatenate([tiles.scene.ravel() for tiles in plan.tiles])
    pattern = jnp.concatenate([tiles.pattern.ravel() for tiles in plan.tiles])
    value = jnp.concatenate([v.ravel() for v in values]) + potentials.patterns[scene, pattern]
    peak = jax.ops.segment_max(lax.stop_gradient(value), scene, len(potentials.patterns))
    return scene, value, peak
