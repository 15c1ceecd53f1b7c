"""Starts for EM: landmarks that recur only with the object, and the parts that recur about them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from cmodel_jax.inference.frames import Frame
from cmodel_jax.inference.potentials import LOG_PADDING
from cmodel_jax.inference.xla import einsum, wide_jit
from cmodel_jax.ragged import ranks
from cmodel_jax.scenes import Scenes

SCENES = 96  # of each side, which is all that starts look at

_LOOKS, _LEAVES = 256, 256  # tried for each type
_SMALL = 0.5  # the share of points that are too small to be landmarks
_ROUNDS = 5
_SHARE = 0.6  # of the scenes, in which a landmark is taken to be found
_TEMPER = 0.5  # ratios of appearance overstate the evidence
_SHRINK = 6.0  # points' worth
_LEAST_VARIANCE = np.array([0.04, 0.04, 0.02, 0.05], np.float32)
_OVERLAP = 0.15  # the share of a leaf's points that may be taken already
_TAKEN = -20.0  # the log weight of such a point
_BETWEEN_FITS = 4  # leaves of one type


class Table(NamedTuple):
    """One type's points, padded. Descriptors are standardised by the type's clutter."""

    x: Float[Array, "I N D"]
    z: Float[Array, "I N A"]
    log_rarity: Float[Array, "I N"]  # minus the clutter's log intensity, or LOG_PADDING

    @classmethod
    def of(cls, scenes: Scenes, z: np.ndarray, log_rarity: np.ndarray, width: int) -> "Table":
        def padded(values: np.ndarray, fill: float) -> Array:
            table = np.full((len(scenes), width, *values.shape[1:]), fill, np.float32)
            table[scenes.scene_index, ranks(scenes.sizes)] = values
            return jnp.asarray(table)

        return cls(padded(scenes.points, 0), padded(z, 0), padded(log_rarity, LOG_PADDING))


class Leaves(NamedTuple):
    """Possible parts, each fitted alone about given landmarks."""

    look: Float[np.ndarray, "M A"]
    mean: Float[np.ndarray, "M D"]
    variance: Float[np.ndarray, "M D"]
    gains: Float[np.ndarray, "I M"]  # the log of each one's factor of R
    point: Int[np.ndarray, "I M"]  # the likeliest for each
    share: Float[np.ndarray, "I M"]  # and its probability


class Leaf(NamedTuple):
    look: Float[np.ndarray, "A"]
    mean: Float[np.ndarray, "D"]
    variance: Float[np.ndarray, "D"]


class Anchors(NamedTuple):
    """The landmark in each scene, and how far it is trusted."""

    x: Float[np.ndarray, "I D"]
    weight: Float[np.ndarray, "I"]


def landmarks(
    table: Table, is_object: np.ndarray, count: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, Anchors]]:
    """The `count` looks that best tell the sides apart, and fire on different points."""
    sizes = np.asarray(table.x[..., 2])
    is_large = sizes >= np.quantile(sizes[np.asarray(table.log_rarity) > LOG_PADDING / 2], _SMALL)
    table = table._replace(log_rarity=jnp.where(is_large, table.log_rarity, LOG_PADDING))
    scene, point = _some_points(np.asarray(table.log_rarity), is_object, _LOOKS, rng)
    looks, scores, where = jax.device_get(
        _settle(table, is_object, np.asarray(table.z)[scene, point])
    )
    x = np.take_along_axis(np.asarray(table.x), where[..., None], 1)
    merit, found = separation(scores, is_object), []
    for _ in range(count):
        best = merit.argmax()
        weight = is_object & (scores[:, best] >= np.quantile(scores[is_object, best], 1 - _SHARE))
        found.append((looks[best], Anchors(x[:, best], weight.astype("f4"))))
        apart = np.linalg.norm(x[..., :2] - x[:, best, None, :2], axis=2) / np.exp(x[:, best, 2:3])
        merit -= 10 * ((apart[weight] < 1).mean(0) > 0.4)
    return found


def separation(scores: Float[np.ndarray, "I ..."], is_object: np.ndarray) -> np.ndarray:
    """The distance between the sides' means, in their standard deviation."""
    one, other = scores[is_object], scores[~is_object]
    return (one.mean(0) - other.mean(0)) / np.sqrt((one.var(0) + other.var(0)) / 2 + 1e-6)


