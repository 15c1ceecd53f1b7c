"""From priors to sample sites, and between the sites' values and a model."""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints, transforms

from cmodel_jax.bayes.covariance import (
    RoundCovariance,
    RoundDistribution,
    UnitTriangular,
    embed,
    observed_basis,
    project,
)
from cmodel_jax.bayes.defaults import default_priors
from cmodel_jax.bayes.named import has_standard_shape, parameters_of, places, with_parameters
from cmodel_jax.errors import InputError, require
from cmodel_jax.inference.xla import einsum, is_traced
from cmodel_jax.learning.weak_priors import GivenPriors
from cmodel_jax.model.component import as_floats
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.scenes import Scenes

Values = dict[str, Array]

_PARAMETER_OF = {"offsets": "mean", "offset_cov": "cov", "std": "cov", "correlation": "cov"}
_POSITIVE = ("cov", "std", "clutter", "part_std", "clutter_std")


def sample_model(
    like: Constellation, scenes: Scenes, priors: GivenPriors | None = None
) -> Constellation:
    """Inside a NumPyro program, draw a model with the components of `like` from the priors.

    The priors may depend on earlier sites. `scenes` scale the defaults, and are not observed.
    """
    return Parameterisation.of(like, scenes, priors).sample(like)


def starting_values(
    model: Constellation, scenes: Scenes, priors: GivenPriors | None = None
) -> Values:
    """The values of `sample_model`'s sites that give this model, for `init_to_value`."""
    return Parameterisation.of(model, scenes, priors).values(model)


class TiedNormal(eqx.Module):
    """The mean's half of a normal-inverse-Wishart prior."""

    mean: Array
    weight: Array


