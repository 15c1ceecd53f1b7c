"""A prior for a new class, from models of other classes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from cmodel_jax.bayes.covariance import RoundCovariance, RoundDistribution, observed_basis
from cmodel_jax.bayes.named import ATTRIBUTES, is_built_in, parameters_of
from cmodel_jax.bayes.priors import Priors
from cmodel_jax.errors import require
from cmodel_jax.model.presence import IndependentPresence

_WEIGHTS = np.geomspace(4, 64, 17)  # less would let a few scenes make the covariance singular
# A few classes can agree by chance, so no prior is narrower than these.
_LEAST_LOG_VARIANCE, _MOST_PRESENCE_WEIGHT = 0.05, 50.0


def priors_from_models(models: Sequence[Any], area: float | None = None) -> Priors:
    """Fit a distribution to each kind of parameter, over all the models' parts and types.

    The result treats all parts alike, so it suits any number of them. It knows how large and how
    rigid objects are, how often a part is found, and how parts' attributes differ from clutter's.

    Parameters
    ----------
    models : two or more `Constellation`s or `Recognizer`s, in the new class's units
    area : the mean area of the new class's scenes; without it, clutter keeps its default
    """
    models = [getattr(model, "model", model) for model in models]
    require(len(models) > 1, "a prior needs the models of at least two classes")
    require(
        all(hasattr(m, "components") and all(map(is_built_in, m.components)) for m in models),
        "a prior is fitted to Weber's kind of model, not to other kinds or components of your own",
    )
    kinds = {(m.shape.invariance, m.shape.mean.shape[1], m.attributes is None) for m in models}
    require(len(kinds) == 1, "the models differ in invariance, dimensions or attributes")
    require(all(len(observed_basis(m.shape)) for m in models), "a model has only one part")
    each = [jax.device_get(parameters_of(model)) for model in models]

    def pooled(name: str) -> np.ndarray:
        return np.concatenate([values[name] for values in each]).astype(float)

    named = {"mean": _positions(models), "cov": _covariances(models)}
    if area is not None:
        require(area > 0, "area must be positive")
        log_counts = [m.clutter.log_mean_counts(np.log([area]))[0] for m in models]
        centre, variance = _moments(np.concatenate(log_counts), _LEAST_LOG_VARIANCE)
        named["clutter"] = dist.Gamma(1 + 1 / variance, np.exp(-centre) / variance)
    if all(isinstance(model.presence, IndependentPresence) for model in models):
        centre, variance = _moments(pooled("presence"), 1e-6)
        weight = np.clip(centre * (1 - centre) / variance - 1, 1, _MOST_PRESENCE_WEIGHT)
        named["presence"] = dist.Beta(max(weight * centre, 1.0), max(weight * (1 - centre), 1.0))
    if models[0].attributes is not None:
        for mean, std in (ATTRIBUTES[:2], ATTRIBUTES[2:]):
            centre, variance = _moments(pooled(mean), 0.01 * (pooled(std) ** 2).mean(0))
            named[mean] = dist.Normal(centre.squeeze(), np.sqrt(variance).squeeze())
            centre, variance = _moments(np.log(pooled(std)), _LEAST_LOG_VARIANCE)
            named[std] = dist.LogNormal(centre.squeeze(), np.sqrt(variance).squeeze())
    return Priors(**named)


def _moments(values: np.ndarray, least: Any) -> tuple[Any, Any]:
    """The mean, and the variance about it of one more value."""
    return values.mean(0), values.var(0, ddof=1) * (1 + 1 / len(values)) + least


def _positions(models: list[Any]) -> dist.Distribution:
    means = [np.asarray(m.shape.mean, float) + (m.shape.origin or 0) for m in models]
    if models[0].shape.invariance == "none":
        centre, variance = _moments(np.concatenate(means), 0)
        return dist.Normal(centre, np.sqrt(variance))
    return dist.Normal(0.0, np.sqrt(np.mean([mean.var(0, ddof=1) for mean in means])))


def _covariances(models: list[Any]) -> RoundCovariance:
    """The sizes' moments, and then the most likely weight."""
    bases = [observed_basis(model.shape) for model in models]
    covs = [b @ np.asarray(m.shape.cov, float) @ b.T for b, m in zip(bases, models, strict=True)]
    sizes = np.array([len(cov) / np.trace(np.linalg.inv(cov)) for cov in covs])
    concentration = 0.5 + 1 / _moments(np.log(sizes), _LEAST_LOG_VARIANCE)[1]

    def log_prob(weight: Any) -> Any:
        prior = RoundCovariance(sizes.mean(), concentration, weight)
        return sum(RoundDistribution(prior, cov.shape).log_prob(cov) for cov in covs)

    best = _WEIGHTS[np.argmax(jax.jit(jax.vmap(log_prob))(_WEIGHTS))]
    return RoundCovariance(sizes.mean(), concentration, best)  # type: ignore[arg-type]
