"""The fast kernel: sums, maxima and moments over tiles, for a Gaussian shape.

With a lower-triangular whitening W, each part completes D entries of z = W (x - mean) and adds its
share to the later ones. The kernel extends all prefixes of a hypothesis by one slot at a time, so
nearly all the work is the last slot's D squares and one exponential per hypothesis. Squaring
the residual, and never expanding the square, keeps float32 accurate for tight shapes.

Inside the kernel, logs are base 2 and z is scaled so that a log weight falls by |z|^2.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from cmodel_jax.inference.candidates import (
    Slot,
    candidate_weights,
    chosen_candidates,
    gather_slots,
    slot_indices,
    take,
)
from cmodel_jax.inference.plan import Plan, Tiles, slot_parts
from cmodel_jax.inference.potentials import LOG_PADDING, Gaussian, Potentials, presence_patterns
from cmodel_jax.inference.xla import einsum, exp2, stage, together

_LN2 = math.log(2)
_Z_SCALE = math.sqrt(0.5 / _LN2)


class Share(NamedTuple):
    """What each candidate of one slot adds to a hypothesis."""

    own: Float[Array, "D block lanes"]  # to the entries of z that it completes
    later: Float[Array, "rest block lanes"]
    log_weight: Float[Array, "block lanes"]
    point: Int[Array, "block lanes"] | None


class Prefixes(NamedTuple):
    """Every choice of candidates for the slots so far."""

    log_weight: Float[Array, "prefixes lanes"]
    residual: Float[Array, "rest prefixes lanes"]  # the incomplete entries of z
    points: tuple[Int[Array, "prefixes lanes"], ...]  # those taken, if types are shared


@jax.custom_jvp
def log_sums(potentials: Potentials, plan: Plan) -> list[Float[Array, "steps lanes"]]:
    """The log of each tile's total weight, without its pattern's term."""
    return [result[0] for result in _run(_log_sum, potentials, plan)]


def maxima(potentials: Potentials, plan: Plan) -> list[tuple[Array, Array]]:
    """Each tile's largest log weight, and the candidates that have it."""
    return _run(_maximum, potentials, plan)


@log_sums.defjvp
def _log_sums_jvp(primals: tuple, tangents: tuple) -> tuple[list[Array], list[Array]]:
    """Fisher's identity: the derivative is linear in the tile's marginals and moments of z."""
    (potentials, plan), change = primals, tangents[0]
    whitening, _ = _whitenings(potentials.geometry)
    mean_change = einsum("paf,f->pa", whitening, change.geometry.mean.ravel())
    cov_change = einsum("paf,fg,pbg->pab", whitening, change.geometry.cov, whitening) / 2
    weight_change = candidate_weights(change.unary, plan).at[:2].set(0)
    values, changes = [], []
    for tiles, result in zip(plan.tiles, _run(_moments, potentials, plan), strict=True):
        value, marginals, moments = result
        size = len(tiles.blocks) * potentials.points.shape[1]
        block = cov_change[:, -size:, -size:]
        row, column = np.triu_indices(size)
        upper = (block + jnp.triu(block.mT, 1))[:, row, column]
        table = jnp.concatenate([mean_change[:, -size:] / _Z_SCALE, upper / _Z_SCALE**2], 1)
        total = (take(table, tiles.pattern) * moments).sum(-1)
        total -= take(jnp.trace(block, axis1=1, axis2=2), tiles.pattern)
        for index, marginal in zip(slot_indices(tiles), marginals, strict=True):
            total += (take(weight_change, index) * marginal).sum(-2)
        values.append(value)
        changes.append(total)
    return values, changes


def _whitenings(gaussian: Gaussian) -> tuple[Float[Array, "P F*D F*D"], Float[Array, "P"]]:
    """Each pattern's whitening, with rows in the order of its slots, and its log scale."""
    parts, dims = gaussian.mean.shape
    # The barrier stops XLA from folding constants over all 2^F patterns, which is slow.
    patterns = lax.optimization_barrier(jnp.asarray(presence_patterns(parts)))
    whitening, log_scale = jax.vmap(gaussian.whitening)(patterns)
    return jnp.take_along_axis(whitening, _slot_axes(parts, dims)[:, :, None], 1), log_scale


