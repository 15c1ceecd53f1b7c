from dataclasses import replace

import jax
import numpy as np
import pytest
from oracle import brute_force, random_problem

import cmodel_jax as cm
from cmodel_jax.inference.star import StarSum

KEY = jax.random.key(0)


def star_problem(seed, part_types, dims, landmark):
    arguments, scenes = random_problem(seed, part_types, dims)
    variance = np.random.default_rng(seed).uniform(0.3, 2, (len(part_types), dims))
    shape = cm.StarShape(arguments["mean"], variance, landmark)
    model = replace(cm.Constellation.create(**arguments), shape=shape)
    return arguments | {"cov": np.asarray(shape.cov, float)}, scenes, model


@pytest.mark.parametrize(("dims", "landmark"), [(1, 0), (2, 2), (3, 1)])
def test_agrees_with_brute_force_whether_or_not_the_landmark_is_seen(dims, landmark):
    arguments, scenes, model = star_problem(0, [0, 1, 2, 3], dims, landmark)
    posterior = model.infer(scenes, "star")
    assert posterior.evidence.certified.all()
    for i, expected in enumerate(brute_force(arguments, scenes)):
        assert posterior.log_ratio[i] == pytest.approx(expected.log_ratio, abs=2e-3)
        np.testing.assert_allclose(posterior.marginals[i], expected.marginals, atol=2e-3)


def test_the_m_step_gets_the_exact_statistics():
    _, scenes, model = star_problem(1, [0, 1, 2], 2, 0)
    star, exact = (cm.m_step(model, cm.e_step(model, scenes, m)) for m in ("star", "exact"))
    for a, b in zip(jax.tree.leaves(star), jax.tree.leaves(exact), strict=True):
        np.testing.assert_allclose(a, b, atol=5e-3)
    assert np.abs(star.shape.mean - model.shape.mean).max() > 0.1


def test_thirty_parts_are_found_with_the_landmark_hidden(tmp_path):
    rng = np.random.default_rng(0)
    shape = cm.StarShape(rng.uniform(-30, 30, (30, 2)), np.full((30, 2), 4.0))
    presence, clutter = cm.IndependentPresence([0.5] + [0.8] * 29), cm.PoissonClutter([5] * 30)
    model = cm.Constellation(range(30), shape, presence, clutter)
    scenes, truth = model.sample(KEY, 24, (100, 150), with_object=np.arange(24) < 16)
    assert isinstance(model.plan(scenes).method, StarSum)
    log_ratio, hidden = model.log_ratio(scenes), np.flatnonzero(truth[:16, 0] < 0)
    assert len(hidden) > 3
    assert log_ratio[:16].min() > 20 > 0 > log_ratio[16:].max()
    assert (model.locate(scenes)[0] == truth)[hidden].mean() > 0.95
    model.save(tmp_path / "star.npz")
    np.testing.assert_array_equal(cm.load(tmp_path / "star.npz").log_ratio(scenes), log_ratio)


def test_with_shared_types_it_is_an_upper_bound_that_auto_does_not_use():
    _, scenes, model = star_problem(0, [0, 1, 1], 2, 0)
    found, truth = model.evidence(scenes, "star"), model.log_ratio(scenes)
    assert (found.upper >= truth - 1e-4).all()
    assert (found.log_ratio - truth).max() > 0.01
    many = cm.StarShape(np.zeros((20, 2)), np.ones((20, 2)))
    model = cm.Constellation([0] * 20, many, cm.IndependentPresence([0.5] * 20), model.clutter)
    assert isinstance(model.plan(scenes).method, cm.Search)


def test_parts_of_one_type_do_not_become_duplicates():
    mean = np.array([[0, 0], [0, 30], [25, 0], [25, 35], [-20, 15]])
    presence = cm.IndependentPresence([0.9, 0.95, 0.6, 0.6, 0.6])
    truth = cm.Constellation(
        [0, 1, 1, 1, 1],
        cm.StarShape(mean, np.full((5, 2), 4.0)),
        presence,
        cm.PoissonClutter([2, 5]),
    )
    scenes, _ = truth.sample(KEY, 64, (100, 100))
    result = cm.fit(scenes, truth.part_types, covariance="star", method="star", n_init=1)
    offsets = np.asarray(result.model.shape.mean - result.model.shape.mean[0])
    assert np.linalg.norm(offsets[:, None] - mean, axis=2).min(0).max() < 1.5
    assert (np.diff(result.history) >= -1e-3).all()

    # Started around the commonest part, two would merge onto it.
    start = cm.StarShape(
        np.add(mean, [[0, 0], [0, 3], [-25, 27], [0, 0], [0, 0]]), np.full((5, 2), 2.0)
    )
    shape = cm.fit(scenes, init=replace(truth, shape=start), method="star").model.shape
    assert np.linalg.norm(shape.mean[1] - shape.mean[2]) > 4
