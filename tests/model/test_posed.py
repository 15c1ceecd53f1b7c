"""Shapes that are normalised by the scale and angle of a reference point."""

from dataclasses import replace

import jax
import numpy as np
import numpyro
import pytest
from scipy.stats import multivariate_normal

import cmodel_jax as cm
from cmodel_jax.bayes.named import parameters_of

MEAN = np.array([[0, 0, 0, 0], [1.5, 0.5, 0.2, 1.0], [-0.5, 1.5, -0.2, -2.5]])
VARIANCE = np.array([0.5, 0.5, 0.04, 0.3])
EXTENT, ORIGIN = np.array([30, 30, 1.0, 2 * np.pi]), np.array([100, -50, 0.2, 0])


def posed(dims, star=False, types=(0, 0, 1), presence=(0.7, 0.8, 0.6), clutter=4.0):
    mean, variance = MEAN[:, :dims], np.tile(VARIANCE[:dims], (3, 1))
    cov = np.diag(variance.ravel()) / 2 + 0.02 * np.outer(mean, mean)
    kind, spread = (cm.PosedStar, variance) if star else (cm.PosedShape, cov)
    return cm.Constellation(
        types,
        kind(mean, spread, mean[:, 2:]),
        cm.IndependentPresence(presence),
        cm.ScaleFreeClutter([clutter] * (max(types) + 1), span=1),
    )


def sample(model, n, **options):
    dims = model.shape.mean.shape[1]
    return model.sample(jax.random.key(0), n, EXTENT[:dims], origin=ORIGIN[:dims], **options)


