"""The posterior's density over one unconstrained vector, which the samplers share."""

import math
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray

from cmodel_jax.bayes.covariance import cholesky, embed, observed_basis, project
from cmodel_jax.bayes.defaults import default_covariance
from cmodel_jax.bayes.named import has_own_prior, has_standard_shape, on_device, parameters_of
from cmodel_jax.bayes.parameterisation import Parameterisation, Values, is_identity, step_unit
from cmodel_jax.bayes.priors import Priors
from cmodel_jax.errors import require
from cmodel_jax.inference.xla import einsum, wide_jit
from cmodel_jax.learning.expectation import log_probs
from cmodel_jax.learning.fitting import fit
from cmodel_jax.model import planning
from cmodel_jax.model.choice import Method, choose_method
from cmodel_jax.model.component import as_floats
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data
from cmodel_jax.scenes import Scenes

MAX_PARAMETERS = 2000

_REUSE = 10_000  # gradients, for the choice of a plan


class Batch(eqx.Module):
    """Some of the scenes. Their log densities as clutter keep float32 sums small."""

    data: Data  # with a leading axis, over which the sum loops
    baseline: Float[Array, "shares I"]
    weight: Float[Array, ""]  # what makes their likelihood stand for that of all


class Target(eqx.Module):
    """The vector holds steps from the starting model, each in its site's `step_unit`."""

    sites: Parameterisation
    start: Constellation
    method: Any

    def values(self, z: Float[Array, "n"]) -> tuple[Values, Array]:
        """The sites' values, and the log of the Jacobian's determinant."""
        free = self.sites.unconstrain(self.sites.values(self.start))
        sizes = {n: step_unit(n, self.sites.transform(n), free[n], self.start) for n in free}
        steps = ravel_pytree(free)[1](z)
        values, volume = self.sites.constrain({n: free[n] + sizes[n] * steps[n] for n in free})
        volumes = {name: free[name].size * jnp.log(sizes[name]) for name in free}
        for name in free.keys() & {"mean", "offsets"} if has_standard_shape(self.start) else ():
            if is_identity(self.sites.transform(name)):
                factor = self._mean_factor(name, values)
                move = einsum("ab,b->a", factor, steps[name].ravel()).reshape(free[name].shape)
                values[name], volumes[name] = free[name] + move, jnp.log(jnp.diag(factor)).sum()
        return values, volume + sum(volumes.values())

    def _mean_factor(self, name: str, values: Values) -> Array:
        """The mean moves in the shape's own deviations, or a few scenes would make a funnel."""
        shape: Any = self.sites.build(self.start, values).shape
        basis = observed_basis(shape)
        cov = project(basis, shape.cov)
        return cholesky(cov if name == "offsets" else embed(basis, cov))

    def model(self, z: Float[Array, "n"]) -> Constellation:
        return self.sites.build(self.start, self.values(z)[0])

    def potential(self, z: Float[Array, "n"], batch: Batch) -> Float[Array, ""]:
        """Minus the log joint density, less the batch's baseline."""
        values, volume = self.values(z)
        model = self.sites.build(self.start, values)
        scale = jax.tree.map(lambda leaf: leaf[0], batch.data.scale)
        own = sum(c.log_prior(scale) for c in model.components if has_own_prior(c))
        fit = (_log_probs(model, self.method, batch.data) - batch.baseline).sum()
        return -(batch.weight * fit + self.sites.log_prob(values) + volume + own)

    @property
    def size(self) -> int:
        free = jax.eval_shape(lambda t: t.sites.unconstrain(t.sites.values(t.start)), self)
        return sum(leaf.size for leaf in free.values())


value_and_grad = wide_jit(jax.value_and_grad(lambda z, target, batch: target.potential(z, batch)))


@jax.jit
def parameters_at(target: Target, z: Float[Array, "draws n"]) -> Values:
    return jax.lax.map(lambda one: parameters_of(target.model(one)), z)


def prepare(
    scenes: Scenes,
    part_types: Any,
    priors: Priors | None,
    key: PRNGKeyArray,
    batch_size: int | None,
    options: dict[str, Any],
) -> tuple[Target, list[Batch]]:
    """Run EM with `options`, and freeze a plan of the scenes for its model."""
    require(isinstance(scenes, Scenes), "a posterior needs Scenes, not a stream or a plan")
    require(len(scenes), "there are no scenes to fit")
    priors, init = priors or Priors(), options.get("init")
    refused = [options.get(name) for name in ("components", "share", "rotations")]
    require(
        all(each is None for each in (*refused, scenes.parents, priors.named.get("share")))
        and isinstance(init, Constellation | None),
        "a posterior is of one constellation, not of a mixture or of motifs",
    )
    for_em = priors
    if not priors.named.keys() & {"shape", "cov", "std", "correlation"} and (
        init is None or has_standard_shape(init)
    ):  # on a few scenes, EM's own default would collapse
        for_em = priors.replace(cov=default_covariance(scenes, init))
    start = on_device(fit(scenes, part_types, key=key, priors=for_em, **options).model)

    scenes = replace(scenes, mesh=None)
    count = math.ceil(len(scenes) / (batch_size or len(scenes)))
    order = np.random.default_rng(0).permutation(len(scenes))
    shares = [scenes[order[i::count]] for i in range(count)] if count > 1 else [scenes]
    method, plans = _plan(start, scenes, shares, options.get("method", "auto"))
    target = Target(Parameterisation.of(start, scenes, priors), start, method)
    require(size := target.size, "the priors hold every parameter fixed")
    require(size <= MAX_PARAMETERS, f"{size} parameters are over the limit of {MAX_PARAMETERS}")
    return target, [Batch(jax.device_put(d), _baseline(start, d), as_floats(count)) for d in plans]


def _plan(
    model: Constellation, scenes: Scenes, shares: list[Scenes], method: Method
) -> tuple[Any, list[Data]]:
    """The method, and each share's data. They have one layout where they can."""
    chosen = choose_method(model, scenes, method, None, _REUSE)
    layout = planning.layout_for_reuse(model, shares, chosen, _REUSE)
    plans = [planning.plan(model, share, chosen, layout).batches for share in shares]
    return chosen, [jax.tree.map(lambda *a: np.stack(a), *batches) for batches in plans]


def _log_probs(model: Constellation, method: Any, data: Data) -> Float[Array, "shares I"]:
    if len(data.counts) == 1:
        return log_probs(model, method, jax.tree.map(lambda leaf: leaf[0], data))[None]
    return jax.lax.map(lambda share: log_probs(model, method, share), data)


@jax.jit
def _baseline(model: Constellation, data: Data) -> Array:
    """The scenes' density as clutter, which is most of their size and needs no sum."""
    return jax.vmap(lambda share: model.clutter_log_prob(share) * share.scene_weight)(data)
