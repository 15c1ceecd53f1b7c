"""EM for the posterior's mode: closed forms for conjugate priors, and L-BFGS for the others."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from cmodel_jax.bayes.conjugate import (
    clutter_step,
    covariance_step,
    expected_log_likelihood,
    normal_moments,
    presence_step,
    regress,
)
from cmodel_jax.bayes.covariance import (
    RoundDistribution,
    observed_basis,
)
from cmodel_jax.bayes.named import (
    ATTRIBUTES,
    has_own_prior,
    has_standard_shape,
    is_built_in,
    parameters_of,
    places,
    with_parameters,
)
from cmodel_jax.bayes.parameterisation import (
    Parameterisation,
    TiedNormal,
    Values,
    base_of,
    step_unit,
)
from cmodel_jax.inference.xla import einsum
from cmodel_jax.learning import em
from cmodel_jax.learning.gradient import ascend
from cmodel_jax.learning.weak_priors import WEAK_PRIORS, GivenPriors, Loose, WeakPriors
from cmodel_jax.model.component import Statistics
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data, Scale
from cmodel_jax.model.star import StarShape
from cmodel_jax.scenes import Scenes

_STEPS = 12  # of L-BFGS in one M-step, where they need no sum over hypotheses
_COV_SITES = ("cov", "offset_cov", "std", "correlation")
_CONJUGATE: dict[str, tuple[type, ...]] = {
    "mean": (dist.Normal, dist.MultivariateNormal),
    "offsets": (TiedNormal,),
    "offset_cov": (dist.InverseWishart, RoundDistribution),
    "cov": (RoundDistribution,),
    "presence": (dist.Beta, dist.Dirichlet),
    "clutter": (dist.Gamma,),
}


class NamedPriors(WeakPriors):
    """The named priors, and the components' weak ones for the rest."""

    sites: Parameterisation
    typical: Values  # a value of each site inside its prior

    @classmethod
    def of(cls, model: Constellation, scenes: Scenes, priors: GivenPriors) -> "NamedPriors":
        sites = Parameterisation.of(model, scenes, priors, complete=False)
        return cls(sites, _typical(sites, model))

    def starts(self, models: list[Constellation]) -> list[Constellation]:
        """Every fourth takes its mean from the prior, if that tells the parts apart."""
        return [_inside(self, model, i % 4 == 3) for i, model in enumerate(models)]

    def with_background(self, model: Constellation, background: Data) -> Constellation:
        names = [name for name in ("clutter", *ATTRIBUTES[2:]) if self._is_named(name)]
        if not names:
            return model
        nothing = em.Known(jnp.full((len(background.counts), len(model.part_types)), -1))
        start = _inside(self, model, False)
        fitted = parameters_of(self.m_step(start, em.batch_statistics(start, nothing, background)))
        return with_parameters(model, {name: fitted[name] for name in names})

    def log_prior(self, model: Constellation, scale: Scale) -> Array:
        values = self.sites.values(model)
        total = self.sites.log_prob(values)
        for name, prior in self.sites.priors.items():
            total += prior.log_volume(values[name]) if isinstance(prior, RoundDistribution) else 0
        replaced = [
            self._is_named(*_COV_SITES),
            *map(self._is_named, ("presence", "clutter")),
            False,
        ]
        for component, is_replaced in zip(model.components, replaced, strict=False):
            total += (
                0 if is_replaced and not has_own_prior(component) else component.log_prior(scale)
            )
        return total

    def m_step(self, model: Constellation, statistics: Statistics) -> Constellation:
        before, default = self.sites.values(model), WEAK_PRIORS.m_step(model, statistics)
        if is_built_in(model.shape) and self._is_named("mean", "offsets", *_COV_SITES):
            default = replace(default, shape=self._shape_step(model, statistics))
        if is_built_in(model.attributes) and self._is_named(*ATTRIBUTES):
            default = replace(default, attributes=model.attributes)
        values = before | {
            name: value
            for name, value in self.sites.values(default).items()
            if self._role(model, name) == "shape" and self._is_conjugate(model, name)
        }
        for name, step in (("presence", presence_step), ("clutter", clutter_step)):
            if self._is_conjugate(model, name):
                found = step(base_of(self.sites.priors[name]), statistics)
                values[name] = found.reshape(before[name].shape)
        moved = self.sites.build(default, values)

        def objective(candidate: Constellation) -> Array:
            fit = expected_log_likelihood(candidate, model, statistics)
            return fit + self.log_prior(candidate, statistics.scale)

        names = [n for n in before if self._has_statistics(model, n)]
        names = [n for n in names if not self._is_conjugate(model, n)]
        if is_built_in(model.attributes) and self._is_named(*ATTRIBUTES):
            names += [name for name in ATTRIBUTES if not self._is_named(name)]
        moved = ascend(objective, self._freed(moved, names), _STEPS)
        if isinstance(model.shape, StarShape):
            return replace(moved, shape=model.shape.kept_apart(moved.shape, model.part_types))
        return moved

    def loose(self, model: Constellation) -> Loose:
        names = [name for name in self.sites.priors if not self._has_statistics(model, name)]
        names += [
            name
            for name, place in places(model).items()
            if place.is_loose and not self._is_named(name)
        ]
        return self._freed(model, names)

    def _is_named(self, *names: str) -> bool:
        return any(name in self.sites.priors or name in self.sites.fixed for name in names)

    def _role(self, model: Constellation, name: str) -> str:
        return places(model)[name].role if name in places(model) else "shape"

    def _has_statistics(self, model: Constellation, name: str) -> bool:
        return is_built_in(getattr(model, self._role(model, name)))

    def _is_conjugate(self, model: Constellation, name: str) -> bool:
        prior = base_of(self.sites.priors.get(name))
        if isinstance(prior, dist.MultivariateNormal) and prior.event_shape != (
            parameters_of(model)[name].size,
        ):
            return False
        if isinstance(prior, dist.Dirichlet) and parameters_of(model)[name].ndim == 1:
            return False
        return isinstance(prior, _CONJUGATE.get(name, ())) and self._has_statistics(model, name)

    def _freed(self, model: Constellation, names: list[str]) -> Loose:
        """Steps in these sites and parameters, each unconstrained and in a unit of its own."""
        values, plain = self.sites.values(model), parameters_of(model)

        def transform(name: str) -> Any:
            if name in values:
                return self.sites.transform(name)
            is_deviation = name in ATTRIBUTES[1::2] and places(model)[name].is_standard
            return (
                dist.transforms.ExpTransform if is_deviation else dist.transforms.IdentityTransform
            )()

        start = {name: transform(name).inv((plain | values)[name]) for name in names}

        units = {name: step_unit(name, transform(name), start[name], model) for name in names}

        def build(steps: Values) -> Constellation:
            moved = {n: transform(n)(start[n] + units[n] * steps[n]) for n in names}
            return self.sites.build(model, values | moved)

        return jax.tree.map(jnp.zeros_like, start), build

    def _shape_step(self, model: Any, statistics: Statistics) -> Any:
        """The mean given the covariance, then the covariance given the mean."""
        assert statistics.residual is not None and statistics.scatter is not None
        shape, scenes, priors = model.shape, statistics.scenes, self.sites.priors
        basis, shift = observed_basis(shape), statistics.residual.ravel() / scenes
        average, tied = shape.mean.ravel() + shift, priors.get("offsets")
        mean = shape.mean.ravel() if self._is_named("mean") else average
        if tied is not None:
            offsets = scenes * einsum("pa,a->p", basis, average) + tied.weight * tied.mean
            mean = einsum("pa,p->a", basis, offsets) / (scenes + tied.weight)
        elif self._is_conjugate(model, "mean"):
            centre, spread = normal_moments(priors["mean"], dict(self.sites.shapes)["mean"])
            mean = centre + regress(spread, spread + shape.cov / scenes, basis, average - centre)

        # Translation is not observed, so it takes whatever value suits the new mean best.
        left = regress(shape.cov, shape.cov, basis, average - mean)
        scatter = statistics.scatter + scenes * (jnp.outer(left, left) - jnp.outer(shift, shift))
        if not self._is_named(*_COV_SITES):
            centred = replace(statistics, residual=statistics.residual * 0, scatter=scatter)
            model = replace(model, shape=shape.m_step(centred))
        for name in {"cov", "offset_cov"} & priors.keys():
            if self._is_conjugate(model, name):
                cov = covariance_step(self.sites, model, name, scatter, mean, statistics)
                model = self.sites.build(model, {name: cov})
        return with_parameters(model, {"mean": mean}).shape


