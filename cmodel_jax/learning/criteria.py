"""How good a fitted model is (section 7.6.2 of the thesis)."""

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike
from scipy.special import expit

from cmodel_jax.errors import require
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.scenes import Scenes


def normalized_log_likelihood(model: Constellation, scenes: Scenes) -> float:
    """The log likelihood per point, which is comparable between data sets of different sizes."""
    points = (model.renumber(scenes).types < model.clutter.n_types).sum()
    require(points, "the scenes have no points of the model's types")
    return float(np.asarray(model.log_prob(scenes), float).sum() / points)


def optimal_error(
    model: Constellation, key: PRNGKeyArray, extent: ArrayLike, n: int = 5000
) -> float:
    """E_opt: the least error in telling the model's own scenes from its clutter, at even odds.

    It is estimated from `n` sampled scenes, and flatters a model that fits real data badly.
    """
    return error_from_samples(model.log_ratio(draw_both_classes(model, key, extent, n)))


def draw_both_classes(model: Constellation, key: PRNGKeyArray, extent: ArrayLike, n: int) -> Scenes:
    return model.sample(key, n, extent, with_object=np.arange(n) % 2 == 0)[0]


def error_from_samples(log_ratio: jax.Array | np.ndarray) -> float:
    """The mean probability of the less likely class, which is less noisy than counting errors."""
    return float(expit(-np.abs(np.asarray(log_ratio, float))).mean())
