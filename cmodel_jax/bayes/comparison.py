"""Choose the number of parts, which section 5.3 of the thesis leaves open."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy.special import logsumexp
from scipy.stats import multivariate_t

from cmodel_jax.bayes.labels import exchangeable
from cmodel_jax.bayes.laplace import laplace, potential_of
from cmodel_jax.bayes.priors import Priors
from cmodel_jax.bayes.target import prepare
from cmodel_jax.errors import require
from cmodel_jax.learning.fitting import fit
from cmodel_jax.learning.starts import seed_of
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.parallel import thread_map
from cmodel_jax.scenes import Scenes

_DRAWS, _TAILS = 600, 10  # of importance sampling, and its degrees of freedom


class Comparison(NamedTuple):
    model: Constellation  # of the best candidate, fitted to all the scenes
    best: int
    scores: Float[np.ndarray, "candidates"]  # log densities of all the scenes


def choose_parts(
    scenes: Scenes,
    candidates: Sequence[Any],
    *,
    criterion: Literal["marginal", "held-out"] = "marginal",
    priors: Priors | None = None,
    key: PRNGKeyArray | None = None,
    folds: int = 5,
    **options: Any,
) -> Comparison:
    """Compare lists of part types, such as `[[0, 1], [0, 1, 1], [0, 1, 1, 2]]`.

    Parameters
    ----------
    criterion : `log_marginal_likelihood`, or the likelihood of `folds`, each held out in turn
    options : those of `cm.fit`
    """
    require(len(candidates), "there are no candidates")
    require(options.get("checkpoint") is None, "a checkpoint keeps one fit, not several")
    require(criterion in ("marginal", "held-out"), "criterion is 'marginal' or 'held-out'")
    key = jax.random.key(0) if key is None else key
    if criterion == "marginal":
        found = [_integrate(scenes, each, priors, key, options) for each in candidates]
        scores = np.array([score for score, _ in found])
        return Comparison(found[scores.argmax()][1], int(scores.argmax()), scores)

    require(2 <= folds <= len(scenes), "folds must be from 2 to the number of scenes")
    fold = np.asarray(jax.random.permutation(key, len(scenes))) % folds

    def learn(part_types: Any, keep: Any) -> Constellation:
        return fit(scenes[keep], part_types, key=key, priors=priors, **options).model

    def held_out(part_types: Any, k: int) -> float:
        log_prob = learn(part_types, fold != k).log_prob(scenes[fold == k])
        return np.asarray(log_prob, float).sum()

    scores = np.array([sum(held_out(each, k) for k in range(folds)) for each in candidates])
    best = int(scores.argmax())
    return Comparison(learn(candidates[best], fold >= 0), best, scores)


def log_marginal_likelihood(
    scenes: Scenes,
    part_types: Any = None,
    *,
    priors: Priors | None = None,
    key: PRNGKeyArray | None = None,
    **options: Any,
) -> float:
    """log p(scenes), by importance sampling around EM's mode and its relabelled copies.

    Other modes are left out, so it is low where the scenes leave the shape in doubt.
    """
    key = jax.random.key(0) if key is None else key
    return _integrate(scenes, part_types, priors, key, options)[0]


def _integrate(
    scenes: Scenes, part_types: Any, priors: Priors | None, key: PRNGKeyArray, options: dict
) -> tuple[float, Constellation]:
    target, (batch,) = prepare(scenes, part_types, priors, key, None, options)
    potential = potential_of(target, batch)
    gaussian = laplace(potential, target.size)
    seed = np.random.default_rng(seed_of(key))
    proposal = multivariate_t(0 * gaussian.centre, df=_TAILS, seed=seed)
    standard = proposal.rvs(_DRAWS).reshape(_DRAWS, -1)
    values = np.array([value for value, _ in thread_map(potential, gaussian.at(standard), 0)])
    mass = logsumexp(-values - proposal.logpdf(standard), b=1 / _DRAWS)
    mass += np.linalg.slogdet(gaussian.axes)[1] + np.asarray(batch.baseline, float).sum()
    copies = sum(math.lgamma(len(group) + 1) for group in exchangeable(target.start, target.sites))
    return float(mass + copies), target.start
