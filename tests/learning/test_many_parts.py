from dataclasses import replace

import jax
import numpy as np
import pytest

import cmodel_jax as cm
from cmodel_jax.learning.alignment import aligned_shapes
from cmodel_jax.learning.starts import Family

KEY, EXTENT = jax.random.key(0), (147, 223)


def true_model(part_types, clutter, invariance="translation"):
    rng, size = np.random.default_rng(0), 2 * len(part_types)
    axes, _ = np.linalg.qr(rng.normal(size=(size, size)))
    cov = (axes * (3 * rng.uniform(0.5, 1.5, size)) ** 2) @ axes.T
    mean, counts = rng.uniform(40, 100, (size // 2, 2)), [clutter] * (max(part_types) + 1)
    return cm.Constellation.create(part_types, mean, cov, [0.8] * (size // 2), counts, invariance)


def centred(mean):
    return np.asarray(mean - mean.mean(0))


@pytest.mark.parametrize("invariance", ["translation", "none"])
def test_alignment_places_twenty_parts_in_dense_clutter(invariance):
    truth = true_model(range(20), 30, invariance)
    scenes, _ = truth.sample(KEY, 300, EXTENT)
    family = Family(truth.part_types, invariance=invariance)
    (mean,), _ = aligned_shapes(scenes, family, 1, np.random.default_rng(0))
    assert np.abs(centred(mean) - centred(truth.shape.mean)).max() < 6


@pytest.mark.optimised
def test_em_on_samples_of_the_hypotheses_does_not_shrink_the_shape():
    truth = true_model([0, 1, 2], 14)
    truth = replace(truth, shape=cm.GaussianShape(truth.shape.mean, 4 * truth.shape.cov))
    scenes, _ = truth.sample(KEY, 200, EXTENT)
    sampled = exact = truth
    for _ in range(30):
        with pytest.warns(cm.EstimateWarning):
            statistics = cm.e_step(sampled, scenes, cm.Search(budget=0, samples=1, lanes=32))
        sampled = cm.m_step(sampled, statistics)
        exact = cm.m_step(exact, cm.e_step(exact, scenes, "exact"))
    assert np.trace(sampled.shape.cov) == pytest.approx(np.trace(exact.shape.cov), rel=0.1)

    result = cm.fit(scenes, init=sampled, method=cm.Search(budget=0, samples=1, lanes=32))
    assert result.estimated
    assert (result.model.log_prob(scenes) - exact.log_prob(scenes)).mean() > -0.02


@pytest.mark.parametrize("options", [{}, {"covariance": "star"}, {"presence": "joint"}])
def test_growing_keeps_the_old_parts_and_finds_a_new_one_of_a_used_type(options):
    truth = true_model([0, 1, 1], 3)
    scenes, hypotheses = truth.sample(KEY, 100, EXTENT)
    small = cm.fit_supervised(scenes, hypotheses[:, :2], [0, 1], **options).model
    large = cm.grow(small, scenes, 1).model
    assert type(large.shape) is type(small.shape)
    np.testing.assert_allclose(centred(large.shape.mean[:2]), centred(small.shape.mean), atol=0.5)
    np.testing.assert_allclose(centred(large.shape.mean), centred(truth.shape.mean), atol=1.5)


@pytest.mark.optimised
def test_two_hundred_scenes_support_the_covariance_of_twenty_parts():
    truth = true_model(range(20), 0.01)
    scenes, hypotheses = truth.sample(KEY, 200, EXTENT)
    cov = cm.fit_supervised(scenes, hypotheses, range(20)).model.shape.cov
    contrast = np.kron(np.eye(20)[1:] - np.eye(20)[0], np.eye(2))
    true, fitted = (contrast @ np.asarray(c, float) @ contrast.T for c in (truth.shape.cov, cov))
    ratios = np.linalg.eigvals(np.linalg.solve(fitted, true)).real
    assert (ratios - np.log(ratios) - 1).sum() / 2 < 2.5  # nats a scene