def grow(
    tables: list[Table],
    types: list[int],
    anchors: Anchors,
    is_object: np.ndarray,
    rng: np.random.Generator,
) -> tuple[list[Leaf], float]:
    """A leaf of each of `types` in turn, and the `separation` that they reach together.

    Each is the one that raises that most, with points that no earlier leaf has taken.
    """
    total, scenes = np.zeros(len(is_object)), np.arange(len(is_object))
    free = [np.ones(table.log_rarity.shape, np.float32) for table in tables]
    options: dict[int, Leaves] = {}
    chosen = []
    for i, t in enumerate(types):
        if types[:i].count(t) % _BETWEEN_FITS == 0:
            log_rarity = np.asarray(tables[t].log_rarity)
            starts = _some_points(
                np.where(free[t] > 0.5, log_rarity, LOG_PADDING), anchors.weight > 0, _LEAVES, rng
            )
            left = tables[t]._replace(log_rarity=log_rarity + _TAKEN * (1 - free[t]))
            options[t] = Leaves(*jax.device_get(_fit_leaves(left, anchors, *starts)))
        own = options[t]
        taken = anchors.weight @ (own.share * (1 - free[t][scenes[:, None], own.point]))
        overlap = taken / (anchors.weight @ own.share + 1e-6)
        merit = separation(total[:, None] + own.gains, is_object) - 10 * (overlap - _OVERLAP).clip(
            0
        )
        best = merit.argmax()
        chosen.append(Leaf(own.look[best], own.mean[best], own.variance[best]))
        total += own.gains[:, best]
        free[t][scenes, own.point[:, best]] *= 1 - own.share[:, best]
    return chosen, float(separation(total, is_object))


def _some_points(
    log_rarity: np.ndarray, scenes: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    real = np.argwhere((log_rarity > LOG_PADDING / 2) & scenes[:, None])
    return rng.choice(real, count).T if len(real) else np.zeros((2, count), int)


@wide_jit
def _settle(table: Table, is_object: Array, looks: Array) -> tuple[Array, Array, Array]:
    """Move each look to the mean of its best matches. Gives each scene's match too."""
    real = table.log_rarity > LOG_PADDING / 2

    def match(looks: Array) -> tuple[Array, Array]:
        units = looks / (jnp.linalg.norm(looks, axis=1, keepdims=True) + 1e-6)
        scores = einsum("ina,ma->inm", table.z * real[..., None], units)
        return scores.max(1), scores.argmax(1)

    def move(_: int, looks: Array) -> Array:
        scores, where = match(looks)
        own = jnp.where(is_object[:, None], scores, jnp.nan)
        weight = (own >= jnp.nanquantile(own, 1 - _SHARE, 0)).astype(looks.dtype)
        matches = jnp.take_along_axis(table.z, where[..., None], 1)
        return einsum("im,ima->ma", weight, matches) / (weight.sum(0)[:, None] + _SHRINK)

    looks = lax.fori_loop(0, _ROUNDS, move, looks)
    return looks, *match(looks)


@wide_jit
def _fit_leaves(table: Table, anchors: Anchors, scene: Array, point: Array) -> tuple[Array, ...]:
    """EM for stars of one leaf, all at once: log weights are linear in (z, u, u^2, 1)."""
    frame = Frame.of(anchors.x.T[..., None])
    u = jnp.stack(frame.view(table.x.transpose(2, 0, 1)), 2)
    is_landmark = (table.x == anchors.x[:, None]).all(2)
    offset = table.log_rarity + frame.log_jacobian + is_landmark * LOG_PADDING
    values = jnp.concatenate([table.z, u, u**2, jnp.ones_like(u[..., :1])], 2)
    least, cuts = _LEAST_VARIANCE[: u.shape[2]], np.cumsum([table.z.shape[2], *[u.shape[2]] * 2])

    def ratios(values: Array, offset: Array, leaf: tuple) -> Array:
        look, mean, variance = leaf
        constant = (mean**2 / variance + jnp.log(2 * np.pi * variance)).sum(1)
        constant += _TEMPER * (look**2).sum(1)
        slopes = jnp.hstack(
            [_TEMPER * look, mean / variance, -0.5 / variance, -constant[:, None] / 2]
        )
        return jnp.exp(jnp.minimum(einsum("ink,mk->inm", values, slopes) + offset[..., None], 60))

    def shares(leaf: tuple) -> Array:
        own = ratios(values[:SCENES], offset[:SCENES], leaf)
        return own * (anchors.weight[:SCENES, None] / (1 + own.sum(1)))[:, None]

    def step(_: int, leaf: tuple) -> tuple:
        z, first, second, count = jnp.split(
            einsum("inm,ink->mk", shares(leaf), values[:SCENES]), cuts, 1
        )
        mean = (first + 1e-3 * leaf[1]) / (count + 1e-3)
        scatter = jnp.maximum(second - count * mean**2, 0)
        return z / (count + _SHRINK), mean, least + (scatter + 2 * leaf[2]) / (count + 2)

    mean = u[scene, point]
    reach = 0.5 * jnp.exp(mean[:, 2:3]) + 0.15 * jnp.linalg.norm(mean[:, :2], axis=1, keepdims=True)
    variance = jnp.broadcast_to(2 * least, mean.shape).at[:, :2].set(reach**2)
    leaf = lax.fori_loop(0, _ROUNDS, step, (table.z[scene, point] / 2, mean, variance))
    own = ratios(values, offset, leaf)
    return *leaf, jnp.log((1 + own.sum(1)) / 2), own.argmax(1), own.max(1) / (1 + own.sum(1))
