import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import brute_force, log_ratios, random_problem

import cmodel_jax as cm
from cmodel_jax.inference.plan import Kernel, choose_kernels, reserve
from cmodel_jax.inference.xla import exp2
from cmodel_jax.model.data import Layout


def assert_matches(posterior, expected):
    np.testing.assert_allclose(posterior.log_ratio, [e.log_ratio for e in expected], atol=1e-4)
    for marginals, best, e in zip(posterior.marginals, posterior.best, expected, strict=True):
        np.testing.assert_allclose(marginals, e.marginals, atol=1e-4)
        assert best.tolist() in e.best


@pytest.mark.parametrize(
    ("part_types", "dims", "invariance", "joint", "most"),
    [
        ([0, 1], 1, "none", False, 11),
        ([1, 0, 1], 2, "translation", True, 6),
        ([0, 0, 0], 4, "translation", False, 6),
        ([2, 0, 2, 0, 1], 2, "none", True, 3),
    ],
)
def test_agrees_with_brute_force(part_types, dims, invariance, joint, most):
    for seed in range(3):
        arguments, scenes = random_problem(seed, part_types, dims, invariance, joint, most)
        model = cm.Constellation.create(**arguments)
        assert_matches(model.infer(scenes), brute_force(arguments, scenes))


def test_any_tiling_gives_the_same_answers():
    arguments, scenes = random_problem(0, [0, 1, 0], most=7)
    model = cm.Constellation.create(**arguments)
    counts = np.array([np.bincount(scene.types, minlength=2)[[0, 1, 0]] for scene in scenes])
    kernels = reserve((Kernel((1, 3, 2), 3, lanes=32), Kernel((2, 5), 0, lanes=32)), counts)
    assert kernels[0].steps > 1
    layout, expected = Layout(kernels, 8, 128), brute_force(arguments, scenes)
    np.testing.assert_allclose(
        model.log_ratio(model.plan(scenes, layout=layout)),
        [e.log_ratio for e in expected],
        atol=1e-4,
    )
    for best, e in zip(model.locate(scenes, layout=layout)[0], expected, strict=True):
        assert best.tolist() in e.best
    tiled, plain = (cm.e_step(model, s) for s in (model.plan(scenes, layout=layout), scenes))
    np.testing.assert_allclose(tiled.scatter, plain.scatter, atol=1e-3)


def test_a_large_job_gets_its_own_kernels_and_equals_its_parts():
    arguments, scenes = random_problem(0, [0, 1, 2], most=30, n=600)
    model = cm.Constellation.create(**arguments)
    assert len(model.plan(scenes).batches[0].plan.tiles) > 1
    np.testing.assert_allclose(model.log_ratio(scenes)[:8], model.log_ratio(scenes[:8]), atol=1e-4)


def test_one_crowded_scene_does_not_pad_the_others():
    counts = np.vstack([np.full((2000, 4), 6), [[60] * 4]])
    kernels = reserve(choose_kernels(counts), counts)
    visited = sum(k.steps * k.lanes * np.prod(k.blocks) for k in kernels)
    assert visited < 1.5 * (counts + 1).prod(1).sum()


class PlainGaussian(cm.Shape):
    """Offers only a density, so it takes the general enumeration."""

    inner: cm.GaussianShape

    def log_density(self, x, present):
        return self.inner.log_density(x, present)


@pytest.mark.parametrize("invariance", ["none", "translation"])
def test_a_shape_needs_only_log_density(invariance):
    arguments, scenes = random_problem(1, [0, 1, 0], invariance=invariance, most=6)
    model = cm.Constellation.create(**arguments)
    model = eqx.tree_at(lambda m: m.shape, model, PlainGaussian(model.shape, invariance=invariance))
    assert_matches(model.infer(scenes), brute_force(arguments, scenes))


