import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from oracle import log_ratios, random_problem
from scipy.stats import norm

import cmodel_jax as cm

KEY = jax.random.key(0)
MEAN = np.array([[40.0, 50], [50, 60], [60, 45]])
PLAIN = {
    "part_types": [0, 0, 1],
    "mean": MEAN,
    "cov": 9 * np.eye(6) + 4,
    "presence": [0.9, 0.6, 0.7],
    "clutter": [2.0, 3.0],
}


def with_attributes(model):
    attributes = cm.GaussianAttributes(
        [[1], [0.5], [0]], [[1], [0.8], [0.7]], [[0], [0]], [[1], [1]]
    )
    return replace(model, attributes=attributes)


def test_samples_follow_the_parameters_and_name_their_parts():
    model = cm.Constellation.create(**PLAIN, invariance="none", area=5000)
    scenes, truth = model.sample(KEY, 4000, extent=(100, 100))
    np.testing.assert_allclose((truth >= 0).mean(0), PLAIN["presence"], atol=0.03)
    np.testing.assert_allclose(np.bincount(scenes.types) / 4000, [4 + 1.5, 6 + 0.7], atol=0.15)
    complete = np.flatnonzero((truth >= 0).all(1))
    rows = truth[complete] + scenes.starts[complete, None]
    assert (scenes.types[rows] == [0, 0, 1]).all()
    x = scenes.points[rows].reshape(-1, 6)
    np.testing.assert_allclose(x.mean(0), MEAN.ravel(), atol=0.4)
    np.testing.assert_allclose(np.cov(x.T), PLAIN["cov"], atol=1.5)
    place = (truth[complete] + 0.5) / scenes.sizes[complete, None]
    np.testing.assert_allclose(place.mean(0), 0.5, atol=0.03)


def test_an_invariant_object_lands_anywhere_in_the_extent():
    model = cm.Constellation.create(**PLAIN | {"presence": [1, 1, 1]})
    scenes, truth = model.sample(KEY, 2000, extent=(200, 400), origin=(1000, 0))
    centres = scenes.points[truth + scenes.starts[:, None]].mean(1)
    np.testing.assert_allclose(centres.mean(0), [1100, 200], atol=8)
    np.testing.assert_allclose(centres.std(0), np.array([200, 400]) / np.sqrt(12), rtol=0.05)


@pytest.mark.parametrize("variant", ["absolute", "translation", "joint", "attributes"])
def test_mean_ratio_on_clutter_is_one(variant):
    table = np.random.default_rng(0).dirichlet(np.ones(8)).reshape(2, 2, 2)
    model = cm.Constellation.create(
        [0, 0, 1],
        np.full((3, 1), 50),
        np.full(3, 1.0 if variant == "translation" else 100),
        table if variant == "joint" else [0.5, 0.5, 0.5],
        [20, 30],
        "translation" if variant == "translation" else "none",
    )
    model = with_attributes(model) if variant == "attributes" else model
    scenes, truth = model.sample(KEY, 4000, extent=(100,), with_object=False)
    assert (truth == -1).all()
    assert np.exp(model.log_ratio(scenes)).mean() == pytest.approx(1, abs=0.05)


def test_attributes_weigh_points_and_enter_the_likelihood():
    plain = cm.Constellation.create([0], [[0]], [1], [0.6], [2])
    model = replace(plain, attributes=cm.GaussianAttributes([[1]], [[0.5]], [[0]], [[1]]))
    response = np.array([0.9, -0.3])
    scenes = cm.Scenes.from_points([[1, 2]], [[0, 0]], (10,), attributes=[response])
    ratio = 0.4 + 0.6 * (norm.pdf(response, 1, 0.5) / norm.pdf(response)).sum() / 2
    clutter = np.exp(-2) * 2**2 / 2 / 10**2 * norm.pdf(response).prod()
    assert model.log_prob(scenes)[0] == pytest.approx(np.log(ratio * clutter), abs=1e-5)
    with pytest.raises(cm.InputError, match="needs 1 attributes"):
        model.log_ratio(cm.Scenes.from_points([[1, 2]], [[0, 0]], (10,)))


def test_counting_classifier_is_equation_4_6():
    model = cm.Constellation.create(**PLAIN)
    scenes = cm.Scenes.from_points([np.zeros((5, 2)), []], [[0, 0, 0, 1, 1], []], (9, 9))
    first = 0.1 * 0.4 + (0.9 * 0.4 + 0.1 * 0.6) * 3 / 2 + 0.9 * 0.6 * 3 * 2 / 2**2
    expected = np.log([first * (0.3 + 0.7 * 2 / 3), 0.1 * 0.4 * 0.3])
    np.testing.assert_allclose(model.counting_log_ratio(scenes), expected, atol=1e-5)


