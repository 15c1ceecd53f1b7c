"""Time the exact sum or pruned search beside a tuned C loop, on the same scenes, in one run.

Needs gcc with OpenMP. Times are the best of several calls, after a first that may compile.
"""

import argparse
import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import cmodel_jax as cm
from cmodel_jax.inference.potentials import presence_patterns

EXTENT = np.array([147.0, 223.0])
AREA, PRESENCE = EXTENT.prod(), 0.8
# Parts, candidates per type, scenes, and whether the counts are Poisson or all equal.
CASES = [
    (3, 10, 2000, False),
    (4, 10, 1000, False),
    (4, 30, 100, False),
    (5, 20, 40, False),
    (6, 10, 100, False),
    (6, 20, 4, False),
    (4, 8, 1000, True),
    (5, 12, 100, True),
]
PRUNED_CASES = [(6, 20, 100, True), (8, 20, 40, True), (10, 20, 20, True), (12, 20, 6, True)]


class Problem(NamedTuple):
    mean: np.ndarray
    cov: np.ndarray
    clutter: float
    points: np.ndarray  # (scenes, parts, most candidates, 2)
    counts: np.ndarray  # (scenes, parts)


def problem(
    rng: np.random.Generator, parts: int, candidates: int, scenes: int, ragged: bool
) -> Problem:
    """Every second scene holds the object."""
    mean = rng.uniform(-30, 30, (parts, 2))
    q, _ = np.linalg.qr(rng.normal(size=(2 * parts, 2 * parts)))
    cov = (q * (3 * rng.uniform(0.5, 1.5, 2 * parts)) ** 2) @ q.T
    shape = (scenes, parts)
    counts = rng.poisson(candidates, shape) if ragged else np.full(shape, candidates)
    points = rng.uniform(0, 1, (*shape, counts.max(), 2)) * EXTENT
    for i in range(0, scenes, 2):
        x = rng.multivariate_normal(mean.ravel(), cov).reshape(parts, 2)
        seen = rng.random(parts) < PRESENCE
        points[i, seen, 0] = (x + rng.uniform(0.35, 0.65, 2) * EXTENT)[seen]
    return Problem(mean, cov, float(candidates), points.astype("f4"), counts.astype("i4"))


def pattern_tables(p: Problem) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For the peers. Each pattern's log weight is log_scale - |whiten @ residual|^2."""
    parts = len(p.mean)
    present = presence_patterns(parts).astype("i4")
    seen = present.sum(1)
    log_scale = seen * np.log(PRESENCE * AREA / p.clutter) + (parts - seen) * np.log(1 - PRESENCE)
    log_scale -= (seen > 0) * np.log(AREA)
    whiten = np.zeros((len(present), 2 * parts, 2 * parts), "f4")
    for d in np.flatnonzero(seen > 1):
        first, *others = np.flatnonzero(present[d])
        w = np.kron(np.eye(parts)[others] - np.eye(parts)[first], np.eye(2))
        factor = np.linalg.cholesky(w @ p.cov @ w.T)
        whiten[d, : len(w)] = np.linalg.solve(factor, w) / np.sqrt(2)
        log_scale[d] -= np.log(np.diag(factor)).sum() + len(others) * np.log(2 * np.pi)
    return present, whiten, log_scale.astype("f4")


def build_c_loop() -> ctypes.CDLL:
    source = Path(__file__).resolve().with_name("enumerate.c")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffast-math", "-fopenmp", "-fPIC"]
        subprocess.run(["gcc", *flags, "-c", source], cwd=folder, check=True)
        # Linked without -ffast-math, which would flush denormals for the whole process.
        link = ["gcc", "-shared", "-fopenmp", "enumerate.o", "-o", "peer.so", "-lm"]
        subprocess.run(link, cwd=folder, check=True)
        return ctypes.CDLL(f"{folder}/peer.so")


def c_peer(library: ctypes.CDLL, p: Problem, cutoff: float = -1e30) -> Callable[[], np.ndarray]:
    """It skips the prefixes whose log weight is under `cutoff`."""
    present, whiten, log_scale = pattern_tables(p)
    few = present.sum(1) < 2
    small_terms = np.exp(log_scale[few]) * np.where(present[few], p.counts[:, None], 1).prod(2)
    tables = [np.ascontiguousarray(a[~few]) for a in (present, whiten, log_scale)]
    centred, sums = (p.points - p.mean[:, None]).astype("f4"), np.zeros(len(p.points))

    def at(*arrays: np.ndarray) -> list[ctypes.c_void_p]:
        return [ctypes.c_void_p(array.ctypes.data) for array in arrays]

    def run() -> np.ndarray:
        scenes, least = at(centred, p.counts), ctypes.c_float(cutoff)
        library.hypothesis_sums(
            *centred.shape[:3], *scenes, len(tables[0]), *at(*tables), least, *at(sums)
        )
        return np.log(sums + small_terms.sum(1))

    return run


