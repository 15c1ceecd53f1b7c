"""The E-step on one batch, read off the gradient of log R."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from cmodel_jax.inference.potentials import Evidence, Gaussian, Potentials
from cmodel_jax.inference.xla import einsum, wide_jit
from cmodel_jax.model.component import Statistics
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data, Scale
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.model.queries import batch_evidence

_LEAST_RESPONSIBILITY = 1e-8  # so that a component without scenes has a finite M-step


class MixtureData(NamedTuple):
    """The same scenes, laid out for each component. Their padding may differ."""

    each: tuple[Data, ...]

    @property
    def counts(self) -> Array:
        return self.each[0].counts

    @property
    def scale(self) -> Scale:
        return self.each[0].scale


class MixtureStatistics(eqx.Module):
    """`each` weighs the scenes by one component's responsibility. See `Statistics`."""

    each: tuple[Statistics, ...]
    scenes: Float[Array, ""]
    estimated: Float[Array, ""]
    log_prob: Float[Array, "I"]
    scale: Scale


def log_probs(model: Constellation | Mixture, method: Any, data: Any) -> Float[Array, "I"]:
    """Of each scene, and 0 for padding."""
    if isinstance(model, Mixture):
        found = list(map(batch_evidence, model.components, method, data.each, strict=True))
        log_ratio = jax.nn.logsumexp(_log_terms(model, found), 1)
        model, data = model.components[0], data.each[0]
    else:
        log_ratio = batch_evidence(model, method, data).log_ratio
    return (log_ratio + model.clutter_log_prob(data)) * data.scene_weight


def log_likelihood(model: Constellation | Mixture, method: Any, data: Any) -> Array:
    return log_probs(model, method, data).sum()


@wide_jit
def batch_statistics(model: Constellation | Mixture, method: Any, data: Any) -> Any:
    """A mixture takes a method for each component, and `MixtureData`."""
    if isinstance(model, Mixture):
        return _mixture_statistics(model, method, data)
    found, gradient_for = _linearised(model, method, data)
    return _statistics(model, found, gradient_for(data.scene_weight), data, data)


def _mixture_statistics(model: Mixture, methods: Any, data: MixtureData) -> MixtureStatistics:
    found, gradients_for = zip(
        *map(_linearised, model.components, methods, data.each, strict=True), strict=True
    )
    terms, first = _log_terms(model, found), data.each[0]
    responsibilities = jnp.maximum(jax.nn.softmax(terms), _LEAST_RESPONSIBILITY).T
    weighted = [
        replace(own, scene_weight=own.scene_weight * _like(weights, own.scene_weight))
        for own, weights in zip(data.each, responsibilities, strict=False)
    ]
    gradients = [f(own.scene_weight) for f, own in zip(gradients_for, weighted, strict=True)]
    taken = [_like(gradient.unary.sum(0), first.point_weight) for gradient in gradients]
    each = []
    for k, own in enumerate(data.each):
        # Without the points that the others take, every component arrives at the same clutter.
        others = _like(sum(taken) - taken[k], own.point_weight) * own.point_weight
        counts = own.counts.at[own.scene, own.types].add(-others)
        rest = replace(own, counts=counts, point_weight=own.point_weight - others)
        statistics = _statistics(model.components[k], found[k], gradients[k], weighted[k], rest)
        each.append(replace(statistics, log_prob=None, scale=None))  # type: ignore[arg-type]
    log_prob = jax.nn.logsumexp(terms, 1) + model.components[0].clutter_log_prob(first)
    estimated = jnp.sum(jnp.array([statistics.estimated for statistics in each]))
    scenes = first.scene_weight
    return MixtureStatistics(tuple(each), scenes.sum(), estimated, log_prob * scenes, first.scale)


def _statistics(
    model: Constellation, found: Evidence, gradient: Potentials, data: Data, of_clutter: Data
) -> Statistics:
    """The clutter and the attributes take their totals from `of_clutter`."""
    residual = scatter = None
    if isinstance(geometry := model.shape.geometry(), Gaussian):
        # Fisher's identity, solved for the moments. It accounts for missing parts and translation.
        slopes: Any = gradient.geometry
        mean, cov = geometry.mean, geometry.cov
        residual = einsum("ab,b->a", cov, slopes.mean.ravel()).reshape(mean.shape)
        excess = einsum("ab,bc,cd->ad", cov, slopes.cov, cov)
        scatter = data.scene_weight.sum() * cov + excess + excess.T
    sources = zip(model.components, (data, data, of_clutter, of_clutter), strict=False)
    return Statistics(
        scenes=data.scene_weight.sum(),
        seen=gradient.presence[:, 1],
        patterns=None if gradient.patterns is None else gradient.patterns.sum(0),
        residual=residual,
        scatter=scatter,
        totals=tuple(component.totals(own, gradient.unary) for component, own in sources),
        estimated=(~found.certified * data.scene_weight).sum(),
        log_prob=(found.log_ratio + model.clutter_log_prob(data)) * data.scene_weight,
        scale=data.scale,
        part_types=model.part_types,
    )


def _linearised(
    model: Constellation, method: Any, data: Data
) -> tuple[Evidence, Callable[[Array], Potentials]]:
    """The evidence, and the gradient of a weighted sum of log R as a function of the weights."""

    def log_ratio(potentials: Potentials) -> tuple[Array, Evidence]:
        found = method.evidence(potentials, data.plan)
        return found.log_ratio, found

    _, pull_back, found = jax.vjp(log_ratio, model.potentials(data), has_aux=True)
    return found, lambda weights: pull_back(weights)[0]


def _log_terms(model: Mixture, found: Any) -> Float[Array, "I K+1"]:
    ratios = [_like(each.log_ratio, found[0].log_ratio) for each in found]
    return model.log_terms(jnp.stack(ratios, 1))


def _like(values: Any, other: Array) -> Array:
    """With the other's amount of padding."""
    return jnp.pad(values, (0, max(len(other) - len(values), 0)))[: len(other)]
