"""NUTS, SVI and the marginal likelihood, against answers that are known."""

import runpy
from dataclasses import replace
from pathlib import Path

import arviz
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp

import cmodel_jax as cm
from cmodel_jax.bayes import Priors, parameters_of, relabel
from cmodel_jax.bayes.labels import exchangeable
from cmodel_jax.bayes.parameterisation import Parameterisation

pytestmark = pytest.mark.xdist_group("posterior")

KEY, EXTENT, MEAN = jax.random.key(0), (40,), np.array([[0.0], [3], [7]])
TRUTH = cm.Constellation.create([0, 0, 1], MEAN, 0.05 * np.eye(3), [0.9, 0.6, 0.8], [1, 1])


@pytest.fixture(scope="module")
def scenes():
    return TRUTH.sample(KEY, 60, EXTENT)[0]


@pytest.fixture(scope="module")
def posterior(scenes):
    return cm.bayes.nuts(scenes, [0, 0, 1], key=KEY, chains=2, warmup=100, draws=250, n_init=8)


def test_nuts_mixes_and_covers_the_truth(posterior, scenes):
    assert max(each.max() for each in posterior.r_hat().values()) < 1.03
    assert posterior.diverging.mean() < 0.01
    samples = relabel(posterior.samples, TRUTH)
    for name, true in (parameters_of(TRUTH) | {"mean": MEAN - MEAN.mean()}).items():
        assert (np.abs(samples[name].mean((0, 1)) - true) < 3 * samples[name].std((0, 1))).all()
    low, high = posterior.intervals(0.9)["mean"]
    assert ((high - low > 0.05) & (high - low < 0.3)).all()
    assert 4 < arviz.loo(posterior.to_arviz(scenes)).p < 16  # of 10 parameters
    assert "90% intervals" in cm.plot.summary(posterior).axes[0].get_title()


def test_the_predictive_ratio_is_a_ratio_of_means_and_is_saved(posterior, scenes, tmp_path):
    models = [posterior[i] for i in range(0, 500, 100)]
    log_probs, log_ratios = (
        np.array([getattr(model, name)(scenes) for model in models])
        for name in ("log_prob", "log_ratio")
    )
    expected = logsumexp(log_probs, 0) - logsumexp(log_probs - log_ratios, 0)
    np.testing.assert_allclose(posterior.log_ratio(scenes, draws=5), expected, atol=1e-3)
    posterior.save(tmp_path / "posterior.npz")
    loaded = cm.load(tmp_path / "posterior.npz")
    np.testing.assert_array_equal(loaded.log_ratio(scenes), posterior.log_ratio(scenes))


def test_svi_on_batches_agrees_with_nuts(posterior, scenes):
    fitted = cm.bayes.svi(scenes, init=posterior.mode, key=KEY, batch_size=30)
    for name, exact in posterior.samples.items():
        mean, std, draws = exact.mean((0, 1)), exact.std((0, 1)), fitted.samples[name]
        assert (np.abs(draws.mean((0, 1)) - mean) < 0.4 * std).all()
        np.testing.assert_allclose(draws.std((0, 1)), std, rtol=0.35)


@pytest.mark.parametrize("criterion", ["marginal", "held-out"])
def test_the_true_number_of_parts_is_chosen(criterion, scenes):
    found = cm.bayes.choose_parts(scenes, [[0, 1], [0, 0, 1]], criterion=criterion, n_init=8)
    assert found.model.part_types == (0, 0, 1)
    assert found.scores[1] > found.scores[0] + 10


def test_the_marginal_likelihood_of_a_lone_part_is_the_closed_form():
    """With no clutter of its type, its presence is Beta-binomial. The rest is Gamma-Poisson."""
    truth = cm.Constellation.create([0], [[0.0]], [1.0], [0.6], [1e-9, 3])
    scenes, _ = truth.sample(KEY, 30, (1,))
    seen, counts = scenes.counts(2).T
    rate = dist.Gamma(np.array([1.0, 2.0]), np.array([1e7, 0.5]))
    found = cm.bayes.log_marginal_likelihood(
        scenes, init=truth, priors=Priors(presence=dist.Beta(2, 3), clutter=rate)
    )
    presence = betaln(2 + seen.sum(), 33 - seen.sum()) - betaln(2, 3)
    total = 2 + counts.sum()
    clutter = gammaln(total) - total * np.log(30.5) + 2 * np.log(0.5) - gammaln(counts + 1).sum()
    assert found == pytest.approx(presence + clutter, abs=0.1)


@pytest.mark.parametrize(
    "model",
    [
        replace(TRUTH, presence=cm.JointPresence(np.arange(1, 9).reshape(2, 2, 2) / 36)),
        replace(TRUTH, part_types=[0, 0, 0], shape=cm.StarShape(MEAN, [[1], [0], [2]], 1)),
    ],
)
def test_relabelling_undoes_a_shift_and_a_swap(model):
    order = [2, 1, 0] if isinstance(model.shape, cm.StarShape) else [1, 0, 2]
    own = {name: np.asarray(value) for name, value in parameters_of(model).items()}
    presence, cov = own["presence"], own["cov"]
    swapped = own | {
        "mean": own["mean"][order] + 5,
        "cov": cov[::-1] if cov.ndim == 1 else cov[order][:, order],
        "presence": presence[order] if presence.ndim == 1 else presence.transpose(order),
    }
    draws = relabel({name: np.stack([own[name], swapped[name]]) for name in own}, model)
    for name, (first, second) in draws.items():
        np.testing.assert_allclose(first, second, atol=1e-5, err_msg=name)


def test_parts_that_the_prior_tells_apart_keep_their_labels(scenes):
    model = replace(TRUTH, shape=cm.GaussianShape(MEAN, [0.05, 0.1, 0.2]))

    def groups(**named):
        return exchangeable(model, Parameterisation.of(model, scenes, Priors(**named)))

    assert groups() == [[0, 1]]
    assert groups(mean=dist.Normal(MEAN, 1)) == []
    assert groups(presence=TRUTH.presence.probs) == []


@pytest.mark.optimised
def test_simulation_based_calibration():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/calibration.py"))
    ranks = np.array([list(script["ranks"](seed).values()) for seed in range(24)])
    assert 0.82 < (np.abs(ranks - 0.5) < 0.45).mean() < 0.97
    assert min(stats.kstest(column, "uniform").pvalue for column in ranks.T) > 0.005


def test_options_that_a_posterior_cannot_honour_are_refused(scenes):
    with pytest.raises(cm.InputError, match="not of a mixture"):
        cm.bayes.nuts(scenes, [0, 0, 1], components=2)
    with pytest.raises(cm.InputError, match="keeps one fit"):
        cm.bayes.choose_parts(scenes, [[0, 1], [0, 0, 1]], checkpoint="progress")
