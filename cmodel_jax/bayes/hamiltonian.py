"""The posterior by NumPyro's NUTS, started from EM."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import ParamInfo

from cmodel_jax.bayes.draws import PosteriorDraws, draws_at
from cmodel_jax.bayes.laplace import Gaussian, laplace, potential_of
from cmodel_jax.bayes.priors import Priors
from cmodel_jax.bayes.target import Batch, Target, prepare
from cmodel_jax.errors import ConvergenceWarning, require
from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.model.component import as_floats
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import bar
from cmodel_jax.scenes import Scenes

_CHUNK = 25  # iterations between two looks at the progress bar
_MAX_R_HAT, _MAX_DIVERGENT = 1.05, 0.01


def nuts(
    scenes: Scenes,
    part_types: Any = None,
    *,
    priors: Priors | None = None,
    key: PRNGKeyArray | None = None,
    chains: int = 4,
    warmup: int = 200,
    draws: int = 500,
    target_accept: float = 0.85,
    max_tree_depth: int = 8,
    **options: Any,
) -> PosteriorDraws:
    """Sample the posterior of the parameters, with the hypotheses summed out.

    The chains start around the best mode that EM finds. A `ConvergenceWarning` says if they then
    disagree, or often diverge.

    Parameters
    ----------
    warmup, draws : iterations of each chain
    options : those of `cm.fit`; `init` is how components of your own come in
    """
    require(chains > 0 and warmup >= 0 and draws >= 4, "NUTS needs a chain of at least 4 draws")
    fit_key, *keys = jax.random.split(jax.random.key(0) if key is None else key, 1 + chains)
    target, (batch,) = prepare(scenes, part_types, priors, fit_key, None, options)
    potential = potential_of(target, batch)
    gaussian = laplace(potential, target.size)
    frame, settings = jax.tree.map(as_floats, gaussian), (warmup, target_accept, max_tree_depth)

    def begin(key: PRNGKeyArray) -> HMCState:
        start_key, chain_key = jax.random.split(key)
        standard = np.asarray(jax.random.normal(start_key, gaussian.centre.shape), float)
        while not np.isfinite((found := potential(gaussian.at(standard)))[0]):
            standard /= 2
        start = ParamInfo(*map(as_floats, (standard, found[0], found[1] @ gaussian.axes)))
        return _begin(start, chain_key, settings)

    states = list(map(begin, keys))
    advance = _advance.on_one_thread  # type: ignore[attr-defined]
    advance(target, batch, frame, states[0], 0, settings)  # compiled once, not by every thread

    def run(state: HMCState) -> tuple[np.ndarray, np.ndarray]:
        chunks = []
        for done in range(0, warmup + draws, _CHUNK):
            count = min(_CHUNK, warmup + draws - done)
            state, chunk = advance(target, batch, frame, state, count, settings)
            chunks.append([np.asarray(a)[:count] for a in chunk])
            tick(count)
        z, diverging = (np.concatenate(each)[warmup:] for each in zip(*chunks, strict=True))
        return z, diverging

    with bar("NUTS", chains * (warmup + draws)) as tick:
        z, diverging = map(np.stack, zip(*thread_map(run, states, 0), strict=True))
    posterior = draws_at(target, z, scenes, diverging)
    worst = max(float(np.nanmax(each, initial=1)) for each in posterior.r_hat().values())
    if worst > _MAX_R_HAT or diverging.mean() > _MAX_DIVERGENT:
        message = f"NUTS has an R-hat of {worst:.2f}, and {diverging.mean():.1%} divergences"
        advice = "raise draws or target_accept, or narrow the priors"
        warnings.warn(f"{message}: {advice}", ConvergenceWarning, stacklevel=2)
    return posterior


def _kernel(potential: Any, start: ParamInfo, key: PRNGKeyArray, settings: tuple) -> tuple:
    """The first state, and the function that advances one."""
    (warmup, accept, depth), (initialise, step) = settings, hmc(potential)
    state = initialise(
        start, warmup, 0.3, target_accept_prob=accept, max_tree_depth=depth, rng_key=key
    )
    return state, step


@functools.partial(jax.jit, static_argnums=2)
def _begin(start: ParamInfo, key: PRNGKeyArray, settings: tuple) -> HMCState:
    state = _kernel(jnp.sum, start, key, settings)[0]._replace(trajectory_length=None)
    return jax.tree.map(lambda leaf: leaf if leaf is key else leaf.astype(leaf.dtype), state)


@functools.partial(wide_jit, static_argnums=5)
def _advance(
    target: Target, batch: Batch, frame: Gaussian, state: HMCState, count: int, settings: tuple
) -> tuple[HMCState, tuple[Array, Array]]:
    def potential(standard: Array) -> Array:
        return target.potential(frame.at(standard), batch)

    start = ParamInfo(state.z, state.potential_energy, state.z_grad)
    step = _kernel(potential, start, state.rng_key, settings)[1]

    def body(i: int, carry: tuple) -> tuple:
        state, (z, diverging) = carry
        state = step(state)
        return state, (z.at[i].set(frame.at(state.z)), diverging.at[i].set(state.diverging))

    empty = jnp.zeros((_CHUNK, len(state.z))), jnp.zeros(_CHUNK, bool)
    return jax.lax.fori_loop(0, count, body, (state, empty))
