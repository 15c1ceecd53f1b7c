"""All the GPU checks in one run: the conformance cases, the exact sum, an EM step and `learn`."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
from race import as_product, problem, timed

import cmodel_jax as cm
from cmodel_jax.methods import METHODS

CASES = [(4, 30, 2000), (5, 20, 1000), (6, 20, 100)]  # parts, candidates a type, scenes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allow-cpu", action="store_true", help="to try the script without a GPU")
    allow_cpu = parser.parse_args().allow_cpu
    # Before this process takes the card's memory.
    test = Path(__file__).parents[1] / "tests/model/test_conformance.py"
    probe = "import jax, sys; sys.exit(jax.default_backend() != 'gpu')"
    if not allow_cpu and subprocess.call([sys.executable, "-c", probe]):
        sys.exit('JAX sees no GPU: pip install "jax[cuda12]"')
    failed = subprocess.call([sys.executable, "-m", "pytest", "-q", test])
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")

    print("| parts | candidates | scenes | hypotheses/s | EM step, ms | first call, s |")
    for parts, candidates, count in CASES:
        model, scenes = as_product(
            problem(np.random.default_rng(0), parts, candidates, count, False)
        )
        _, seconds, first = timed(lambda m=model, s=scenes: m.log_ratio(s, "exact"), 3)
        step = timed(lambda m=model, s=scenes: cm.m_step(m, cm.e_step(m, s, "exact")), 3)[1]
        rate = count * (candidates + 1) ** parts / seconds
        print(f"| {parts} | {candidates} | {count} | {rate:.1e} | {1e3 * step:.1f} | {first:.1f} |")

    train, unseen = cm.datasets.faces_in_clutter()
    for method in METHODS:
        start = time.perf_counter()
        recognizer = cm.learn(train.images, train.background, method=method)
        seconds = time.perf_counter() - start
        curve = cm.metrics.roc(recognizer.score(unseen.images), recognizer.score(unseen.background))
        print(f"{method} on the demo's images: {seconds:.0f} s, error {curve.equal_error_rate:.1%}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
