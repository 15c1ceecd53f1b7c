"""Section 7.6.2, on scenes drawn from known models."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from synthetic_fits import EXTENT, MODELS, random_model

import cmodel_jax as cm
from cmodel_jax.inference.xla import make_room
from cmodel_jax.model.data import lay_out
from experiments import Row

# Table 7.1: part types, presence, clutter, largest deviation, scenes, and whether it saw any.
AMBIGUITIES = [
    ("ABC", 0.95, 1, 1.5, 30, False),
    ("ABC", 0.6, 2, 1.5, 30, False),
    ("ABC", 0.5, 3, 1.5, 30, False),
    ("AAB", 0.9, 1, 0.4, 50, False),
    ("AAA", 0.9, 1, 0.4, 100, False),
    ("ABC", 0.5, 5, 1.5, 30, True),
    ("AAA", 0.9, 1, 1.5, 30, True),
    ("AAA", 0.9, 1, 1.5, 50, True),
    ("AAA", 0.9, 1, 0.4, 50, True),
    ("AAA", 0.6, 1, 0.4, 100, True),
]
STARTS, ITERATIONS, LOWER = 100, 500, 0.5  # a maximum is another if it is so many nats lower
SIZES, REPEATS, TESTED = (25, 100, 200), 20, 1000
RANDOM_MODELS = 50


def climbed(model: cm.Constellation, planned: Any, steps: int = ITERATIONS) -> cm.Constellation:
    return jax.lax.fori_loop(0, steps, lambda _, m: cm.m_step(m, cm.e_step(m, planned)), model)


@jax.jit
def climb(starts: cm.Constellation, planned: Any) -> jax.Array:
    """The log likelihood at which EM leaves each start."""
    return jax.vmap(lambda model: climbed(model, planned).log_prob(planned).sum())(starts)


@jax.jit
def fit_and_test(start: cm.Constellation, seen: Any, unseen: Any, clutter: Any) -> list:
    """The log likelihood and the error in percent, on the training scenes and on the others."""
    model = climbed(start, seen, ITERATIONS // 5)
    alarms = (model.log_ratio(clutter) > 0).mean()
    return [
        (model.log_prob(own).sum(), 50 * ((model.log_ratio(own) <= 0).mean() + alarms))
        for own in (seen, unseen)
    ]


def local_maxima(figure: Figure) -> Iterator[Row]:
    """Table 7.1. Starts are the thesis's: means over half the extent, and deviations as wide."""
    for ax, (seed, row) in zip(figure.subplots(2, 5).flat, enumerate(AMBIGUITIES), strict=True):
        types, presence, clutter, sigma, count, seen = row
        rng = np.random.default_rng(seed)
        truth = random_model(rng, types, clutter, presence, sigma)
        scenes, _ = truth.sample(jax.random.key(seed), count, EXTENT)

        def start(mean: jax.Array, types: str = types) -> cm.Constellation:
            counts = dict.fromkeys(types, 1.0)
            return cm.Constellation.create(list(types), mean, 25 * np.eye(6), [0.5] * 3, counts)

        starts = jax.vmap(start)(rng.uniform(0, 5, (STARTS, 3, 2)))
        ends = np.asarray(climb(starts, truth.plan(scenes)))
        name = f"{types}, p {presence}, M {clutter}, deviation {sigma}, {count} scenes"
        ax.hist(ends - ends.max(), np.linspace(min(-5, ends.min() - ends.max()), 0, 30))
        ax.set_title(name.replace(", dev", "\ndev"), fontsize="small")
        lower = np.mean(ends < ends.max() - LOWER)
        yield Row(name, "some" if seen else "none", f"{lower:.0%} of starts")
    figure.supxlabel("final log likelihood, less the best")


def overfitting(figure: Figure) -> Iterator[Row]:
    """Figure 7.3. EM starts from the true model, so that local maxima play no part."""
    claims = ["within 1 at 100", "within 1 at 100", "-", "within 1 at 200 or more"]
    for axes, row, claim in zip(figure.subplots(2, 4).T, MODELS, claims, strict=True):
        truth = random_model(np.random.default_rng(0), *row)
        draw = functools.partial(truth.sample, extent=EXTENT)
        unseen = draw(jax.random.key(0), TESTED)[0]
        clutter = draw(jax.random.key(1), TESTED, with_object=False)[0]
        results = np.zeros((len(SIZES), REPEATS, 2, 2))  # then training and test; then the measure
        others = truth.plan(unseen, "exact"), truth.plan(clutter, "exact")
        for i, size in enumerate(SIZES):
            every = draw(jax.random.key(2 + i), size * REPEATS)[0]
            sets = [every[repeat::REPEATS] for repeat in range(REPEATS)]
            layout = lay_out(sets, truth.part_types)  # so that they share compiled code
            for result, seen in zip(results[i], sets, strict=True):
                result[:] = fit_and_test(truth, truth.plan(seen, "exact", layout), *others)
                result[:, 0] /= len(seen.points), len(unseen.points)
        for k, (ax, name) in enumerate(zip(axes, ("likelihood a point", "error, %"), strict=True)):
            for side, label in enumerate(("training", "test")):
                own = results[:, :, side, k]
                ax.errorbar(SIZES, own.mean(1), own.std(1), label=label, capsize=3)
            ax.set(title=row[0], xlabel="scenes", ylabel=name)
        gaps = np.diff(results[..., 1].mean(1))[:, 0]
        ours = ", ".join(f"{gap:.1f} at {size}" for gap, size in zip(gaps, SIZES, strict=True))
        yield Row(f"{row[0]}: test less training error, points", claim, ours)
    figure.axes[0].legend()


def likelihood_and_error(figure: Figure) -> Iterator[Row]:
    """Figure 7.5."""
    rng = np.random.default_rng(0)
    fixed = random_model(rng, "ABC", 1.0, 0.8, 0.8)

    def other_shape() -> cm.Constellation:
        return random_model(rng, "ABC", 1.0, rng.uniform(0.5, 1), rng.uniform(0.2, 1.5))

    def other_clutter() -> cm.Constellation:
        return replace(fixed, clutter=cm.PoissonClutter(rng.uniform(0.2, 3, 3)))

    kinds = ("shape and presence", other_shape, "close"), ("clutter", other_clutter, "loose")
    for axes, (name, draw, claim) in zip(figure.subplots(2, 2), kinds, strict=True):
        measured = []
        for key in jax.random.split(jax.random.key(0), RANDOM_MODELS):
            make_room()
            model = draw()
            scenes, _ = model.sample(key, TESTED, EXTENT)
            each = cm.normalized_log_likelihood(model, scenes)
            error = cm.optimal_error(model, key, EXTENT, 2 * TESTED)
            measured.append((error, each, each * len(scenes.points) / TESTED))
        errors, *likelihoods = np.transpose(measured)
        for ax, own, unit in zip(axes, likelihoods, ("point", "scene"), strict=True):
            ax.plot(own, errors, ".")
            ax.set(title=f"random {name}", xlabel=f"log likelihood a {unit}", ylabel="E_opt")
        ranks = [spearmanr(own, errors).statistic for own in likelihoods]
        ours = "rank correlation {:.2f}; {:.2f} unnormalised".format(*ranks)
        yield Row(f"random {name}: likelihood a point against E_opt", claim, ours)