def test_the_density_is_a_gaussian_in_the_landmarks_frame_times_the_jacobian():
    shape, turn = posed(4, star=True).shape, 0.7
    seen = MEAN[1:] + np.random.default_rng(0).normal(0, 0.3, (2, 4))
    where = 3 * np.exp(1j * turn) * (seen[:, 0] + 1j * seen[:, 1])
    others = np.c_[where.real, where.imag, seen[:, 2:] + [0, 2 * np.pi]]
    x = np.vstack([np.zeros(4), others]) + np.array([5, 7, np.log(3), turn])
    expected = multivariate_normal.logpdf(
        seen - MEAN[1:], np.zeros(4), VARIANCE
    ).sum() - 4 * np.log(3)
    assert shape.log_density(x, np.ones(3, bool)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dims", [3, 4])
@pytest.mark.parametrize("present", [(1, 1, 1), (0, 1, 1)])
def test_the_density_matches_its_sampler(dims, present):
    """The mean of q / p over draws from p is 1, if p is right and both integrate to one."""
    shape, present = posed(dims).shape, np.array(present, bool)
    keys, at = jax.random.split(jax.random.key(0), 20_000), np.array([3, 4, 0.9, 2.0])[:dims]
    x = np.asarray(jax.vmap(lambda key: shape.place(key, present, at))(keys))
    log_p = jax.vmap(shape.log_density, (0, None))(x, present)
    free = x[:, np.flatnonzero(present)[1:]].copy()
    free[..., 3:] = (free[..., 3:] - free[0, :, 3:] + np.pi) % (2 * np.pi) - np.pi + free[0, :, 3:]
    free = free.reshape(len(x), -1)
    log_q = multivariate_normal.logpdf(free, free.mean(0), 0.7 * np.cov(free.T))
    assert np.exp(log_q - log_p).mean() == pytest.approx(1, abs=0.03)


@pytest.mark.optimised
@pytest.mark.parametrize(("dims", "star"), [(3, False), (4, False), (3, True)])
def test_mean_ratio_is_one_on_clutter(dims, star):
    """Clutter is drawn in a wider region than the reference may lie in, so no edge takes mass."""
    model = posed(dims, star, types=(0, 1, 2), presence=(1, 0.5, 0.5), clutter=30.0)
    model = replace(model, clutter=cm.ScaleFreeClutter([30.0] * 3, span=2))
    extent, origin = np.array([16, 16, 2, 2 * np.pi])[:dims], np.array([0, 0, -1.0, 0])[:dims]
    scenes, _ = model.sample(
        jax.random.key(0), 3000 * (dims - 2), extent, with_object=False, origin=origin
    )
    inner = (abs(scenes.points[:, :3] - [8, 8, -0.1]) < [4, 4, 0.3]).all(1)
    ratios = np.exp(model.log_ratio(scenes.where(inner | (scenes.types > 0)), "exact"))
    ratios = np.asarray(ratios) / (0.25 * 0.3)
    error = ratios.std() / np.sqrt(len(ratios))
    assert error < 0.1 and ratios.mean() == pytest.approx(1, abs=3 * error + 0.02)


@pytest.mark.parametrize("dims", [3, 4])
def test_search_agrees_with_enumeration(dims):
    model = posed(dims)
    scenes, _ = sample(model, 12)
    exact, pruned = (model.infer(scenes, method) for method in ("exact", "pruned"))
    assert pruned.evidence.certified.all()
    np.testing.assert_allclose(pruned.log_ratio, exact.log_ratio, atol=0.011)
    np.testing.assert_array_equal(pruned.best, exact.best)
    np.testing.assert_allclose(np.hstack(pruned.marginals), np.hstack(exact.marginals), atol=0.02)


def test_the_stars_sum_is_exact_if_the_landmark_is_always_seen():
    model = posed(4, star=True, types=(0, 1, 2), presence=(1, 0.8, 0.6))
    scenes, _ = sample(model, 12)
    exact, star = (model.infer(scenes, method) for method in ("exact", "star"))
    np.testing.assert_allclose(star.log_ratio, exact.log_ratio, atol=1e-3)
    np.testing.assert_array_equal(star.best, exact.best)
    may_hide = posed(4, star=True, types=(0, 1, 2))
    assert star.evidence.certified.all() and not may_hide.evidence(scenes, "star").certified.any()


def test_turning_and_enlarging_a_scene_changes_nothing_but_the_positions():
    model = posed(4)
    scenes, _ = sample(model, 6)

    def move(x):
        where = 2.5 * np.exp(2j) * (x[..., 0] + 1j * x[..., 1])
        return np.stack([where.real, where.imag, x[..., 2] + np.log(2.5), x[..., 3] + 2], -1)

    origin, extent = np.add(scenes.origin, [0, 0, np.log(2.5), 0]), scenes.extent * [2.5, 2.5, 1, 1]
    moved = replace(scenes, points=move(scenes.points), origin=origin, extent=extent)
    before, after = (model.infer(each, "exact") for each in (scenes, moved))
    np.testing.assert_allclose(after.log_ratio, before.log_ratio, atol=2e-3)
    assert (before.best < 0).any()
    np.testing.assert_allclose(after.positions[..., :3], move(before.positions)[..., :3], atol=2e-3)


def test_a_shortlist_leaves_out_only_what_it_says():
    model = posed(3, star=True, types=(0, 1, 2), presence=(1, 0.8, 0.6), clutter=7.0)
    scenes, _ = sample(model, 20)
    whole = model.evidence(scenes, "star").log_ratio
    short = model.evidence(scenes, cm.Shortlist(model.plan(scenes, "star").method, 7))
    np.testing.assert_array_equal(short.certified, scenes.counts(3).max(1) <= 7)
    np.testing.assert_allclose(short.log_ratio[short.certified], whole[short.certified], atol=1e-4)
    assert (short.log_ratio <= whole + 1e-4).all() and (short.log_ratio < whole - 0.01).any()


@pytest.mark.optimised
def test_em_recovers_a_posed_shape_and_the_file_keeps_it(tmp_path):
    true = posed(3, types=(0, 1, 2), clutter=2.0)
    scenes, _ = sample(true, 400)
    start = replace(true, shape=cm.PosedShape(MEAN[:, :3] / 2, np.eye(9), true.shape.nominal))
    result = cm.fit(scenes, init=start, method="exact")
    assert (np.diff(result.history) >= 0).all()
    mean = np.asarray(result.model.shape.mean)
    np.testing.assert_allclose(mean - mean[0], MEAN[:, :3], atol=0.15)
    result.model.save(tmp_path / "posed.npz")
    again = cm.load(tmp_path / "posed.npz")
    np.testing.assert_array_equal(
        *(m.log_ratio(scenes[:5], "exact") for m in (again, result.model))
    )


def test_the_numpyro_program_draws_what_the_model_explains():
    model = posed(3, types=(0, 1, 2), presence=(1, 1, 1), clutter=1e-6)
    origin = np.array([0, 0, 2.0])  # at such scales, offsets that were not enlarged would misfit

    def draw(key):
        return numpyro.handlers.seed(cm.bayes.generate, key)(model, EXTENT[:3], 2, origin)[:, 0, 1:]

    x = jax.vmap(draw)(jax.random.split(jax.random.key(0), 500)) + origin
    offsets = (x[:, 1:, :2] - x[:, :1, :2]) / np.exp(x[:, :1, 2:])
    np.testing.assert_allclose(offsets.mean(0), MEAN[1:, :2], atol=0.15)


def test_nominal_is_no_parameter_and_grow_refuses():
    model = posed(3)
    assert set(parameters_of(model)) == {"mean", "cov", "presence", "clutter"}
    with pytest.raises(cm.InputError, match="posed shape"):
        cm.grow(model, sample(model, 3)[0], 0)


def test_appearance_is_a_gaussian_and_has_mean_ratio_one_on_clutter():
    arrays = [[0.5, -0.3, 0.2]], [[0.8, 1.1, 0.9]], [[0.0, 0.1, 0.0]], [[1.0, 1.0, 1.2]]
    own, plain = (
        replace(
            cm.Constellation.create([0], [[0.0]], [1.0], [0.8], [3.0]), attributes=kind(*arrays)
        )
        for kind in (cm.Appearance, cm.GaussianAttributes)
    )
    scenes, _ = own.sample(jax.random.key(0), 5000, (10,), with_object=False)
    np.testing.assert_allclose(own.log_ratio(scenes), plain.log_ratio(scenes), atol=1e-4)
    assert np.exp(own.log_ratio(scenes)).mean() == pytest.approx(1, abs=0.03)
