"""Simulation-based calibration of NUTS: draw a model from the prior, then scenes from it.

If the posterior is right, the true value's rank among the draws is uniform.
"""

import argparse
import warnings

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats

import cmodel_jax as cm

PART_TYPES, SCENES, EXTENT = [0, 0, 1], 20, (200.0,)
SPREAD, DOF, PRESENCE, CLUTTER = 5.0, 8.0, (12.0, 3.0), (6.0, 6.0)
PRIORS = cm.bayes.Priors(
    mean=dist.Normal(0.0, SPREAD),
    cov=dist.InverseWishart(DOF, np.eye(3)),
    presence=dist.Beta(*PRESENCE),
    clutter=dist.Gamma(*CLUTTER),
)


def statistics(values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Of draws on the first axis. Neither translation nor a swap of parts 0 and 1 changes them."""
    mean, cov, presence = values["mean"][..., 0], values["cov"], values["presence"]
    return {
        "distance of the pair": np.abs(mean[:, 0] - mean[:, 1]),
        "offset of the third": mean[:, 2] - mean[:, :2].mean(1),
        "variance of the pair": cov[:, 0, 0] + cov[:, 1, 1] - 2 * cov[:, 0, 1],
        "variance of the third": np.einsum("a,nab,b->n", [1, 1, -2], cov, [1, 1, -2]),
        "presence of the pair": presence[:, :2].sum(1),
        "presence of the third": presence[:, 2],
        "clutter of type 0": values["clutter"][:, 0],
        "clutter of type 1": values["clutter"][:, 1],
    }


def ranks(seed: int, draws: int = 200) -> dict[str, float]:
    """As fractions. The true model comes from SciPy's samplers, not from the code under test."""
    rng = np.random.default_rng(seed)
    true = {
        "mean": rng.normal(0, SPREAD, (3, 1)),
        "cov": stats.invwishart(DOF, np.eye(3)).rvs(random_state=rng),
        "presence": rng.beta(*PRESENCE, 3),
        "clutter": rng.gamma(CLUTTER[0], 1 / CLUTTER[1], 2),
    }
    keys = jax.random.split(jax.random.key(seed))
    scenes, _ = cm.Constellation.create(PART_TYPES, **true).sample(keys[0], SCENES, EXTENT)
    with warnings.catch_warnings(action="ignore", category=cm.ConvergenceWarning):
        posterior = cm.bayes.nuts(
            scenes, PART_TYPES, priors=PRIORS, key=keys[1], chains=1, warmup=50, draws=draws
        )
    drawn = statistics({name: values[0] for name, values in posterior.samples.items()})
    wanted = statistics({name: value[None] for name, value in true.items()})
    return {n: ((drawn[n] < wanted[n]).sum() + rng.random()) / (draws + 1) for n in drawn}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500)
    found = [ranks(1000 + run, 400) for run in range(parser.parse_args().runs)]
    print("| quantity | in the 90% interval | p-value of uniform ranks |")
    for name in found[0]:
        column = np.array([each[name] for each in found])
        covered, p = (np.abs(column - 0.5) < 0.45).mean(), stats.kstest(column, "uniform").pvalue
        print(f"| {name} | {covered:.1%} | {p:.2f} |")


if __name__ == "__main__":
    main()
