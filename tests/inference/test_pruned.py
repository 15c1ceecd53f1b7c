import equinox as eqx
import jax
import numpy as np
import pytest
from oracle import brute_force, random_problem

import cmodel_jax as cm
from cmodel_jax.inference.exact import Exact
from cmodel_jax.model import choice

pytestmark = pytest.mark.xdist_group("pruned")  # the tests share compiled searches

KEY, EXTENT, TYPES = jax.random.key(0), (100, 150), [0, 1, 0, 2, 1]
NARROW = cm.Search(lanes=32)  # so that walks take many vectors


def model_and_scenes(sigma, n=24):
    """About half the scenes hold the object."""
    rng = np.random.default_rng(0)
    axes, _ = np.linalg.qr(rng.normal(size=(10, 10)))
    cov = (axes * (sigma * rng.uniform(0.3, 1.5, 10)) ** 2) @ axes.T
    model = cm.Constellation.create(TYPES, rng.uniform(-20, 20, (5, 2)), cov, [0.8] * 5, [7] * 3)
    scenes, _ = model.sample(KEY, 2 * n, EXTENT, with_object=np.arange(2 * n) % 2 == 0)
    return model, scenes[scenes.counts(3).max(1) <= 13][:n]


def assert_inside(found, truth):
    assert (found.lower - 1e-4 <= truth).all()
    assert (truth <= found.upper + 1e-4).all()


@pytest.mark.parametrize(
    ("part_types", "dims", "invariance", "joint"),
    [([0, 1], 1, "none", False), ([1, 0, 1], 3, "translation", True)],
)
def test_agrees_with_brute_force(part_types, dims, invariance, joint):
    for seed in range(3):
        arguments, scenes = random_problem(seed, part_types, dims, invariance, joint, most=6)
        posterior = cm.Constellation.create(**arguments).infer(scenes, cm.Search(lanes=8))
        expected = brute_force(arguments, scenes)
        assert posterior.evidence.certified.all()
        assert_inside(posterior.evidence, np.array([e.log_ratio for e in expected]))
        for i, e in enumerate(expected):
            assert posterior.log_ratio[i] == pytest.approx(e.log_ratio, abs=0.01)
            np.testing.assert_allclose(posterior.marginals[i], e.marginals, atol=0.01)
            assert posterior.best[i].tolist() in e.best


@pytest.mark.parametrize("sigma", [0.3, 3, 20])
def test_agrees_with_exact_on_objects_and_clutter(sigma):
    model, scenes = model_and_scenes(sigma)
    truth, found = model.log_ratio(scenes, "exact"), model.evidence(scenes, NARROW)
    assert found.certified.all()
    assert 0 < (found.upper - found.lower).max() <= 0.0101
    assert_inside(found, truth)
    np.testing.assert_allclose(found.log_ratio, truth, atol=0.01)


def test_the_bound_holds_when_much_is_left_out():
    for sigma in (1, 5, 20):
        model, scenes = model_and_scenes(sigma)
        truth = model.log_ratio(scenes, "exact")
        found = model.evidence(scenes, cm.Search(lanes=32, tolerance=8))
        assert_inside(found, truth)
    assert (truth - found.lower).max() > 0.3


def test_estimates_are_unbiased_and_their_errors_cover_the_truth():
    model, scenes = model_and_scenes(20, n=300)
    truth, method = model.log_ratio(scenes, "exact"), cm.Search(lanes=32, budget=64)
    found = model.evidence(scenes, method)
    assert found.certified.mean() < 0.1
    assert_inside(found, truth)
    assert (truth - found.lower).mean() > 0.5  # so a truncated sum would be far off
    z = ((found.log_ratio - truth) / found.standard_error)[~found.certified]
    assert 0.88 < (np.abs(z) < 1.96).mean() < 0.99
    assert np.exp(found.log_ratio - truth).mean() == pytest.approx(1, abs=0.01)
    with pytest.warns(cm.EstimateWarning, match="an estimate for"):
        model.log_ratio(scenes, method)


def test_auto_searches_large_jobs_and_enumerates_what_it_cannot_certify(monkeypatch):
    model, scenes = model_and_scenes(20)
    assert isinstance(model.plan(scenes).method, Exact)
    monkeypatch.setattr(choice, "_SEARCH_WORK", 0)
    monkeypatch.setattr(choice, "_COMPILE_WORK", 0)
    monkeypatch.setattr(choice, "_SEARCH", cm.Search(lanes=32, budget=64))
    assert not model.evidence(model.plan(scenes)).certified.all()
    found = model.evidence(scenes)
    assert found.certified.all()
    np.testing.assert_allclose(found.log_ratio, model.log_ratio(scenes, "exact"), atol=0.01)


def test_gradients_agree_with_exact():
    arguments, scenes = random_problem(0, [0, 1, 0, 1], joint=True, most=6)
    model, search = cm.Constellation.create(**arguments), cm.Search(lanes=8, tolerance=1e-4)

    @eqx.filter_jit
    def gradient(model, method):
        return jax.grad(lambda m: m.log_ratio(scenes, method) @ np.arange(6.0))(model)

    for a, b in zip(*(jax.tree.leaves(gradient(model, m)) for m in (search, "exact")), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-3)


def test_forty_parts_need_no_table_of_patterns():
    model = cm.Constellation.create(range(40), np.zeros((40, 1)), np.ones(40), [0.9] * 40, [1] * 40)
    scenes, _ = model.sample(KEY, 4, (100,))
    planned = model.plan(scenes)
    assert isinstance(planned.method, cm.Search)
    assert model.potentials(planned.batches[0]).patterns is None
    counts = scenes.counts(40)
    expected = np.log(0.1 + 0.9 * counts).sum(1)
    np.testing.assert_allclose(model.counting_log_ratio(scenes), expected, atol=1e-3)


def test_limits():
    model = cm.Constellation.create([0, 1], np.zeros((2, 1)), np.ones(2), [0.5] * 2, [1, 1])
    scenes = cm.Scenes.from_points([np.zeros(5000)], [np.zeros(5000)], (1,))
    with pytest.raises(cm.InputError, match="5,000 points of one type"):
        model.log_ratio(scenes, "pruned")
    with pytest.raises(cm.InputError, match="needs a StarShape"):
        model.log_ratio(scenes, "star")
    with pytest.raises(cm.InputError, match="tolerance"):
        cm.Search(tolerance=0)