def _slot_axes(parts: int, dims: int) -> Array:
    return jnp.asarray(
        (slot_parts(parts)[:, :, None] * dims + np.arange(dims)).reshape(2**parts, -1)
    )


def _run(reduce: Callable[..., tuple], potentials: Potentials, plan: Plan) -> list[Any]:
    """Apply `reduce` to every step. Its first result is a base-2 log weight per tile."""
    gaussian = potentials.geometry
    assert isinstance(gaussian, Gaussian)
    parts, dims = gaussian.mean.shape
    whitening, log_scale = _whitenings(gaussian)
    whitening = jnp.take_along_axis(whitening, _slot_axes(parts, dims)[:, None], 2) * _Z_SCALE
    if gaussian.relative:
        shift = (gaussian.mean.mean(0) - gaussian.mean)[plan.part]
    else:
        shift = potentials.centres[plan.scene] - gaussian.mean[plan.part]
    residuals = potentials.points[plan.point] + shift
    log_weights = candidate_weights(potentials.unary, plan) / _LN2

    def run_step(step: Tiles) -> tuple:
        size = len(step.blocks) * dims
        matrix, slots = _gather(whitening[:, -size:, -size:], residuals, log_weights, plan, step)
        shares = _shares(matrix, slots)
        levels = [Prefixes(jnp.zeros_like(matrix[0, :1]), jnp.zeros_like(matrix[:, :1]), ())]
        for share in shares[:-1]:
            levels.append(_extend(levels[-1], share))
        value, *others = reduce(levels, shares, step)
        return value * _LN2 + take(log_scale, step.pattern), *others

    return [lax.map(run_step, tiles) for tiles in plan.tiles]


@stage
def _gather(whitening: Array, residuals: Array, log_weights: Array, plan: Plan, step: Tiles) -> Any:
    return take(whitening, step.pattern).transpose(1, 2, 0), gather_slots(
        residuals, log_weights, plan, step
    )


@stage
def _shares(matrix: Float[Array, "M M lanes"], slots: list[Slot]) -> list[Share]:
    def add_up(rows: slice, start: int, position: Array) -> Array:
        return _total(matrix[rows, start + d, None] * x for d, x in enumerate(position))

    shares = []
    for k, (position, log_weight, point) in enumerate(slots):
        start, stop = k * len(position), (k + 1) * len(position)
        own, later = (add_up(r, start, position) for r in (slice(start, stop), slice(stop, None)))
        shares.append(Share(own, later, log_weight, point))
    return shares


def _total(terms: Any) -> Array:
    """An unrolled sum, which XLA fuses and vectorises where it would not a reduction."""
    return functools.reduce(jnp.add, terms)


def _log_weights(prefixes: Prefixes, share: Share, which: Any) -> Array:
    """The log weight that the candidates `which` add to each prefix."""
    log_weight = share.log_weight[which, None]
    for own, residual in zip(share.own, prefixes.residual, strict=False):
        log_weight = log_weight - (own[which, None] + residual) ** 2
    if share.point is not None:
        point = share.point[which, None]
        for taken in prefixes.points:
            log_weight = jnp.where((point == taken) & (point >= 0), LOG_PADDING, log_weight)
    return log_weight


def _extend(prefixes: Prefixes, share: Share) -> Prefixes:
    log_weight, residual, points = _extend_grid(prefixes, share)
    flat = (log_weight.shape[0] * log_weight.shape[1], log_weight.shape[2])
    return Prefixes(
        log_weight.reshape(flat),
        residual.reshape(len(residual), *flat),
        tuple(point.reshape(flat) for point in points),
    )


@stage
def _extend_grid(prefixes: Prefixes, share: Share) -> tuple[Array, Array, list[Array]]:
    log_weight = prefixes.log_weight + _log_weights(prefixes, share, slice(None))
    residual = prefixes.residual[len(share.own) :, None] + share.later[:, :, None]
    points = [] if share.point is None else [*prefixes.points, share.point[:, None]]
    return log_weight, residual, [jnp.broadcast_to(point, log_weight.shape) for point in points]


@stage
def _best_endings(prefixes: Prefixes, last: Share) -> Float[Array, "prefixes lanes"]:
    endings = (_log_weights(prefixes, last, j) for j in range(len(last.log_weight)))
    return prefixes.log_weight + functools.reduce(jnp.maximum, endings)


