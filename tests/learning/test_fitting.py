from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import laplace

import cmodel_jax as cm

KEY, EXTENT = jax.random.key(0), (10, 10)


def true_model(types, clutter, presence, sigma, invariance="translation"):
    rng, parts = np.random.default_rng(len(types)), len(types)
    axes, _ = np.linalg.qr(rng.normal(size=(2 * parts, 2 * parts)))
    cov = (axes * (sigma * rng.uniform(0.3, 1, 2 * parts)) ** 2) @ axes.T
    mean, counts = rng.uniform(2.5, 7.5, (parts, 2)), dict.fromkeys(sorted(types), clutter)
    return cm.Constellation.create(list(types), mean, cov, [presence] * parts, counts, invariance)


def objective(model, statistics):
    prior = sum(component.log_prior(statistics.scale) for component in model.components)
    return np.asarray(statistics.log_prob, float).sum() + float(prior)


@pytest.mark.parametrize(
    "row",
    [("ABC", 0.2, 1, 0.2), ("AAB", 1, 0.6, 1.5), ("AABC", 1, 0.6, 1.5)],
)
@pytest.mark.optimised
def test_table_7_2_reaches_the_true_likelihood_in_any_unit(row):
    truth = true_model(*row)
    scenes, _ = truth.sample(KEY, 100, EXTENT)
    result = cm.fit(scenes, list(row[0]), key=KEY)
    likelihood = result.model.log_prob(scenes).sum()
    assert result.converged
    assert likelihood >= truth.log_prob(scenes).sum()
    assert (np.diff(result.history) >= 0).all()
    assert result.history[-1] == pytest.approx(
        objective(result.model, cm.e_step(result.model, scenes)), abs=0.1
    )

    small = replace(scenes, points=scenes.points * 1e-6, extent=scenes.extent * 1e-6)
    again = cm.fit(small, list(row[0]), key=KEY).model
    np.testing.assert_allclose(again.shape.mean * 1e6, result.model.shape.mean, atol=1e-3)
    np.testing.assert_allclose(again.presence.probs, result.model.presence.probs, atol=1e-3)


@pytest.mark.optimised
def test_finds_a_tight_object_in_dense_clutter_and_learns_an_intensity():
    mean = np.array([[0, 0], [300, 100], [-200, 400]])
    truth = cm.Constellation.create([0, 1, 2], mean, np.full(6, 0.25), [0.8] * 3, [4] * 3, area=4e6)
    extent = np.linspace(2000, 4000, 120)[:, None] * [1, 1]
    scenes, _ = truth.sample(KEY, 120, extent)
    model = cm.fit(scenes, [0, 1, 2], key=KEY).model
    np.testing.assert_allclose(model.shape.mean - model.shape.mean[0], mean, atol=0.4)
    per_area = model.clutter.counts / np.exp(model.clutter.log_area)
    np.testing.assert_allclose(per_area, 1e-6, rtol=0.1)
    assert 0 < (model.log_prob(scenes) - truth.log_prob(scenes)).sum() < 30


@pytest.mark.parametrize(
    ("invariance", "diagonal"), [("translation", False), ("translation", True), ("none", False)]
)
def test_public_steps_never_lower_the_objective(invariance, diagonal):
    attributes = cm.GaussianAttributes(np.ones((3, 1)), np.ones((3, 1)), [[0], [0]], [[1], [1]])
    truth = replace(true_model("AAB", 1, 0.7, 0.6, invariance), attributes=attributes)
    scenes, _ = truth.sample(KEY, 100, EXTENT)
    shape = cm.GaussianShape(
        truth.shape.mean + 1, np.ones(6) if diagonal else np.eye(6), invariance
    )
    model = replace(truth, shape=shape, presence=cm.JointPresence(np.full((2, 2, 2), 1 / 8)))
    values = []
    for _ in range(25):
        statistics = cm.e_step(model, scenes)
        values.append(objective(model, statistics))
        model = cm.m_step(model, statistics)
    assert np.diff(values).min() > -1e-3
    assert values[-1] > values[0] + 20
    assert (np.count_nonzero(model.shape.cov) == 6) == diagonal