@pytest.mark.parametrize("invariance", ["none", "translation"])
def test_a_missing_part_is_expected_at_its_conditional_mean(invariance):
    arguments, _ = random_problem(0, [0, 1, 2], dims=1, invariance=invariance)
    mean, cov = arguments["mean"][:, 0], arguments["cov"]
    model = cm.Constellation.create(**arguments | {"presence": [0.99] * 3})
    x = mean[:2] + np.array([0.4, -0.3])
    posterior = model.infer(cm.Scenes.from_points([x, []], [[0, 1], []], (8,)))
    cov = cov + (1e7 if invariance == "translation" else 0)  # a nearly flat prior on the position
    expected = mean[2] + cov[2, :2] @ np.linalg.solve(cov[:2, :2], x - mean[:2])
    np.testing.assert_allclose(posterior.positions[0, :, 0], [*x, expected], atol=1e-4)
    assert np.isnan(posterior.positions[1]).all() == (invariance == "translation")


@pytest.mark.parametrize(("unit", "shift"), [(1e-9, 0), (1e6, 0), (1, 1e9)])
def test_units_and_distant_origins_change_nothing(unit, shift):
    arguments, scenes = random_problem(0, [0, 1])
    scaled = {name: arguments[name] * unit**k for name, k in [("mean", 1), ("cov", 2), ("area", 2)]}
    moved = replace(scenes, points=scenes.points * unit + shift, extent=scenes.extent * unit)
    values = cm.Constellation.create(**arguments | scaled).log_ratio(moved)
    np.testing.assert_allclose(values, log_ratios(arguments, scenes), atol=1e-4)


@pytest.mark.parametrize("invariance", ["none", "translation"])
def test_a_model_in_map_coordinates_loses_nothing(invariance):
    arguments, scenes = random_problem(0, [0, 1], invariance=invariance)
    near, far = (
        cm.Constellation.create(**arguments | {"mean": arguments["mean"] + s}) for s in (0, 5e8)
    )
    moved = scenes.measured_in(1, -5e8)
    np.testing.assert_allclose(far.log_ratio(moved), log_ratios(arguments, scenes), atol=1e-4)
    np.testing.assert_allclose(
        far.infer(moved).positions - 5e8, near.infer(scenes).positions, atol=1e-4
    )
    drawn = far.sample(KEY, 5, (8, 8), origin=5e8)[0].points - 5e8
    np.testing.assert_allclose(drawn, near.sample(KEY, 5, (8, 8))[0].points, atol=1e-4)


def test_a_scene_too_large_for_float32_is_not_scored_in_silence():
    scenes = cm.Scenes.from_points([[[0, 0], [1e8, 1e8]]], [[0, 1]], (1e8, 1e8))
    with pytest.warns(RuntimeWarning, match="jax_enable_x64"):
        cm.Constellation.create(**PLAIN).plan(scenes)


def test_named_types_are_matched_by_name():
    arguments, scenes = random_problem(0, [0, 1])
    names = {
        "part_types": ["nose", "eye"],
        "clutter": dict(zip(["nose", "eye"], arguments["clutter"], strict=True)),
    }
    model = cm.Constellation.create(**arguments | names)
    points = [np.vstack([scene.points, [[1, 1]]]) for scene in scenes]
    labels = [[*np.array(["nose", "eye"])[scene.types], "car"] for scene in scenes]
    named = cm.Scenes.from_points(points, labels, scenes.extent)
    np.testing.assert_allclose(model.log_ratio(named), log_ratios(arguments, scenes), atol=1e-4)
    with pytest.raises(cm.InputError, match="none of the model's"):
        model.log_ratio(cm.Scenes.from_points([[[1, 1]]], [["Nose"]], (8, 8)))
    with pytest.raises(cm.InputError, match="types are numbered"):
        cm.Constellation.create(**arguments).log_ratio(named)


def test_takes_numpyro_draws():
    arguments, scenes = random_problem(0, [0, 1])

    def program():
        clutter = numpyro.sample("clutter", dist.Gamma(2, 1).expand([2]).mask(False))
        model = cm.Constellation.create(**arguments | {"clutter": clutter})
        numpyro.factor("scenes", model.log_ratio(scenes))

    value = jax.jit(lambda c: log_density(program, (), {}, {"clutter": c})[0])(arguments["clutter"])
    assert value == pytest.approx(log_ratios(arguments, scenes).sum(), abs=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cov": np.ones((6, 6)) - 0.1 * np.eye(6)}, "not positive definite"),
        ({"cov": np.triu(np.ones((6, 6)))}, "not symmetric"),
        ({"cov": np.eye(4)}, "covariance has shape"),
        ({"mean": MEAN * np.nan}, "mean has a NaN"),
        ({"presence": [0.5, 0.5, 1.5]}, "between 0 and 1"),
        ({"presence": np.ones((2, 2, 2))}, "sums to 8"),
        ({"presence": [0.5, 0.5]}, "presence has shape"),
        ({"clutter": [1.0]}, "given for 1 types"),
        ({"clutter": [1.0, 0]}, "must be positive"),
        ({"invariance": "rotation"}, "invariance is 'rotation'"),
    ],
)
def test_bad_parameters_name_the_cause(change, cause):
    with pytest.raises(cm.InputError, match=cause):
        cm.Constellation.create(**PLAIN | change)


def test_importing_is_lazy_and_creates_no_array():
    code = """
import sys, cmodel_jax as cm, cmodel_jax.cli
assert "jax" not in sys.modules
import jax
settings = dict(jax.config.values)
[getattr(cm, name) for name in cm.__all__]
assert not jax.live_arrays()
assert settings.items() <= jax.config.values.items()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
