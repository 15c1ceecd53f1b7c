"""Negative binomial clutter, against SciPy's distribution and the definition of the model."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import nbinom

import cmodel_jax as cm

COUNTS, DISPERSION, AREA = np.array([3.0, 5.0]), np.array([0.8, 0.2]), 100


def model(std=2.0):
    shape = cm.GaussianShape([[0, 0], [0, 3], [2, 1]], np.full(6, std**2))
    clutter = cm.OverdispersedClutter(COUNTS, DISPERSION, AREA)
    return cm.Constellation([0, 0, 1], shape, cm.IndependentPresence([0.9, 0.7, 0.8]), clutter)


def log_prob_by_definition(model, scene, area):
    """Draw the counts, place clutter uniformly, and shuffle each type's points."""
    size, total = 1 / DISPERSION, np.bincount(scene.types, minlength=2)
    options = [[-1, *np.flatnonzero(scene.types == t)] for t in model.part_types]
    density, terms = jax.jit(lambda *given: model.shape.log_density(*given)), []
    for taken in map(np.array, itertools.product(*options)):
        seen = taken >= 0
        if len(set(taken[seen])) < seen.sum():
            continue
        left = total - np.bincount(scene.types[taken[seen]], minlength=2)
        counts = nbinom.logpmf(left, size, size / (size + COUNTS * area / AREA)).sum()
        orders = sum(
            np.log(np.arange(a + 1, b + 1)).sum() for a, b in zip(left, total, strict=True)
        )
        presence = np.log(np.where(seen, model.presence.probs, 1 - model.presence.probs)).sum()
        places = density(scene.points[taken], seen) - (left.sum() + seen.any()) * np.log(area)
        terms.append(counts - orders + presence + places)
    return logsumexp(terms)


@pytest.mark.parametrize("method", ["exact", "pruned"])
def test_log_prob_follows_the_definition(method):
    extents = np.array([(10, 10), (8, 9), (14, 10), (5, 6)])
    scenes, _ = model().sample(jax.random.key(0), 4, extents)
    wanted = map(log_prob_by_definition, [model()] * 4, scenes, extents.prod(1), strict=True)
    np.testing.assert_allclose(model().log_prob(scenes, method), list(wanted), atol=0.02)


@pytest.mark.optimised
def test_fit_recovers_mean_and_dispersion_from_scenes_of_many_sizes(tmp_path):
    extents = np.random.default_rng(0).uniform(6, 16, (500, 2))
    scenes, _ = model(0.1).sample(jax.random.key(1), 500, extents)
    result = cm.fit(scenes, [0, 0, 1], clutter="overdispersed", n_init=8)
    result.model.save(tmp_path / "model.npz")
    clutter = cm.load(tmp_path / "model.npz").clutter
    np.testing.assert_allclose(clutter.counts * AREA / np.exp(clutter.log_area), COUNTS, rtol=0.12)
    np.testing.assert_allclose(clutter.dispersion, DISPERSION, rtol=0.3)


def test_it_is_measured_on_background():
    background, _ = model().sample(jax.random.key(2), 4000, (10, 10), with_object=False)
    clutter = cm.OverdispersedClutter.of(background)
    np.testing.assert_allclose(clutter.counts, COUNTS, rtol=0.05)
    np.testing.assert_allclose(clutter.dispersion, DISPERSION, rtol=0.15)
