"""Time NUTS on 4 parts and 100 scenes, and a gradient beside NumPyro's own enumeration.

Needs funsor, which NumPyro enumerates with.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from many_parts import EXTENT, random_model
from numpyro.contrib import funsor
from race import timed

import cmodel_jax as cm
from cmodel_jax.inference.potentials import presence_patterns
from cmodel_jax.inference.xla import wide_jit

PARTS = 4


def enumerated(scenes: cm.Scenes) -> Callable[[cm.Constellation], jax.Array]:
    """The sum of log R, with each part's point as a Categorical site that NumPyro sums out."""
    padded = cm.bayes.pad(scenes)
    real = np.pad(padded[..., 0] > 0, ((0, 0), (0, 0), (1, 0)), constant_values=True)
    points = jnp.pad(padded[..., 1:], ((0, 0), (0, 0), (1, 0), (0, 0)))  # choice 0 is "missing"
    area, rows = np.prod(EXTENT), np.arange(len(scenes))

    def program(model: Any) -> None:
        whitening, log_scale = jax.vmap(model.shape.geometry().whitening)(presence_patterns(PARTS))
        with numpyro.plate("scenes", len(scenes)):
            pattern, residuals = 0, []
            for f, (p, count) in enumerate(
                zip(model.presence.probs, model.clutter.counts, strict=True)
            ):
                free = dist.Categorical(logits=jnp.zeros(real.shape[2])).mask(False)
                h = numpyro.sample(f"h{f}", free, infer={"enumerate": "parallel"})
                weight = jnp.where(h > 0, jnp.log(p * area / count), jnp.log1p(-p))
                numpyro.factor(f"part{f}", jnp.where(jnp.asarray(real)[rows, f, h], weight, -1e30))
                pattern = 2 * pattern + (h > 0)
                residuals.append(points[rows, f, h] - model.shape.mean[f])
            z = sum(
                (whitening[pattern][..., 2 * f : 2 * f + 2] * residual[..., None, :]).sum(-1)
                for f, residual in enumerate(residuals)
            )
            log_shape = log_scale[pattern] - (z**2).sum(-1) / 2 - (pattern > 0) * np.log(area)
            numpyro.factor("shape", log_shape)

    return lambda model: funsor.log_density(funsor.enum(program, -2), (model,), {}, {})[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--clutter", type=float, default=8, help="mean points of each type")
    arguments = parser.parse_args()
    truth = random_model(arguments.seed, range(PARTS), arguments.clutter, 3)
    scenes, _ = truth.sample(jax.random.key(arguments.seed), 100, EXTENT)

    start = time.perf_counter()
    posterior = cm.bayes.nuts(scenes, range(PARTS))
    print(
        f"NUTS: {time.perf_counter() - start:.0f} s with EM and compilation,"
        f" R-hat {max(a.max() for a in posterior.r_hat().values()):.3f},"
        f" {posterior.diverging.mean():.2%} divergences,"
        f" least effective size {min(a.min() for a in posterior.effective_size().values()):.0f}"
    )
    start = time.perf_counter()
    cm.bayes.svi(scenes, init=posterior.mode)
    print(f"SVI after it: {time.perf_counter() - start:.0f} s")

    own = wide_jit(jax.value_and_grad(lambda model: model.log_ratio(scenes).sum()))
    peer = wide_jit(jax.value_and_grad(enumerated(scenes)))
    value = timed(lambda: truth.log_ratio(scenes), 50)[1]
    mine, gradient, _ = timed(lambda: jax.tree.leaves(jax.device_get(own(truth)))[1], 50)
    theirs, slow, _ = timed(lambda: jax.tree.leaves(jax.device_get(peer(truth)))[1])
    print(
        f"log_ratio {1e3 * value:.2f} ms; gradient {1e3 * gradient:.2f} ms;"
        f" NumPyro's enumeration {1e3 * slow:.0f} ms, {slow / gradient:.0f} times as long;"
        f" the mean's gradients differ by {np.abs(mine - theirs).max():.0e}"
    )


if __name__ == "__main__":
    main()