@stage
def _summed_endings(prefixes: Prefixes, last: Share, peak: Array) -> Float[Array, "prefixes lanes"]:
    base = prefixes.log_weight - peak
    return _total(exp2(_log_weights(prefixes, last, j) + base) for j in range(len(last.log_weight)))


@stage
def _weights(prefixes: Prefixes, last: Share, peak: Array) -> Float[Array, "block prefixes lanes"]:
    return exp2(_log_weights(prefixes, last, slice(None)) + (prefixes.log_weight - peak))


def _log_sum(levels: list[Prefixes], shares: list[Share], step: Tiles) -> tuple[Array]:
    peak = _best_endings(levels[-1], shares[-1]).max(0)
    total = _summed_endings(levels[-1], shares[-1], peak).sum(0)
    return (peak + jnp.log2(jnp.maximum(total, 0.5)),)


def _maximum(levels: list[Prefixes], shares: list[Share], step: Tiles) -> tuple[Array, Array]:
    endings = _best_endings(levels[-1], shares[-1])
    prefix = endings.argmax(0)
    best = jax.tree.map(lambda a: a[..., prefix, jnp.arange(len(prefix))][..., None, :], levels[-1])
    last = _log_weights(best, shares[-1], slice(None))[:, 0].argmax(0)
    return endings.max(0), chosen_candidates(step, last * len(endings) + prefix)


@stage
def _fold_endings(prefixes: Prefixes, last: Share, peak: Array) -> tuple[Array, ...]:
    """Per prefix, the sums over the last slot of w, of w z, and of w z z' above the diagonal."""
    base, terms = prefixes.log_weight - peak, []
    for j in range(len(last.log_weight)):
        weight = exp2(_log_weights(prefixes, last, j) + base)
        z = [own[j] + residual for own, residual in zip(last.own, prefixes.residual, strict=True)]
        first = [weight * entry for entry in z]
        second = [wz * entry for a, wz in enumerate(first) for entry in z[a:]]
        terms.append([weight, *first, *second])
    return together(*map(_total, zip(*terms, strict=True)))


@stage
def _fold(weight: Array, later: Array, own: Array, residual: Array) -> tuple[Array, ...]:
    """Sum one slot out of the weights and of `later`, the weighted z of the slots after it.

    Also gives, per prefix, the weighted sums of this slot's z, z z' and z later'.
    """
    z = [own[:, j, None] + residual[: len(own)] for j in range(len(weight))]
    return (
        _total(weight),
        _total(later.swapaxes(0, 1)),
        _total(w * v for w, v in zip(weight, z, strict=True)),
        _total(w * v * v[:, None] for w, v in zip(weight, z, strict=True)),
        _total(later[:, j] * v[:, None] for j, v in enumerate(z)),
    )


def _moments(levels: list[Prefixes], shares: list[Share], step: Tiles) -> tuple:
    """Each tile's log sum, and under its own weights the marginals, E[z] and E[z z']."""
    dims = len(shares[-1].own)
    peak = _best_endings(levels[-1], shares[-1]).max(0)
    marginals = [_weights(levels[-1], shares[-1], peak).sum(1)]
    weight, *sums = _fold_endings(levels[-1], shares[-1], peak)
    later, second = jnp.stack(sums[:dims]), [term.sum(0, keepdims=True) for term in sums[dims:]]
    for prefixes, share in zip(levels[-2::-1], shares[-2::-1], strict=True):
        grid = (len(share.log_weight), *prefixes.log_weight.shape)
        weight, later = weight.reshape(grid), later.reshape(len(later), *grid)
        marginals.insert(0, weight.sum(1))
        weight, later, first, square, cross = _fold(weight, later, share.own, prefixes.residual)
        later = jnp.concatenate([first, later])
        rows = jnp.concatenate([square.sum(2), cross.sum(2)], 1)
        second = [row[a:] for a, row in enumerate(rows)] + second
    total = jnp.maximum(weight[0], 0.5)
    moments = jnp.concatenate([later[:, 0], *second]) / total
    return peak + jnp.log2(total), [marginal / total for marginal in marginals], moments.T
