"""What it takes to make XLA emit fast loops."""

import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.scheduling_groups import xla_metadata_call

_UNROLL = 16
_MAPPINGS = 0.4  # of those allowed: one long job may need as many again
_WIDE = {"xla_cpu_prefer_vector_width": 512}
_ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}

# A GPU would otherwise multiply matrices in TF32.
einsum = functools.partial(jnp.einsum, precision="highest")


def wide_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` with 512-bit vectors where the CPU has them. XLA's default is 256.

    Its attribute `on_one_thread` is for callers that keep the cores busy themselves.
    """
    nested = jax.jit(function, **options)
    outermost = jax.jit(function, compiler_options=_WIDE, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost jit may have compiler options.
        return (nested if is_tracing(args, kwargs) else outermost)(*args, **kwargs)

    call.on_one_thread = jax.jit(function, compiler_options=_WIDE | _ONE_THREAD, **options)  # type: ignore[attr-defined]
    return call


def make_room() -> None:
    """Forget compiled code before XLA crashes at Linux's limit on a process's memory mappings."""
    own, limit = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
    if limit.exists() and own.read_bytes().count(b"\n") > _MAPPINGS * int(limit.read_text()):
        jax.clear_caches()
        gc.collect()


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_tracing(*trees: Any) -> bool:
    """Whether a function of these pytrees would give traced results."""
    return any(map(is_traced, (jnp.zeros(()), *jax.tree.leaves(trees))))


def stage(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a function from being fused with its neighbours.

    XLA's CPU backend drops optimisation barriers and merges a whole tile into one loop that it
    cannot vectorise, at a tenth of the speed. A call that is not inlined stays a loop of its own.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return xla_metadata_call(function, inlineable="false")(*args)

    return call


def together(*arrays: Array) -> tuple[Array, ...]:
    """Return arrays of one shape unchanged, but have one loop compute them all.

    On a CPU only a reduction can have several outputs. Otherwise each would repeat the work that
    they share. So this takes the maximum of two copies.
    """
    twice = tuple(jnp.broadcast_to(array, (2, *array.shape)) for array in arrays)
    lowest = tuple(np.array(-np.inf, array.dtype) for array in arrays)
    return lax.reduce(twice, lowest, lambda a, b: tuple(map(lax.max, a, b, strict=True)), (0,))


def whiten(cov: Array, right: Array) -> tuple[Array, Array]:
    """inv(L) @ right and log det L, where L is the Cholesky factor of a small `cov`.

    This is plain elimination, because two batched LAPACK calls at once can deadlock jaxlib's pool
    of CPU threads.
    """
    row = jnp.arange(len(cov))[:, None]

    def eliminate(both: Array, k: Array) -> tuple[Array, None]:
        pivot = both[k] * lax.rsqrt(both[k, k])
        below = both - jnp.where(row > k, pivot[: len(cov), None] * pivot, 0)
        return jnp.where(row == k, pivot, below), None

    both, _ = lax.scan(eliminate, jnp.hstack([(cov + cov.T) / 2, right]), row[:, 0])
    return both[:, len(cov) :], jnp.log(jnp.diag(both)).sum()


# Minimax coefficients of 2^x on [-1/2, 1/2], highest power first. Relative error: 2e-7.
_EXP2 = (1.326472e-3, 9.671513e-3, 5.550734e-2, 2.402224e-1, 6.931470e-1, 1.0)
# Adding this rounds to an integer, and leaves float32's biased exponent in the low bits.
_ROUNDER = np.float32(1.5 * 2**23 + 127)


@jax.custom_jvp
def exp2(x: Array) -> Array:
    """2^x for x up to 1, at twice the speed of XLA's in float32."""
    x = jnp.minimum(x, 1)  # far-off hypotheses have huge rounding errors, which must not overflow
    if x.dtype != jnp.float32:
        return jnp.exp2(x)
    x = jnp.maximum(x, -127)
    bits = lax.bitcast_convert_type(x + _ROUNDER, jnp.int32)
    fraction = x - (bits - _ROUNDER.view(np.int32)).astype(jnp.float32)
    power = _EXP2[0] * fraction + _EXP2[1]
    for coefficient in _EXP2[2:]:
        power = power * fraction + coefficient
    return power * lax.bitcast_convert_type(bits << 23, jnp.float32)


exp2.defjvps(lambda tangent, value, _: tangent * value * float(np.log(2)))


def exp(x: Array) -> Array:
    """e^x for x up to 0.69, by `exp2`."""
    return exp2(x * float(1 / np.log(2)))


def fold(operation: Callable[[Array, Array], Array], x: Array) -> Array:
    """Reduce the first axis by unrolled steps, which vectorise where XLA's reductions do not."""
    while len(x) > _UNROLL:
        size = max(k for k in range(1, _UNROLL + 1) if len(x) % k == 0)
        if size == 1:
            return operation(x[0], fold(operation, x[1:]))
        x = stage(functools.partial(functools.reduce, operation))(x.reshape(size, -1, *x.shape[1:]))
    return functools.reduce(operation, x)


@jax.custom_jvp
def log_sum_exp(x: Array) -> Array:
    """Over the first axis, of finite values."""
    if x.ndim == 1:
        return jnp.log(jnp.exp(x - x.max()).sum()) + x.max()
    peak = stage(lambda x: fold(jnp.maximum, x))(x)
    return (
        jnp.log(jnp.maximum(fold(jnp.add, stage(lambda x, peak: exp(x - peak))(x, peak)), 0.5))
        + peak
    )


@log_sum_exp.defjvp
def _log_sum_exp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    total = log_sum_exp(primals[0])
    return total, (exp(primals[0] - total) * tangents[0]).sum(0)
