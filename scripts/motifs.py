"""Measure motifs on simulated spikes and molecules: accuracy, growth of time, and false alarms."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import cmodel_jax as cm
from cmodel_jax.datasets import Simulated, complexes, spike_sequences

SPIKE_WINDOW, MOLECULE_WINDOW, ROTATIONS = 0.2, 80.0, 1000


def learned(data: Simulated, window: float, **options: Any) -> tuple[dict, str]:
    start = time.perf_counter()
    model = cm.fit(data.scenes.windows(window), "auto", **options).model
    middle = time.perf_counter()
    table = model.find(data.scenes)
    recall, precision = cm.metrics.recall_and_precision(table, data.instances)
    is_right = sorted(model.part_types[0]) == sorted(data.part_types)
    line = (
        f"recall {recall:.1%}, precision {precision:.1%}, {'right' if is_right else 'wrong'} types,"
        f" {middle - start:.1f} s to fit and {time.perf_counter() - middle:.1f} s to find"
    )
    return table, line


def spikes(seed: int) -> Iterator[str]:
    yield learned(spike_sequences(seed), SPIKE_WINDOW)[1]


def molecules(seed: int) -> Iterator[str]:
    yield learned(complexes(seed), MOLECULE_WINDOW, rotations=ROTATIONS)[1]


def harder(seed: int) -> Iterator[str]:
    for options in {"bursts": 0.5}, {"seconds": 200}, {"parts": 5}:
        yield f"{options}: {learned(spike_sequences(seed, **options), SPIKE_WINDOW)[1]}"
    options = {"parts": 20, "span": 0.5, "jitter": 0.01, "presence": 0.6}
    yield f"{options}: {learned(spike_sequences(seed, **options), 1.0)[1]}"
    for options in {"extent": (1000,) * 3}, {"parts": 5, "types": 5}, {"types": 1}:
        data = complexes(seed, **options)
        yield f"{options}: {learned(data, MOLECULE_WINDOW, rotations=ROTATIONS)[1]}"
    data = complexes(seed, extent=(10_000, 10_000))
    yield f"in a plane: {learned(data, MOLECULE_WINDOW, rotations=36)[1]}"


def growth(seed: int) -> Iterator[str]:
    """At one density. Each size runs twice, so that the second has nothing to compile."""
    for k in 1, 10:
        data = spike_sequences(seed, spikes=100_000 * k, instances=300 * k, seconds=1000 * k)
        extent = 2000 * k, 2000, 1000
        field = complexes(seed, points=100_000 * k, instances=300 * k, extent=extent)
        for run in "first", "second":
            yield f"spikes x {k}, {run}: {learned(data, SPIKE_WINDOW)[1]}"
            line = learned(field, MOLECULE_WINDOW, rotations=ROTATIONS)[1]
            yield f"molecules x {k}, {run}: {line}"


def hours(seed: int) -> Iterator[str]:
    """Eleven hours with a jitter of 1 ms. Errors are of the centre, against the true one."""
    data = spike_sequences(seed, spikes=1_000_000, instances=3300, seconds=39_600, jitter=0.001)
    table, line = learned(data, SPIKE_WINDOW)
    centres = data.centres[:, 0]
    errors = np.abs(table["x0"] - centres[:, None]).min(1)
    yield line
    for hour in 0, 10:
        own = errors[centres // 3600 == hour]
        found, median = np.mean(own < 0.002), 1e3 * np.median(own)
        yield f"hour {hour}: {found:.1%} within 2 ms, median error {median:.3f} ms"


def bursts(seed: int) -> Iterator[str]:
    """Half of the spikes are in bursts. With instances, the answer should be yes."""
    for width, instances, runs in (0.03, 0, 50), (0.005, 0, 50), (0.03, 300, 10), (0.03, 50, 10):
        start, found = time.perf_counter(), 0
        for run in range(runs):
            options = {"bursts": 0.5, "burst_width": width, "instances": instances}
            data = spike_sequences(1000 * (seed + 1) + run, **options)
            found += cm.against_chance(data.scenes.windows(SPIKE_WINDOW)).found
        seconds = (time.perf_counter() - start) / runs
        yield f"{options}: a motif in {found} of {runs} runs, of {seconds:.1f} s each"


TRIALS = {f.__name__: f for f in (spikes, molecules, harder, growth, hours, bursts)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    arguments = parser.parse_args()
    for name in arguments.trials:
        for seed in arguments.seeds:
            for line in TRIALS[name](seed):
                print(f"{name}, seed {seed}: {line}", flush=True)


if __name__ == "__main__":
    main()
