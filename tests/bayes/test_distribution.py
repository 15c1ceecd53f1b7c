"""The distribution over scenes, in NumPyro's own machinery."""

from dataclasses import replace

import arviz
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, infer
from numpyro.infer.autoguide import AutoNormal
from scipy.stats import ks_2samp

import cmodel_jax as cm
from cmodel_jax.bayes import SceneDistribution, generate, pad, unpad

KEY, EXTENT, ORIGIN = jax.random.key(0), (20, 30), (100, -50)
MEAN = np.array([[108.0, -38], [111, -37], [109, -34]])
ATTRIBUTES = cm.GaussianAttributes([[1], [2], [3]], np.ones((3, 1)), [[0], [0]], [[1], [1]])
PLAIN = cm.Constellation.create([0, 1, 0], MEAN, [0.3] * 6, [0.9, 0.7, 0.5], [1, 2])
TABLE = np.arange(1, 9).reshape(2, 2, 2) / 36
OTHER = replace(
    cm.Constellation.create([0, 1, 0], MEAN, [0.3] * 6, TABLE, [1, 2], "none", area=400),
    attributes=ATTRIBUTES,
)


@pytest.mark.parametrize("model", [PLAIN, OTHER])
def test_constant_and_traced_scenes_have_the_models_density_and_gradient(model):
    extent = np.linspace(1, 2, 12)[:, None] * EXTENT
    scenes, _ = model.sample(KEY, 12, extent, origin=ORIGIN)
    scenes = scenes.where(scenes.scene_index != 3)
    padded = pad(scenes, 12)

    def density(model, value):
        return SceneDistribution(model, extent, 12, ORIGIN).log_prob(value)

    expected = model.log_prob(scenes)
    np.testing.assert_allclose(density(model, padded), expected, atol=1e-3)
    np.testing.assert_allclose(jax.jit(density)(model, padded), expected, atol=2e-3)
    slopes = jax.jit(jax.grad(lambda *a: density(*a).sum()))(model, padded)
    wanted = jax.jit(jax.grad(lambda m: m.log_prob(scenes).sum()))(model)
    for a, b in zip(jax.tree.leaves(slopes), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("model", [PLAIN, OTHER])
def test_the_program_draws_what_the_models_sampler_does(model):
    padded = jax.jit(SceneDistribution(model, EXTENT, 16, ORIGIN).sample, static_argnums=1)(
        KEY, (1500,)
    )
    drawn = unpad(padded, EXTENT, ORIGIN)
    scenes, _ = model.sample(KEY, 1500, EXTENT, origin=ORIGIN)
    log_probs = model.log_prob(cm.Scenes.concatenate([drawn, scenes]))
    assert ks_2samp(log_probs[:1500], log_probs[1500:]).pvalue > 0.003
    assert ks_2samp(drawn.centres[:, 1], scenes.centres[:, 1]).pvalue > 0.003


def test_the_steps_are_sites_that_can_be_read_and_set():
    program = handlers.condition(generate, {"present": np.array([1, 0, 1])})
    trace = handlers.trace(handlers.seed(program, 1)).get_trace(PLAIN, EXTENT, 12)
    sites = {name: site["value"] for name, site in trace.items()}
    scene, hypothesis = sites["scene"], sites["hypothesis"]
    assert hypothesis[1] == -1
    assert scene[:, 0, 0].tolist() == (sites["clutter_counts"] + np.array([2, 0])).tolist()
    found = scene[0, hypothesis[2], 1:] - scene[0, hypothesis[0], 1:]
    np.testing.assert_allclose(found, sites["positions"][2] - sites["positions"][0], atol=1e-4)
    assert np.isfinite(infer.util.log_density(generate, (PLAIN, EXTENT, 12), {}, sites)[0])


def test_overflow_is_reported():
    with pytest.warns(RuntimeWarning, match="capacity=2"):
        padded = jax.block_until_ready(SceneDistribution(PLAIN, EXTENT, 2).sample(KEY, (20,)))
        jax.effects_barrier()
    with pytest.raises(cm.InputError, match="capacity is 2"):
        unpad(padded, EXTENT)
    with pytest.raises(cm.InputError, match="capacity is 2"):
        pad(PLAIN.sample(KEY, 20, EXTENT)[0], 2)


def test_a_users_program_works_with_numpyros_tools():
    truth = cm.Constellation.create([0, 1], [[0.0], [3]], [0.1] * 2, [0.8, 0.4], [1, 1])
    scenes, _ = truth.sample(KEY, 200, (30,))
    padded = pad(scenes, 12)

    def program(observed=None, subsample_size=None):
        presence = numpyro.sample("presence", dist.Beta(1, 1).expand([2]).to_event())
        model = cm.Constellation.create([0, 1], [[0.0], [3]], [0.1] * 2, presence, [1, 1])
        with numpyro.plate("i", 200, subsample_size=subsample_size):
            observed = None if observed is None else numpyro.subsample(observed, event_dim=3)
            numpyro.sample("scenes", SceneDistribution(model, (30,), 12), obs=observed)

    mcmc = infer.MCMC(infer.NUTS(program), num_warmup=100, num_samples=150, progress_bar=False)
    mcmc.run(KEY, padded)
    samples = mcmc.get_samples()
    np.testing.assert_allclose(samples["presence"].mean(0), [0.8, 0.4], atol=0.12)
    assert infer.log_likelihood(program, samples, padded)["scenes"].shape == (150, 200)
    assert arviz.loo(arviz.from_numpyro(mcmc, log_likelihood=True)).p == pytest.approx(2, abs=1)

    predicted = infer.Predictive(program, samples)(KEY)["scenes"]
    counts = unpad(predicted, (30,)).counts(2).mean(0)
    np.testing.assert_allclose(counts, 1 + samples["presence"].mean(0), atol=0.03)

    guide = AutoNormal(program)
    svi = infer.SVI(program, guide, numpyro.optim.Adam(0.02), infer.Trace_ELBO())
    params = svi.run(KEY, 600, padded, 40, progress_bar=False).params
    median = guide.median(params)["presence"]
    np.testing.assert_allclose(median, samples["presence"].mean(0), atol=0.07)
