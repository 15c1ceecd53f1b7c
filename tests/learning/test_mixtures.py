"""Mixtures on points: the sums, EM, the share of objects, priors and part selection."""

import itertools
from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.special import logsumexp

import cmodel_jax as cm

pytestmark = pytest.mark.xdist_group("mixtures")

MEANS = np.array(
    [[[0, 0], [0, 8], [6, 4]], [[0, 0], [9, 0], [4, -5]], [[0, 0], [-5, -5], [-10, 2]]], float
)
EXTENT = (50, 50)


def constellation(mean, types=(0, 1, 2), clutter=(2, 2, 2), area=None):
    variances, presence = np.full(np.size(mean), 0.25), np.full(len(mean), 0.9)
    return cm.Constellation.create(types, mean, variances, presence, clutter, area=area)


def draw(count, weights, share=1.0, seed=0):
    truth = cm.Mixture([constellation(mean) for mean in MEANS[: len(weights)]], weights, share)
    return truth, *truth.sample(jax.random.key(seed), count, EXTENT)


def offsets(mixture):
    means = np.array([each.shape.mean for each in mixture.components])
    return means - means[:, :1]


def never_falls(history):
    return (np.diff(history) > -1e-5 * abs(history[-1])).all()


@pytest.mark.optimised
def test_three_components_and_their_number_are_recovered():
    truth, scenes, drawn = draw(500, [0.5, 0.3, 0.2])
    result = cm.fit(scenes, [0, 1, 2], components="auto", n_init=12)
    model, order = result.model, np.argsort(-result.model.weights)
    assert len(model.components) == 3 and result.converged and never_falls(result.history)
    np.testing.assert_allclose(offsets(model)[order], MEANS, atol=0.25)
    np.testing.assert_allclose(model.weights[order], truth.weights, atol=0.05)
    for each in model.components:
        np.testing.assert_array_equal(each.clutter.counts, model.components[0].clutter.counts)
    np.testing.assert_allclose(model.components[0].clutter.counts, 2, atol=0.2)
    component = model.assign(scenes).component
    decided = component >= 0
    assert 0.9 < decided.mean() < 1
    assert (order[drawn] == component)[decided].mean() > 0.98


@pytest.mark.optimised
@pytest.mark.parametrize(("share", "presence"), [(0.3, "independent"), (0.6, "joint")])
def test_the_share_is_recovered(share, presence):
    _, scenes, drawn = draw(500, [1.0], share)
    model = cm.fit(scenes, [0, 1, 2], share="learn", presence=presence, n_init=12).model
    assert abs(model.share - share) < 0.05
    assert ((model.assign(scenes).probability > 0.5) == (drawn >= 0)).mean() > 0.93
    assert np.exp(model.components[0].presence.log_table()[0]) < 0.005


def test_the_sums_are_the_weighted_ones(tmp_path):
    truth, scenes, _ = draw(12, [0.7, 0.3], 0.6)
    ratios = np.stack([each.log_ratio(scenes) for each in truth.components], 1)
    ratio = logsumexp(ratios, 1, [0.7, 0.3])
    np.testing.assert_allclose(truth.log_ratio([scenes[:5], scenes[5:]]), ratio, atol=1e-4)
    clutter = truth.components[0].log_prob(scenes) - ratios[:, 0]
    expected = clutter + np.log(0.6 * np.exp(ratio) + 0.4)
    np.testing.assert_allclose(truth.log_prob(scenes), expected, atol=1e-3)
    first = 0.7 * np.exp(ratios[:, 0] - ratio)
    found = truth.assign(scenes)
    np.testing.assert_allclose(found.responsibilities[:, 0], first, atol=1e-4)
    np.testing.assert_array_equal(
        found.component, np.select([first > 0.8, first < 0.2], [0, 1], -1)
    )
    truth.save(tmp_path / "mixture.npz")
    loaded = cm.load(tmp_path / "mixture.npz")
    np.testing.assert_array_equal(loaded.log_prob(scenes), truth.log_prob(scenes))


def test_merging_averages_intensities_and_not_counts():
    apart = constellation(MEANS[0], area=100), constellation(MEANS[1], clutter=(8, 8, 16), area=200)
    for each in cm.Mixture.merge(apart).components:
        np.testing.assert_allclose(each.clutter.counts, [3, 3, 5], rtol=1e-5)