def plain_jax(p: Problem, scenes: int) -> Callable[[], jax.Array]:
    """A jit of a vmap over all hypotheses, on the first few scenes."""
    parts, width = p.points.shape[1:3]
    _, whiten, log_scale = map(jnp.asarray, pattern_tables(p))
    hypotheses = jnp.asarray(np.indices((width + 1,) * parts).reshape(parts, -1).T)

    def log_weight(x: jax.Array, count: jax.Array, h: jax.Array) -> jax.Array:
        d = (h > 0) @ (1 << np.arange(parts)[::-1])
        z = whiten[d] @ (x[np.arange(parts), h - 1] - p.mean).ravel()
        return jnp.where((h <= count).all(), log_scale[d] - z @ z, -jnp.inf)

    @jax.jit
    def total(points: jax.Array, counts: jax.Array, hypotheses: jax.Array) -> jax.Array:
        each = jax.vmap(log_weight, (None, None, 0))
        return jax.lax.map(lambda s: jax.nn.logsumexp(each(*s, hypotheses)), (points, counts))

    return lambda: total(p.points[:scenes], p.counts[:scenes], hypotheses)


def as_product(p: Problem) -> tuple[cm.Constellation, cm.Scenes]:
    parts = len(p.mean)
    real = np.arange(p.points.shape[2]) < p.counts[..., None]
    points = [x[mask] for x, mask in zip(p.points, real, strict=True)]
    scenes = cm.Scenes.from_points(points, [np.nonzero(mask)[0] for mask in real], EXTENT)
    model = cm.Constellation.create(
        range(parts), p.mean, p.cov, [PRESENCE] * parts, [p.clutter] * parts
    )
    return model, scenes


def timed(run: Callable[[], Any], repeats: int = 7) -> tuple[Any, float, float]:
    """The result, the best time and the first call's time."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return result, min(times[1:]), times[0]


def race(library: ctypes.CDLL, p: Problem) -> str:
    model, scenes = as_product(p)
    result, own, first = timed(lambda: model.log_ratio(scenes, method="exact"))
    em_step = timed(lambda: cm.m_step(model, cm.e_step(model, scenes, "exact")))[1]
    expected, c_loop, _ = timed(c_peer(library, p))
    plain = "-"
    if (p.points.shape[2] + 1) ** len(p.mean) < 2e6:
        some = max(2, len(scenes) // 20)
        plain = f"{timed(plain_jax(p, some), 2)[1] * len(scenes) / some / own:.0f}"
    rate, error = (p.counts + 1.0).prod(1).sum() / own, np.abs(result - expected).max()
    ratios = f"{c_loop / own:.1f} | {plain} | {em_step / own:.1f}"
    return f"{rate:.1e} | {ratios} | {first:.1f} | {error:.0e}"


def race_pruned(library: ctypes.CDLL, p: Problem) -> str:
    """The loop's cut-off is 1e-8, and the error is measured against one of 1e-12."""
    model, scenes = as_product(p)
    result, own, first = timed(lambda: model.log_ratio(scenes, method="pruned"))
    c_loop = timed(c_peer(library, p, np.log(1e-8)))[1]
    error = np.abs(result - c_peer(library, p, np.log(1e-12))()).max()
    return f"{1e3 * own / len(scenes):.2f} | {c_loop / own:.2f} | {first:.1f} | {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--memory", action="store_true", help="measure 1e10 hypotheses instead")
    parser.add_argument("--pruned", action="store_true", help="race pruned search instead")
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    if arguments.memory:
        import resource

        model, scenes = as_product(problem(rng, 6, 20, 117, False))
        for name, run in (
            ("log_ratio", lambda s: model.log_ratio(s, "exact")),
            ("infer", lambda s: model.infer(s, "exact")),
            ("e_step", lambda s: cm.e_step(model, s, "exact")),
        ):
            seconds = timed(lambda run=run: run(scenes), 1)[1]
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print(f"{name}: {seconds:.1f} s, peak memory so far {peak:.2f} GB")
        return
    library = build_c_loop()
    columns = "hypotheses/s | x C | x plain JAX | EM step / log_ratio"
    cases, run = (PRUNED_CASES, race_pruned) if arguments.pruned else (CASES, race)
    columns = "ms a scene | x C" if arguments.pruned else columns
    print(f"| parts | candidates | scenes | {columns} | first call, s | error |")
    for parts, candidates, scenes, ragged in cases:
        row = run(library, problem(rng, parts, candidates, scenes, ragged))
        print(f"| {parts} | {'Poisson ' * ragged}{candidates} | {scenes} | {row} |", flush=True)


if __name__ == "__main__":
    main()
