"""The Dryden-Mardia density, and the shape that is built on it."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import cmodel_jax as cm

MEAN = np.array([[0, 0], [2, 0.5], [0.5, 2], [-1, 1.5]])


def shape(parts, spread=0.2, **options):
    root = np.random.default_rng(0).normal(0, spread, (2 * parts, 2 * parts))
    return cm.OffsetNormalShape(
        MEAN[:parts], root @ root.T / 4 + spread**2 * np.eye(2 * parts), **options
    )


def test_the_shape_density_integrates_to_one():
    radius, angle = np.meshgrid(np.linspace(-6, 7, 500), np.arange(200) * 2 * np.pi / 200)
    u = np.exp(radius)[..., None] * np.stack([np.cos(angle), np.sin(angle)], -1)
    density = np.exp(jax.vmap(shape(3, spread=0.6).log_shape_density)(u.reshape(-1, 1, 2)))
    cell = np.exp(2 * radius.ravel()) * (13 / 499) * (2 * np.pi / 200)
    assert (density * cell).sum() == pytest.approx(1, abs=1e-3)


def test_it_is_the_density_of_the_figures_bookstein_coordinates():
    own = shape(4)
    u = cm.bookstein(jax.vmap(own.sample)(jax.random.split(jax.random.key(0), 40_000)))
    flat = np.reshape(u, (len(u), -1))
    log_q = multivariate_normal.logpdf(flat, np.median(flat, 0), 0.5 * np.cov(flat.T))
    assert np.exp(log_q - jax.vmap(own.log_shape_density)(u)).mean() == pytest.approx(1, abs=0.02)


def test_pose_and_the_order_of_parts_do_not_matter():
    own, present = shape(4), np.array([True, False, True, True])
    x = MEAN + np.random.default_rng(1).normal(0, 0.2, MEAN.shape)
    turned = 1.3 * x @ [[np.cos(2), np.sin(2)], [-np.sin(2), np.cos(2)]] + 7
    expected = float(own.log_density(x, present))
    assert own.log_density(turned, present) + 4 * np.log(1.3) == pytest.approx(expected, abs=1e-3)
    rows = np.arange(8).reshape(4, 2)[::-1].ravel()
    backwards = cm.OffsetNormalShape(MEAN[::-1], np.asarray(own.cov)[np.ix_(rows, rows)])
    assert backwards.log_density(x[::-1], present[::-1]) == pytest.approx(expected, abs=1e-3)
    filled = own.expected_positions(
        np.where(present[:, None], 2 * MEAN[:, ::-1] * [1, -1], 9), present
    )
    np.testing.assert_allclose(filled[1], [1, -4], atol=1e-4)


def test_mean_ratio_is_one_on_clutter():
    """Part 0's points are kept to the middle quarter, so that no edge takes mass."""
    presence, clutter = cm.IndependentPresence([1, 0.6, 0.6]), cm.PoissonClutter([8.0] * 3)
    model = cm.Constellation([0, 1, 2], shape(3, sizes=(0.7, 1.2)), presence, clutter)
    scenes, _ = model.sample(jax.random.key(0), 8000, (20, 20), with_object=False)
    inner = (abs(scenes.points - 10) < 5).all(1)
    ratios = 4 * np.exp(np.asarray(model.log_ratio(scenes.where(inner | (scenes.types > 0)))))
    error = ratios.std() / np.sqrt(len(ratios))
    assert error < 0.05 and ratios.mean() == pytest.approx(1, abs=3 * error)


@pytest.mark.optimised
def test_fit_recovers_the_shape_from_its_own_samples(tmp_path):
    presence, clutter = cm.IndependentPresence([0.9] * 3), cm.PoissonClutter([0.5] * 3)
    true = cm.Constellation([0, 1, 2], shape(3, spread=0.1), presence, clutter)
    scenes, _ = true.sample(jax.random.key(0), 200, (30, 30))
    start = cm.OffsetNormalShape([[0, 0], [2, 0.5], [1.3, 1.6]], 0.2 * np.eye(6), (0.3, 3))
    fitted = cm.fit(scenes, init=replace(true, shape=start), tol=1e-3).model
    np.testing.assert_allclose(cm.bookstein(fitted.shape.mean), cm.bookstein(MEAN[:3]), atol=0.08)
    fitted.save(tmp_path / "shape.npz")
    np.testing.assert_array_equal(cm.load(tmp_path / "shape.npz").shape.root, fitted.shape.root)


def test_the_shape_ratio_has_mean_one_on_scattered_points():
    x = np.random.default_rng(0).normal(size=(100_000, 4, 2))
    assert np.exp(jax.vmap(shape(4, spread=0.5).log_shape_ratio)(x)).mean() == pytest.approx(
        1, abs=0.04
    )