@pytest.mark.parametrize("invariance", ["none", "translation"])
def test_gradients_agree_with_finite_differences(invariance):
    arguments, scenes = random_problem(2, [0, 1, 0], invariance=invariance)
    free = {name: arguments[name] for name in ("mean", "cov", "presence", "clutter")}
    rng = np.random.default_rng(0)
    weights = rng.normal(size=len(scenes))

    def total(parameters):
        return cm.Constellation.create(**arguments | parameters).log_ratio(scenes) @ weights

    gradient = jax.jit(jax.grad(total))(free)
    for name, value in free.items():
        direction = rng.normal(size=value.shape)
        direction = direction + direction.T if name == "cov" else direction
        up, down = (
            log_ratios(arguments | {name: value + h * direction}, scenes) for h in (1e-6, -1e-6)
        )
        expected = (up - down) @ weights / 2e-6
        assert (gradient[name] * direction).sum() == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_second_derivatives():
    arguments, scenes = random_problem(3, [0, 1])

    def total(scale, ratio):
        return ratio(
            arguments | {"cov": scale * arguments["cov"], "mean": scale * arguments["mean"]}
        )

    curvature = jax.hessian(total)(
        1.0, lambda a: cm.Constellation.create(**a).log_ratio(scenes).sum()
    )
    values = [total(1 + h, lambda a: log_ratios(a, scenes).sum()) for h in (-1e-4, 0, 1e-4)]
    assert curvature == pytest.approx(np.diff(values, 2)[0] / 1e-8, rel=1e-2)


def test_gradients_are_finite_for_empty_scenes_and_zero_table_entries():
    arguments, scenes = random_problem(0, [0, 1], joint=True)
    model = cm.Constellation.create(**arguments | {"presence": [[0, 0.5], [0, 0.5]]})
    values, gradient = jax.value_and_grad(lambda m: m.log_prob(scenes).sum())(model)
    assert np.isfinite(values)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_under_jit_and_vmap():
    arguments, scenes = random_problem(0, [0, 1])
    means = arguments["mean"] * np.array([1, 0.5])[:, None, None]

    def ratio(mean, scenes):
        return cm.Constellation.create(**arguments | {"mean": mean}).log_ratio(scenes)

    expected = [log_ratios(arguments | {"mean": mean}, scenes) for mean in means]
    np.testing.assert_allclose(
        jax.jit(jax.vmap(ratio, (0, None)))(means, scenes), expected, atol=1e-4
    )
    model = cm.Constellation.create(**arguments)
    np.testing.assert_allclose(jax.jit(lambda: model.log_ratio(scenes))(), expected[0], atol=1e-4)


def test_a_hopeless_scene_is_still_exact():
    arguments = {"part_types": [0, 1], "mean": np.zeros((2, 2)), "cov": np.eye(4) / 200}
    model = cm.Constellation.create(**arguments, presence=[1, 1], clutter=[1, 1])
    scenes = cm.Scenes.from_points([[[0, 0], [30, 40]]], [[0, 1]], (100, 100))
    expected = np.log(1e4 / (2 * np.pi * 0.01)) - 2500 / 0.02
    assert model.log_ratio(scenes)[0] == pytest.approx(expected, rel=1e-5)


def test_float64():
    arguments, scenes = random_problem(0, [0, 1])
    with jax.enable_x64():
        values = cm.Constellation.create(**arguments).log_ratio(scenes)
        np.testing.assert_allclose(values, log_ratios(arguments, scenes), atol=1e-11)


def test_small_jobs_share_compiled_code(compilations):
    with compilations() as first:
        arguments, scenes = random_problem(0, [0, 1, 1], dims=3)
        cm.Constellation.create(**arguments).log_ratio(scenes)
    with compilations() as later:
        for seed in range(1, 6):
            arguments, scenes = random_problem(seed, [0, 1, 1], dims=3)
            cm.Constellation.create(**arguments).log_ratio(scenes)
    assert first
    assert not later


def test_too_many_hypotheses_are_refused():
    model = cm.Constellation.create([0] * 8, np.zeros((8, 2)), np.ones(16), [0.5] * 8, [1])
    scenes = cm.Scenes.from_points([np.zeros((100, 2))], [np.zeros(100)], (1, 1))
    with pytest.raises(cm.InputError, match="hypotheses are more than the limit"):
        model.log_ratio(scenes, "exact")


def test_exp2():
    x = np.linspace(-120, 0, 100_001, dtype=np.float32)
    np.testing.assert_allclose(jax.jit(exp2)(x), 2 ** x.astype(float), rtol=5e-7)
    assert exp2(jnp.float32(-1e30)) == 0