@jax.jit
def _typical(sites: Parameterisation, model: Constellation) -> Values:
    """The median of a few draws, in unconstrained coordinates. Improper priors keep the model's."""
    values = sites.values(model)
    for name, _ in sites.shapes:
        transform, keys = sites.transform(name), jax.random.split(jax.random.key(0), 15)
        if isinstance(prior := sites.priors[name], TiedNormal):
            values[name] = prior.mean
        elif not isinstance(prior, RoundDistribution | dist.InverseWishart):
            try:
                draws = jax.lax.map(sites.distribution(name, values).sample, keys)
            except NotImplementedError:
                continue
            values[name] = transform(jnp.median(jax.lax.map(transform.inv, draws), 0))
    return values


@jax.jit
def _inside(priors: NamedPriors, model: Constellation, centred: Any) -> Constellation:
    """Move the values that the priors rule out."""
    sites = priors.sites
    values = sites.values(model)
    if "mean" in values and has_standard_shape(model) and model.shape.invariance == "translation":
        gap = (priors.typical["mean"] - values["mean"]).reshape(len(model.part_types), -1)
        values["mean"] += jnp.broadcast_to(gap.mean(0), gap.shape).reshape(values["mean"].shape)
    for name, value in values.items():
        prior, free = sites.priors[name], sites.transform(name).inv(value)
        allowed = jnp.isfinite(free) if free.shape == value.shape else jnp.isfinite(free).all()
        if name in ("mean", "offsets"):
            allowed &= jnp.logical_not(centred & _tells_parts_apart(prior, priors.typical[name]))
        if not isinstance(prior, TiedNormal):
            allowed &= (
                jnp.isfinite(sites.distribution(name, values).log_prob(value)) | ~allowed.all()
            )
        values[name] = jnp.where(allowed, value, priors.typical[name])
    return sites.build(model, values)


def _tells_parts_apart(prior: Any, typical: Array) -> bool:
    return isinstance(prior, TiedNormal) or np.prod(prior.shape()) == typical.size
