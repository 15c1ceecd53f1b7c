"""The posterior's mode, under conjugate priors, others, and fixed values."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.stats import kstest

import cmodel_jax as cm
from cmodel_jax.bayes import NormalInverseWishart, Priors, RoundCovariance, parameters_of
from cmodel_jax.bayes.covariance import RoundDistribution, UnitTriangular
from cmodel_jax.bayes.parameterisation import Parameterisation
from cmodel_jax.learning import em

KEY, EXTENT, MEAN = jax.random.key(0), (20, 20), np.array([[8.0, 8], [11, 9], [9, 12]])
ATTRIBUTES = cm.GaussianAttributes(np.ones((3, 1)), np.ones((3, 1)), [[0], [0]], [[1], [1]])
NIW = NormalInverseWishart(MEAN + np.eye(3, 2), 4.0, 12.0, 3 * np.eye(6) + 1)


def problem(cov=None, presence=(0.8,) * 3, invariance="translation", **components):
    cov = 0.2 * np.eye(6) if cov is None else cov
    truth = cm.Constellation.create([0, 1, 0], MEAN, cov, presence, [1, 1], invariance, area=400)
    truth = replace(truth, **components)
    return truth, truth.sample(KEY, 16, EXTENT)[0]


CASES = {
    "conjugate": ({}, {"shape": NIW, "presence": dist.Beta(9, 9), "clutter": dist.Gamma(20, 5)}),
    "table": (
        {"presence": np.full((2, 2, 2), 1 / 8), "invariance": "none"},
        {
            "mean": dist.Normal(MEAN + 1, 0.2),
            "cov": dist.InverseWishart(20.0, 10 * np.eye(6)),
            "presence": dist.Dirichlet(np.arange(2.0, 10)),
        },
    ),
    "others": (
        {"attributes": ATTRIBUTES},
        {
            "mean": dist.StudentT(4, MEAN * 1.2, 0.2),
            "std": dist.LogNormal(0, 0.2),
            "correlation": dist.LKJCholesky(6, 5.0),
            "presence": dist.Uniform(0.2, 0.5),
            "clutter": dist.LogNormal(1, 0.2),
            "part_mean": dist.Normal(3, 0.3),
        },
    ),
    "star": (
        {"shape": cm.StarShape(MEAN, np.full((3, 2), 0.4))},
        {"mean": dist.Normal(MEAN * 1.2, 0.1), "cov": RoundCovariance(1.0, 5.0, 6.0)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_em_climbs_to_a_stationary_point_of_the_posterior(case):
    truth, scenes = problem(**CASES[case][0])
    priors = Priors(**CASES[case][1]).for_em(truth, scenes)
    (model,), objectives = priors.starts([truth]), []
    m_step, log_prior = jax.jit(type(priors).m_step), jax.jit(type(priors).log_prior)
    for _ in range(150):
        statistics = cm.e_step(model, scenes)
        objectives.append(statistics.log_prob.sum() + log_prior(priors, model, statistics.scale))
        model = m_step(priors, model, statistics)
    assert np.diff(objectives).min() > -2e-3
    assert objectives[-1] > objectives[0] + 5

    sites, planned = priors.sites, model.plan(scenes)

    @jax.jit
    @jax.grad
    def gradient(free):
        moved = sites.build(model, sites.constrain(free)[0])
        fit = em.log_likelihood(moved, planned.method, planned.batches[0])
        return fit + priors.log_prior(moved, statistics.scale)

    for name, slope in gradient(sites.unconstrain(sites.values(model))).items():
        assert np.abs(slope).max() < 0.15, name


def test_fit_gives_the_textbook_mode_and_holds_fixed_values():
    truth = cm.Constellation.create([0, 1, 2], MEAN, 0.2 * np.eye(6), [1] * 3, [1e-9] * 3, "none")
    scenes, hypotheses = truth.sample(KEY, 12, EXTENT)
    x = scenes.points[hypotheses + scenes.starts[:, None]].reshape(12, 6)
    priors = Priors(shape=NIW, presence=0.99, clutter=[1e-4, 2e-4, 3e-4])
    model = cm.fit(scenes, [0, 1, 2], invariance="none", priors=priors, n_init=4).model
    mean = (x.sum(0) + 4 * NIW.mean.ravel()) / 16
    away = mean - NIW.mean.ravel()
    scatter = (x - mean).T @ (x - mean) + 4 * np.outer(away, away) + NIW.scale
    np.testing.assert_allclose(model.shape.mean.ravel(), mean, atol=1e-3)
    np.testing.assert_allclose(model.shape.cov, scatter / (12 + 12 + 6 + 2), atol=1e-3)
    np.testing.assert_allclose(model.presence.probs, 0.99)
    np.testing.assert_allclose(model.clutter.counts, [1e-4, 2e-4, 3e-4])


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"cluter": 1.0}, "priors name 'cluter', but the model has mean, cov"),
        ({"clutter": dist.Normal()}, "must keep to positive numbers"),
        ({"presence": dist.Gamma(2, 1)}, "must keep to 0 to 1"),
        ({"cov": dist.Gamma(2, 1)}, "must keep to covariance matrices"),
        ({"clutter": dist.Gamma(np.ones(3), 1)}, r"shape \(3,\), but the parameter has \(2,\)"),
        ({"clutter": dist.Poisson(2)}, "discrete"),
        ({"clutter": "many"}, "is a str"),
        ({"presence": 1.5}, "between 0 and 1"),
        ({"cov": -1.0}, "not positive definite"),
        ({"mean": MEAN.T}, r"shape \(2, 3\)"),
        ({"mean": np.nan}, "NaN"),
        ({"shape": NIW, "mean": MEAN}, "both shape and mean"),
    ],
)
def test_a_prior_that_does_not_suit_is_refused(named, message):
    truth, scenes = problem()
    with pytest.raises(cm.InputError, match=message):
        cm.fit(scenes, init=truth, priors=Priors(**named))


@pytest.mark.parametrize("shape", [(2, 2), (2,)])
def test_the_round_prior_has_the_density_of_its_sampler(shape):
    """Importance weights from a wider member of the family have mean 1, and the same moments."""
    narrow = RoundDistribution(RoundCovariance(3.0, 6.0, 9.0), shape)
    wide = RoundDistribution(RoundCovariance(2.0, 1.0, 3.0), shape)
    draws = wide.sample(KEY, (40_000,))
    weights = np.exp(narrow.log_prob(draws) - wide.log_prob(draws))
    assert weights.mean() == pytest.approx(1, abs=0.04)
    kept = draws[np.random.default_rng(0).choice(len(draws), 500, p=weights / weights.sum())]
    own = narrow.sample(jax.random.key(1), (2000,))
    assert kstest(kept.reshape(500, -1)[:, 0], own.reshape(2000, -1)[:, 0]).pvalue > 0.01


def test_the_covariance_transform_inverts_and_has_its_jacobian():
    transform, z = UnitTriangular(), jax.random.normal(KEY, (6,)) / 2
    np.testing.assert_allclose(transform.inv(transform(z)), z, atol=1e-4)
    jacobian = jax.jacobian(lambda z: transform(z)[np.tril_indices(3)])(z)
    expected = np.linalg.slogdet(np.asarray(jacobian))[1]
    assert float(transform.log_abs_det_jacobian(z, transform(z))) == pytest.approx(
        expected, abs=1e-3
    )


def test_translation_is_no_parameter_by_default():
    truth, scenes = problem()
    sites = Parameterisation.of(truth, scenes, None)
    assert dict(sites.shapes)["offsets"] == (4,)
    rebuilt = sites.build(truth, cm.bayes.starting_values(truth, scenes))
    np.testing.assert_allclose(parameters_of(rebuilt)["mean"], MEAN - MEAN.mean(0), atol=1e-5)
    np.testing.assert_allclose(rebuilt.log_prob(scenes), truth.log_prob(scenes), atol=1e-3)


def test_a_prior_from_other_classes_learns_their_size_rigidity_and_presence():
    rng = np.random.default_rng(0)

    def model(parts):
        cov = dist.InverseWishart(40.0, 160 * np.eye(2 * parts)).sample(
            jax.random.key(rng.integers(99))
        )
        values = rng.normal(0, 30, (parts, 2)), cov, rng.beta(14, 6, parts), [3] * parts
        return cm.Constellation.create(range(parts), *values)

    named = cm.bayes.priors_from_models([model(parts) for parts in (4, 5) * 3], area=1).named
    assert named["mean"].scale == pytest.approx(30, rel=0.25)
    assert named["cov"].variance == pytest.approx(4, rel=0.25)
    assert named["cov"].weight > 12
    assert named["presence"].mean == pytest.approx(0.7, abs=0.06)
    assert named["clutter"].mean == pytest.approx(3, rel=0.1)


class Tilted(cm.PoissonClutter):
    """Its added field has a name that a shape's prior has too."""

    std: jax.Array

    def __init__(self, counts, std):
        super().__init__(counts)
        self.std = std

    def log_intensity(self, data):
        tilt = jnp.tanh(self.std) * (2 * data.places[:, 0] - 1)
        return super().log_intensity(data) + jnp.log1p(tilt)