class Parameterisation(eqx.Module):
    """A prior for each site, and the fixed values.

    A site has its parameter's name. Where the prior allows, the mean and the covariance are instead
    sampled in `observed_basis`, as "offsets" and "offset_cov", and translation is not a parameter.
    """

    priors: dict[str, Any]
    fixed: Values
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)  # in order of sampling

    @classmethod
    def of(
        cls, model: Constellation, scenes: Scenes, priors: GivenPriors | None, complete: bool = True
    ) -> "Parameterisation":
        """With a site for every parameter or, unless `complete`, only for those that are named."""
        named, defaults = dict(priors.named if priors else {}), default_priors(model, scenes)
        shapes = {name: value.shape for name, value in parameters_of(model).items()}
        if has_standard_shape(model):
            shapes["std"] = shapes["cov"][:1]
            if len(shapes["cov"]) == 2:
                shapes |= {"correlation": shapes["cov"], "shape": ()}
        for name in named:
            require(name in shapes, f"priors name {name!r}, but the model has {', '.join(shapes)}")
        require(
            model.shape.origin is None or not named.keys() & {"mean", "shape"},
            "a prior in float32 would blur positions this far from zero: subtract an origin",
        )
        chosen = {name: defaults[name] for name in places(model) if complete} | named
        if has_standard_shape(model):
            _arrange_shape(model, chosen, shapes, defaults, complete)
        sites, fixed = {}, {}
        for name, prior in chosen.items():
            is_standard = name not in places(model) or places(model)[name].is_standard
            if isinstance(prior, dist.Distribution):
                sites[name], shapes[name] = _fitted(name, prior, shapes[name], is_standard)
            elif isinstance(prior, TiedNormal):
                sites[name] = prior
            else:
                fixed[name] = _held(name, prior, shapes[name])
        order = sorted(sites, key=lambda name: (name == "offsets", name))
        result = cls(sites, fixed, tuple((name, shapes[name]) for name in order))
        if fixed and not any(map(is_traced, (*fixed.values(), *parameters_of(model).values()))):
            for component in result.build(model, result.values(model)).components:
                getattr(component, "__check_init__", lambda: None)()
        return result

    @property
    def free_parameters(self) -> set[str]:
        return {_PARAMETER_OF.get(site, site) for site in self.priors}

    def distribution(self, name: str, values: Values) -> dist.Distribution:
        """Of a whole site, given the values of the earlier ones."""
        prior, shape = self.priors[name], dict(self.shapes)[name]
        if isinstance(prior, TiedNormal):
            return dist.MultivariateNormal(prior.mean, values["offset_cov"] / prior.weight)
        return prior.expand(shape[: len(shape) - prior.event_dim]).to_event()

    def sample(self, like: Constellation) -> Constellation:
        values: Values = {}
        for name, _ in self.shapes:
            values[name] = jnp.asarray(numpyro.sample(name, self.distribution(name, values)))
        model = self.build(like, values)
        for name, value in parameters_of(model).items():
            if name not in values and name not in self.fixed:
                numpyro.deterministic(name, value)
        return model

    def log_prob(self, values: Values) -> Array:
        terms = (self.distribution(name, values).log_prob(values[name]) for name in self.priors)
        return as_floats(sum(terms))

    def values(self, model: Constellation) -> Values:
        """What the sites must be to give this model."""
        known = parameters_of(model)
        if has_standard_shape(model):
            basis, cov = observed_basis(model.shape), known["cov"]
            known["offsets"] = einsum("pa,a->p", basis, known["mean"].ravel())
            known["std"] = std = jnp.sqrt(cov if cov.ndim == 1 else jnp.diag(cov))
            if cov.ndim == 2:
                known["offset_cov"] = project(basis, cov)
                known["correlation"] = jnp.fill_diagonal(
                    cov / jnp.outer(std, std), 1, inplace=False
                )
        return {name: known[name].reshape(shape) for name, shape in self.shapes}

    def build(self, like: Constellation, values: Values) -> Constellation:
        """`like`, with the fixed values and those of these sites."""
        given = self.fixed | values
        if has_standard_shape(like):
            basis = observed_basis(like.shape)
            if "offsets" in given:
                given["mean"] = einsum("pa,p->a", basis, given.pop("offsets"))
            if "offset_cov" in given:
                given["cov"] = embed(basis, given.pop("offset_cov"))
            if "std" in given:
                std, correlation = given.pop("std"), given.pop("correlation", None)
                given["cov"] = std**2 if correlation is None else jnp.outer(std, std) * correlation
        return with_parameters(like, given)

    def transform(self, name: str) -> transforms.Transform:
        """From unconstrained numbers to the site's values."""
        support = getattr(self.priors[name], "support", constraints.real)
        if isinstance(support, type(constraints.positive_definite)):
            return UnitTriangular()
        return transforms.biject_to(support)

    def unconstrain(self, values: Values) -> Values:
        return {name: as_floats(self.transform(name).inv(value)) for name, value in values.items()}

    def constrain(self, free: Values) -> tuple[Values, Array]:
        """The sites' values, and the log of the Jacobian's determinant."""
        values = {name: as_floats(self.transform(name)(z)) for name, z in free.items()}
        terms = (self.transform(n).log_abs_det_jacobian(free[n], values[n]) for n in free)
        return values, as_floats(sum(jnp.sum(term) for term in terms))


def is_identity(transform: Any) -> bool:
    while isinstance(transform, transforms.IndependentTransform):
        transform = transform.base_transform
    return isinstance(transform, transforms.IdentityTransform)


def step_unit(name: str, transform: Any, free: Array, model: Constellation) -> Array | float:
    """Roughly one scene's spread in an unconstrained site, which conditions steps in it."""
    if not is_identity(transform):
        return 1.0
    place, values = places(model).get(name), parameters_of(model)
    if place is not None and not place.is_standard:
        size = jnp.sqrt((free**2).mean())
        return jnp.where(size > 0, size, 1)
    if name in ("mean", "offsets"):
        cov = values["cov"]
        return jnp.sqrt((cov if cov.ndim == 1 else jnp.diag(cov)).mean())
    return values[name.replace("mean", "std")].mean()


def base_of(prior: Any) -> Any:
    """The distribution under any `expand` and `to_event`."""
    while isinstance(prior, dist.ExpandedDistribution | dist.Independent):
        prior = prior.base_dist
    return prior


