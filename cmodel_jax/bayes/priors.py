"""The priors that a user names."""

import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from cmodel_jax.bayes.covariance import NormalInverseWishart, RoundCovariance
from cmodel_jax.bayes.mode import NamedPriors
from cmodel_jax.errors import InputError, require
from cmodel_jax.model.component import as_floats, concrete
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.scenes import Scenes

_OVERLAPS = {"shape": ("mean", "cov", "std", "correlation"), "cov": ("std", "correlation")}


class Priors:
    """A NumPyro distribution for each named parameter, or an array to hold it fixed.

    Both are broadcast to the parameter's shape. What is not named keeps its default.

    Parameters
    ----------
    mean : (F, D), or flat
    cov : the covariance or its Cholesky factor; the variances if diagonal; or a `RoundCovariance`
    std, correlation : the covariance in two factors, instead of `cov`
    shape : a `NormalInverseWishart`, instead of `mean` and `cov`
    presence : (F,) probabilities, a Dirichlet over the flattened table, or a (2,)*F table
    clutter : (T,) mean counts in the model's area, which for a new fit is the scenes' mean
    part_mean, part_std, clutter_mean, clutter_std : of Gaussian attributes
    weights, share : of a mixture, in `cm.fit`: a Dirichlet and a Beta. Components share the rest
    others : the arrays of your own components, by their fields' names
    """

    def __init__(self, **named: Any) -> None:
        self.named: Mapping[str, Any] = {
            name: _checked(name, prior) for name, prior in named.items() if prior is not None
        }
        for name, others in _OVERLAPS.items():
            for other in self.named.keys() & set(others):
                require(name not in self.named, f"priors name both {name} and {other}: give one")

    def __bool__(self) -> bool:
        return bool(self.named)

    def __repr__(self) -> str:
        kinds = (f"{name}={type(prior).__name__}" for name, prior in self.named.items())
        return f"Priors({', '.join(kinds)})"

    def replace(self, **named: Any) -> "Priors":
        """These priors with some changed. None restores a default."""
        return Priors(**{**self.named, **named})

    @property
    def need_a_table(self) -> bool:
        """Whether the prior on presence is one for a joint table."""
        prior: Any = self.named.get("presence", 0.0)
        if isinstance(prior, dist.Distribution):
            return prior.support is dist.constraints.simplex
        return np.ndim(prior) > 1

    def for_any_size(self) -> "Priors":
        """Those that suit any number of parts."""

        def is_scalar(prior: Any) -> bool:
            if isinstance(prior, dist.Distribution):
                return prior.shape() == ()
            return isinstance(prior, RoundCovariance) or getattr(prior, "shape", None) == ()

        return Priors(**{name: prior for name, prior in self.named.items() if is_scalar(prior)})

    def for_em(self, model: Constellation, scenes: Scenes) -> NamedPriors:
        """Bound to models like this one."""
        return NamedPriors.of(model, scenes, self)

    def fingerprint(self) -> str:
        """The same in every process, although the order of a distribution's leaves is not."""
        return hashlib.sha256(repr(_described(dict(self.named))).encode()).hexdigest()


def _described(node: Any) -> Any:
    if isinstance(node, dict):
        return [(name, _described(node[name])) for name in sorted(node)]
    if isinstance(node, dist.Distribution):
        fields = {name: vars(node).get(name) for name in node.gather_pytree_data_fields()}
        return type(node).__name__, _described(fields)
    return type(node).__name__, [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(node)]


def _checked(name: str, prior: Any) -> Any:
    is_joint = isinstance(prior, NormalInverseWishart)
    require(is_joint == (name == "shape"), "a NormalInverseWishart is the one prior named shape")
    if isinstance(prior, RoundCovariance):
        require(name == "cov", f"a RoundCovariance is a prior for cov, not for {name}")
    if is_joint or isinstance(prior, RoundCovariance):
        return prior
    if isinstance(prior, dist.Distribution):
        require(not prior.is_discrete, f"the prior on {name} is discrete")
        return prior
    try:
        value = as_floats(prior)
    except TypeError, ValueError:
        kind = type(prior).__name__
        raise InputError(f"the prior on {name} is a {kind}, not a distribution or array") from None
    concrete(value, name)
    return value