@pytest.mark.parametrize("priors", [None, Priors(**{"clutter.std": dist.Uniform(-0.5, 0.5)})])
def test_a_field_added_to_a_built_in_component_is_learned(priors):
    truth = cm.Constellation.create([0], [[0.0]], [1.0], [0.5], [20])
    scenes, _ = truth.sample(KEY, 16, (1,))
    scenes = scenes.where((scenes.points[:, 0] > 0.3) & (scenes.points[:, 0] < 1))
    start = replace(truth, clutter=Tilted([10], np.float32([-0.8])[0]))
    tilt = cm.fit(scenes, init=start, priors=priors, tol=1e-3).model.clutter.std
    assert 0.45 < tilt <= 0.5 if priors else tilt > 0.8


def test_a_bounded_prior_on_the_mean_moves_a_start_whole():
    truth, scenes = problem()
    centred = cm.bayes.with_parameters(truth, {"mean": MEAN - MEAN.mean(0)})
    (start,) = Priors(mean=dist.Uniform(0.0, 100.0)).for_em(truth, scenes).starts([centred])
    assert (start.shape.mean > 0).all()
    np.testing.assert_allclose(start.shape.mean - start.shape.mean[0], MEAN - MEAN[0], atol=1e-4)


def test_priors_are_told_apart_and_scalar_ones_suit_any_size():
    assert (
        len({Priors(clutter=dist.Gamma(*p)).fingerprint() for p in [(2.0, 1.0), (1.0, 2.0)]}) == 2
    )
    priors = Priors(presence=dist.Beta(2, 1), cov=RoundCovariance(1.0), clutter=1.0, mean=MEAN)
    assert set(priors.for_any_size().named) == {"presence", "cov", "clutter"}
