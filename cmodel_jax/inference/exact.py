"""Exact enumeration. Pure functions of potentials and a plan, for use under jit, vmap and grad."""

from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from cmodel_jax.inference import density_tiles, gaussian_tiles
from cmodel_jax.inference.plan import MISSING, Plan
from cmodel_jax.inference.potentials import Evidence, Gaussian, Potentials, presence_patterns


class Exact(eqx.Module):
    """Visit every hypothesis."""

    def evidence(self, potentials: Potentials, plan: Plan) -> Evidence:
        return Evidence.exactly(log_evidence(potentials, plan))

    def best(self, potentials: Potentials, plan: Plan) -> Int[Array, "I F"]:
        return best_hypothesis(potentials, plan)


def log_evidence(potentials: Potentials, plan: Plan) -> Float[Array, "I"]:
    """The log of the sum of each scene's weights.

    Its gradient holds the posterior: with respect to `unary` the marginals, and with respect to
    `presence` each part's probability. Points and centres are constants to it.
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


def _kernel(potentials: Potentials) -> ModuleType:
    return gaussian_tiles if type(potentials.geometry) is Gaussian else density_tiles


def _by_scene(values: list[Array], potentials: Potentials, plan: Plan) -> tuple[Array, ...]:
    """Each tile's scene and its value with the pattern's term, and each scene's largest."""
    scene = jnp.concatenate([tiles.scene.ravel() for tiles in plan.tiles])
    pattern = jnp.concatenate([tiles.pattern.ravel() for tiles in plan.tiles])
    terms = potentials.pattern_term(presence_patterns(len(potentials.unary)))
    if potentials.patterns is not None:
        terms += potentials.patterns
    value = jnp.concatenate([v.ravel() for v in values]) + terms[scene, pattern]
    peak = jax.ops.segment_max(lax.stop_gradient(value), scene, len(terms))
    return scene, value, peak