def _arrange_shape(
    model: Constellation, chosen: dict, shapes: dict, defaults: dict, complete: bool
) -> None:
    """Turn the priors that concern a Gaussian shape into ones for its sites, in place."""
    basis, is_matrix = observed_basis(model.shape), len(shapes["cov"]) == 2
    size, lost = len(basis), basis.shape[1] - len(basis)
    shapes |= {"offsets": (size,), "offset_cov": (size, size)}
    if not size:  # one part, which can be anywhere
        for name in ("mean", "cov", "std", "correlation", "shape"):
            chosen.pop(name, None)
        return
    if joint := chosen.pop("shape", None):
        fits = joint.mean.shape in (shapes["mean"], basis.shape[1:])
        require(fits, _misfit("shape", joint.mean.shape, shapes["mean"]))
        chosen.pop("mean", None)
        chosen["cov"] = dist.InverseWishart(joint.dof, joint.scale)
        chosen["offsets"] = TiedNormal(einsum("pa,a->p", basis, joint.mean.ravel()), joint.weight)
    if "std" in chosen or "correlation" in chosen:
        chosen.pop("cov", None)
        chosen.setdefault("std", defaults["std"])
        if is_matrix:
            chosen.setdefault("correlation", defaults.get("correlation", jnp.eye(1)))

    mean, cov = chosen.get("mean"), chosen.get("cov")
    if complete and lost and isinstance(mean, dist.Normal) and mean.shape() == ():
        chosen["offsets"] = dist.Normal(0.0, chosen.pop("mean").scale)
    if isinstance(cov, RoundCovariance):
        name = "offset_cov" if is_matrix else "cov"
        chosen[name] = RoundDistribution(chosen.pop("cov"), shapes[name])
    elif isinstance(cov, dist.InverseWishart | dist.InverseWishartCholesky):
        require(cov.shape() == shapes["cov"], _misfit("cov", cov.shape(), shapes["cov"]))
        scale = project(basis, as_floats(chosen.pop("cov").scale_matrix))
        chosen["offset_cov"] = dist.InverseWishart(cov.concentration - lost, scale)


def _fitted(
    name: str, prior: Any, shape: tuple[int, ...], is_standard: bool
) -> tuple[dist.Distribution, tuple[int, ...]]:
    """The prior over the parameter itself and not a factor of it, and its site's shape."""
    if prior.support is constraints.lower_cholesky and is_standard:
        prior = dist.TransformedDistribution(prior, transforms.CholeskyTransform().inv)
    elif prior.support is constraints.corr_cholesky and is_standard:
        prior = dist.TransformedDistribution(prior, transforms.CorrMatrixCholeskyTransform().inv)
    if is_standard:
        _check_support(name, prior, shape)
    if prior.shape() == (math.prod(shape),):
        return prior, prior.shape()
    fits = _broadcasts(prior.shape(), shape)
    fits = fits and shape[len(shape) - prior.event_dim :] == prior.event_shape
    require(fits, _misfit(name, prior.shape(), shape))
    return prior, shape


def _check_support(name: str, prior: Any, shape: tuple[int, ...]) -> None:
    support = prior.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    low, high = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    if is_traced(low) or is_traced(high):
        return
    if name == "correlation":
        need, met = "correlation matrices", support is constraints.corr_matrix
    elif name in ("cov", "offset_cov") and len(shape) == 2:
        need, met = "covariance matrices", support is constraints.positive_definite
    elif name == "presence" and len(shape) > 1:
        need, met = "tables that sum to 1", support is constraints.simplex
    elif name == "presence":
        need, met = (
            "0 to 1",
            support is constraints.simplex or (np.min(low) >= 0 and np.max(high) <= 1),
        )
    else:
        need, met = "positive numbers", name not in _POSITIVE or np.min(low) >= 0
    require(met, f"the prior on {name} must keep to {need}, which {type(prior).__name__} does not")


def _held(name: str, value: Array, shape: tuple[int, ...]) -> Array:
    if name == "cov" and len(shape) == 2 and value.shape in ((), shape[:1]):
        return jnp.eye(shape[0]) * value
    if value.shape == (math.prod(shape),):
        return value.reshape(shape)
    if not _broadcasts(value.shape, shape):
        raise InputError(_misfit(name, value.shape, shape))
    return jnp.broadcast_to(value, shape)


def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(given[::-1], shape[::-1], strict=False)
    return len(given) <= len(shape) and all(a in (1, b) for a, b in pairs)


def _misfit(name: str, given: tuple[int, ...], shape: tuple[int, ...]) -> str:
    return f"the prior on {name} has shape {given}, but the parameter has {shape}"
