"""A float64 brute force, written from the thesis's equations, and random problems for it."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import cmodel_jax as cm


def random_problem(seed, part_types, dims=2, invariance="translation", joint=False, most=4, n=6):
    """Arguments of `Constellation.create`, and ragged scenes of which the last is empty."""
    rng = np.random.default_rng(seed)
    parts, types = len(part_types), max(part_types) + 1
    root = rng.normal(size=(parts * dims, parts * dims)) * 0.5
    table = rng.dirichlet(np.ones(2**parts)).reshape((2,) * parts)
    arguments = {
        "part_types": part_types,
        "mean": rng.uniform(2, 6, (parts, dims)),
        "cov": root @ root.T + 0.3 * np.eye(parts * dims),
        "presence": table if joint else rng.uniform(0.3, 0.9, parts),
        "clutter": rng.uniform(0.5, 3, types),
        "invariance": invariance,
        "area": 8.0**dims,
    }
    counts = rng.integers(0, most + 1, (n, types))
    counts[-1] = 0
    labels = [rng.permutation(np.repeat(np.arange(types), row)) for row in counts]
    points = [rng.uniform(0, 8, (len(t), dims)) for t in labels]
    return arguments, cm.Scenes.from_points(points, labels, rng.uniform(7, 10, (n, dims)))


def log_weight(arguments, scene, area, hypothesis):
    mean, cov, presence = (np.asarray(arguments[name]) for name in ("mean", "cov", "presence"))
    parts, dims = mean.shape
    present = np.array(hypothesis) >= 0
    seen = np.flatnonzero(present)
    if presence.ndim == 1:
        total = np.log(np.where(present, presence, 1 - presence)).sum()
    else:
        total = math.log(presence[tuple(present.astype(int))])
    intensity = np.asarray(arguments["clutter"]) / arguments.get("area", area)
    total -= np.log(intensity[np.array(arguments["part_types"])[seen]]).sum()
    rows = np.eye(parts)[seen]
    if arguments["invariance"] == "translation" and len(seen):
        total -= math.log(area)
        rows = rows[:-1] - rows[-1]  # the last part is the reference, unlike in the package
    if len(rows):
        x = np.zeros((parts, dims))
        x[seen] = scene.points[np.array(hypothesis)[seen]]
        w = np.kron(rows, np.eye(dims))
        total += multivariate_normal.logpdf(w @ x.ravel(), w @ mean.ravel(), w @ cov @ w.T)
    return total


def brute_force(arguments, scenes):
    """For each scene: log R, marginals and the hypotheses that tie for best."""
    results = []
    for scene, extent in zip(scenes, scenes.extent, strict=True):
        options = [[-1, *np.flatnonzero(scene.types == t)] for t in arguments["part_types"]]
        hypotheses = [
            h for h in itertools.product(*options) if len(set(h) - {-1}) == sum(j >= 0 for j in h)
        ]
        logs = np.array([log_weight(arguments, scene, extent.prod(), h) for h in hypotheses])
        marginals = np.zeros((len(options), len(scene.types) + 1))
        for h, weight in zip(hypotheses, np.exp(logs - logsumexp(logs)), strict=True):
            marginals[np.arange(len(h)), h] += weight
        best = [list(hypotheses[i]) for i in np.flatnonzero(logs > logs.max() - 1e-9)]
        results.append(
            SimpleNamespace(log_ratio=logsumexp(logs), marginals=marginals[:, :-1], best=best)
        )
    return results


def log_ratios(arguments, scenes):
    return np.array([result.log_ratio for result in brute_force(arguments, scenes)])