def test_options_choose_the_family():
    truth = true_model("AB", 1, 0.7, 0.4, "none")
    scenes, hypotheses = truth.sample(KEY, 200, EXTENT)
    options = {"invariance": "none", "presence": "joint", "covariance": "diagonal"}
    model = cm.fit(scenes, ["A", "B"], key=KEY, **options).model
    np.testing.assert_allclose(model.shape.mean, truth.shape.mean, atol=0.15)
    drawn = np.bincount((hypotheses >= 0) @ [2, 1]).reshape(2, 2) / 200
    np.testing.assert_allclose(model.presence.table, drawn, atol=0.04)
    assert np.count_nonzero(model.shape.cov) == 4
    far = scenes.measured_in(1, -1e9)
    again = cm.fit(far, ["A", "B"], key=KEY, **options).model
    np.testing.assert_allclose(again.log_ratio(far), model.log_ratio(scenes), atol=0.01)
    with pytest.warns(cm.ConvergenceWarning):
        stopped = cm.fit(scenes, ["A", "B"], key=KEY, max_iter=2, **options)
    assert not stopped.converged
    assert len(stopped.history) == 2


def test_supervised_fit_recovers_the_parameters():
    truth = true_model("AAB", 5, 0.6, 1.5, "none")
    scenes, hypotheses = truth.sample(KEY, 3000, EXTENT)
    model = cm.fit_supervised(scenes, hypotheses, list("AAB"), invariance="none").model
    np.testing.assert_allclose(model.presence.probs, (hypotheses >= 0).mean(0), atol=1e-3)
    np.testing.assert_allclose(model.clutter.counts, 5, atol=0.15)
    np.testing.assert_allclose(model.shape.mean, truth.shape.mean, atol=0.1)
    np.testing.assert_allclose(model.shape.cov, truth.shape.cov, atol=0.15)
    with pytest.raises(cm.InputError, match="another type"):
        cm.fit_supervised(scenes, hypotheses, list("ABB"))


class LaplaceShape(cm.Shape):
    mean: jax.Array
    log_scale: jax.Array

    def log_density(self, x, present):
        return (laplace.logpdf(x, self.mean, jnp.exp(self.log_scale)) * present[:, None]).sum()


def test_a_component_without_an_m_step_is_fitted_by_gradient():
    truth = true_model("AB", 1, 0.8, 0.4, "none")
    scenes, _ = truth.sample(KEY, 100, EXTENT)
    result = cm.fit(
        scenes, init=replace(truth, shape=LaplaceShape(truth.shape.mean + 1, jnp.zeros(())))
    )
    np.testing.assert_allclose(result.model.shape.mean, truth.shape.mean, atol=0.15)
    assert np.exp(result.model.shape.log_scale) < 0.4


def test_a_tight_shape_in_a_long_scene_keeps_its_size():
    truth = cm.Constellation.create([0, 1], [[0], [1]], [1e-4] * 2, [0.9] * 2, [2, 2])
    scenes, _ = truth.sample(KEY, 100, (2000,))
    cov = cm.fit(scenes, [0, 1], key=KEY).model.shape.cov
    assert float(cov[0, 0] + cov[1, 1] - 2 * cov[0, 1]) == pytest.approx(2e-4, rel=0.4)


def test_a_single_part_and_a_single_scene():
    scenes = cm.Scenes.from_points([[[1, 2], [3, 4]]], [[0, 1]], EXTENT)
    for part_types in ([0], [0, 1]):
        assert np.isfinite(cm.fit(scenes, part_types, key=KEY).model.log_prob(scenes)).all()
    with pytest.raises(cm.InputError, match="no scene has a point of type 2"):
        cm.fit(scenes, [0, 2], key=KEY)


def test_normalized_likelihood_and_optimal_error():
    model = cm.Constellation.create([0], [[0.0]], [1.0], [1.0], [1.0])
    scenes, _ = model.sample(KEY, 50, (10,))
    expected = float(model.log_prob(scenes).sum()) / len(scenes.points)
    assert cm.normalized_log_likelihood(model, scenes) == pytest.approx(expected, rel=1e-5)
    # The classes have Poisson(1) and 1 + Poisson(1) points, and overlap by 1 - 1/e.
    assert cm.optimal_error(model, KEY, (10,)) == pytest.approx((1 - np.exp(-1)) / 2, abs=0.01)