def test_em_on_unlike_components_is_stationary_and_the_same_in_batches():
    small = constellation(MEANS[1, :2], (2, 0))
    truth = cm.Mixture([constellation(MEANS[0]), small], share=0.7)
    scenes, _ = truth.sample(jax.random.key(1), 120, EXTENT)
    whole = cm.fit(scenes, init=truth, share="learn", tol=1e-6)
    assert never_falls(whole.history)
    np.testing.assert_allclose(whole.history[-1], whole.model.log_prob(scenes).sum(), atol=10)
    slopes = jax.grad(lambda model: model.log_prob(scenes).sum())(whole.model)
    assert abs(slopes.share) < 1 and abs(slopes.components[0].clutter.counts).max() < 0.5
    in_batches = cm.fit([scenes[:60], scenes[60:]], init=truth, share="learn", tol=1e-6)
    np.testing.assert_allclose(in_batches.model.share, whole.model.share, atol=5e-3)


def test_priors_apply_to_weights_share_and_each_component():
    truth, scenes, _ = draw(60, [0.5, 0.5], 0.9)
    priors = cm.bayes.Priors(
        weights=dist.Dirichlet(np.array([9000.0, 1000.0])),
        share=dist.Beta(3000, 7000),
        presence=0.75,
        clutter=dist.Gamma(30_000, 10_000),
    )
    result = cm.fit(scenes, init=truth, priors=priors)
    np.testing.assert_allclose(result.model.weights, [0.9, 0.1], atol=0.01)
    np.testing.assert_allclose(result.model.share, 0.3, atol=0.01)
    for each in result.model.components:
        np.testing.assert_allclose(each.presence.probs, 0.75)
        np.testing.assert_allclose(each.clutter.counts, 3, atol=0.03)


@pytest.mark.optimised
def test_each_component_chooses_its_own_parts():
    chosen = [(1, 4, 6), (0, 4, 7)]
    each = [constellation(m, types, [2] * 8) for m, types in zip(MEANS, chosen, strict=False)]
    scenes, _ = cm.Mixture(each).sample(jax.random.key(2), 180, EXTENT)
    background, _ = each[0].sample(jax.random.key(3), 100, EXTENT, with_object=False)
    model, score = cm.select_parts(scenes, background, 3, components=2, key=jax.random.key(0))
    assert {tuple(sorted(own.part_types)) for own in model.components} == set(chosen)
    np.testing.assert_allclose(model.weights, 0.5, atol=0.1)
    assert score > 0.8


@pytest.mark.parametrize("drops_finished_scenes", [False, True])
def test_several_objects_in_a_scene_are_found_once_each(drops_finished_scenes, monkeypatch):
    if drops_finished_scenes:
        monkeypatch.setattr("cmodel_jax.model.finding._FEW_SCENES", 0)
        monkeypatch.setattr("cmodel_jax.model.finding._EMPTY_FOR_EACH", 1)
    mixture = cm.Mixture([constellation(mean, clutter=(1, 1, 1)) for mean in MEANS[:2]])
    placed = [[], [(0, (10, 10))], [(1, (30, 12)), (0, (8, 30)), (0, (35, 35))]]
    stray = [[45.0, 3.0], [2.0, 47.0]]
    points = [np.vstack([stray, *(MEANS[k] + at for k, at in own)]) for own in placed]
    types = [[0, 1] + [0, 1, 2] * len(own) for own in placed]
    table = mixture.find(cm.Scenes.from_points(points, types, EXTENT))
    rows = sorted(
        zip(table["scene"], table["part0"], table["part2"], table["component"], strict=True)
    )
    assert rows == [(1, 2, 4, 0), (2, 2, 4, 1), (2, 5, 7, 0), (2, 8, 10, 0)]
    np.testing.assert_allclose([table["x0"][0], table["x1"][0]], MEANS[0].mean(0) + 10)
    assert all(a >= b > 0 for a, b in itertools.pairwise(table["score"][1:]))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"components": 0}, "components is 1 to 8"),
        ({"share": 1.5}, "share is 1.5"),
        ({"part_types": [[0, 1], [1, 2]], "components": 3}, "lists 2 components"),
        ({"part_types": [0], "share": "learn"}, "single part"),
        ({"clutter": "lumpy"}, "'poisson' or 'overdispersed'"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(cm.InputError, match=cause):
        cm.fit(draw(12, [0.7, 0.3], 0.6)[1], **{"part_types": [0, 1, 2]} | options)


def test_bad_mixtures_are_named():
    one = constellation(MEANS[0])
    with pytest.raises(cm.InputError, match="sum to 1"):
        cm.Mixture([one, one], [0.5, 0.2])
    with pytest.raises(cm.InputError, match="same types"):
        cm.Mixture([one, replace(one, clutter=cm.PoissonClutter([1.0] * 4))])
