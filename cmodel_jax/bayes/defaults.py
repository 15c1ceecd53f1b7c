"""Proper, weak priors for what a user does not name. They are scaled to the scenes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cmodel_jax.bayes.covariance import RoundCovariance
from cmodel_jax.bayes.named import has_standard_shape, parameters_of, places
from cmodel_jax.learning.starts import spread
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Scale
from cmodel_jax.model.presence import JointPresence
from cmodel_jax.scenes import Scenes

_POSED_SPREAD = 3.0  # in units of a landmark's scale


def default_covariance(scenes: Scenes, model: Constellation | None = None) -> RoundCovariance:
    return RoundCovariance(jnp.asarray((_spread(scenes, model) / 4) ** 2))


def _spread(scenes: Scenes, model: Constellation | None) -> float:
    return _POSED_SPREAD if model and model.is_posed else spread(scenes)


def default_priors(model: Constellation, scenes: Scenes) -> dict[str, Any]:
    """For every parameter, and for the two factors of a standard shape's covariance."""
    values, width, scale = parameters_of(model), _spread(scenes, model), Scale.of(scenes)
    centre = np.zeros(())
    if model.shape.invariance == "none" and len(scenes.points):
        centre = scenes.points.mean(0) - (model.shape.origin or 0)
        width = 2 * max(width, scenes.points.std(0).max())
    standard = {
        "mean": lambda: dist.Normal(jnp.asarray(centre), width),
        "cov": lambda: default_covariance(scenes, model),
        "presence": lambda: (
            dist.Dirichlet(jnp.full(model.presence.table.size, 0.5))
            if isinstance(model.presence, JointPresence)
            else dist.Beta(2.0, 1.0)
        ),
        "clutter": lambda: dist.Gamma(1.0, 1 / (1 + 2 * values["clutter"])),
        "part_mean": lambda: dist.Normal(scale.attribute_mean, 3 * scale.attribute_std),
        "part_std": lambda: dist.LogNormal(np.log(scale.attribute_std), 1.5),
    }
    standard |= {"clutter_mean": standard["part_mean"], "clutter_std": standard["part_std"]}
    priors = {
        name: standard[name]() if place.is_standard else _around(values[name])
        for name, place in places(model).items()
    }
    if has_standard_shape(model):
        priors["std"] = dist.LogNormal(np.log(_spread(scenes, model) / 10), 2.0)
        if len(values["cov"]) > 1:
            priors["correlation"] = dist.LKJCholesky(len(values["cov"]))
    return priors


def _around(value: jax.Array) -> dist.Distribution:
    """Nothing is known of a user's array but its starting value."""
    return dist.Normal(value, 3 * jnp.maximum(jnp.sqrt((value**2).mean()), 1))
