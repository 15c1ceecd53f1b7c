"""Time each feature through Python and the command line, cold and warm, with its peak memory.

In Python, cold is the first call in a new process and warm the second. For a command, cold is a run
with an empty cache of compiled code and warm the next. Each cell is seconds, and peak GB. The
inputs are made here, and no setting was chosen on them.

`correlation` needs opencv-python-headless.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from timed import jobs, peers

MODES = "python-cold", "python-warm", "command-cold", "command-warm"
SIZES = "small", "usual", "large"
ONE_OPERATION = "import jax.numpy as jnp; (jnp.ones(3) + 1).block_until_ready()"
CMODEL = "-m", "cmodel_jax"


def run(*arguments: Any, cache: Path | None = None) -> tuple[float, float, str]:
    """Seconds, peak GB and the output of Python with these arguments."""
    environment = {k: v for k, v in os.environ.items() if not ("JAX" in k and "CACHE" in k)}
    environment |= {"JAX_COMPILATION_CACHE_DIR": str(cache)} if cache else {}
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20, output


def child(root: Path, name: str, size: int, calls: int) -> None:
    """A child's peak memory starts at its parent's, so the parent loads and makes nothing."""
    ready, seconds = jobs.JOBS[name].prepare(root, size), []
    for _ in range(calls):
        start = time.perf_counter()
        ready.call()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "command": ready.command}, default=str))


def in_child(root: Path, name: str, size: int, calls: int) -> tuple[dict[str, Any], float]:
    _, peak, output = run(__file__, "--inputs", root, "--child", name, size, calls)
    return json.loads(output), peak


def row(root: Path, name: str, size: int, modes: list[str]) -> str:
    cells, cache = {}, root / "cache"
    command = in_child(root, name, size, 0)[0]["command"]
    modes = modes if command else MODES[:2]
    if calls := 2 if MODES[1] in modes else int(MODES[0] in modes):
        result, peak = in_child(root, name, size, calls)
        cells |= {m: (each, peak) for m, each in zip(MODES, result["seconds"], strict=False)}
    if command and (runs := 2 if MODES[3] in modes else int(MODES[2] in modes)):
        shutil.rmtree(cache, ignore_errors=True)
        for mode in MODES[2 : 2 + runs]:
            shutil.rmtree(root / "output", ignore_errors=True)
            cells[mode] = run(*CMODEL, *command, cache=cache)[:2]
    shown = ("{:.3g} ({:.1f})".format(*cells[mode]) if mode in cells else "-" for mode in MODES)
    return f"| {name} | {size:,} {jobs.JOBS[name].unit} | {' | '.join(shown)} |"


def start(root: Path) -> None:
    """The best of five, in turns."""
    detects = (in_child(root, f"detect-{method}", 1, 0)[0]["command"] for method in jobs.OPTIONS)
    ways = ("-c", ONE_OPERATION), (*CMODEL, "--help"), *((*CMODEL, *own) for own in detects)
    turns = [[run(*way, cache=root / "cache")[0] for way in ways] for _ in range(6)]
    jax, helped, *detected = map(min, zip(*turns[1:], strict=True))
    print(f"Python and one JAX operation {jax:.2f} s; cmodel --help {helped:.2f} s")
    for method, own in zip(jobs.OPTIONS, detected, strict=True):
        print(f"a second detect by {method} {own:.2f} s, or {own / jax:.1f} times the first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*jobs.JOBS, "start", "correlation"]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--sizes", nargs="+", choices=SIZES, default=SIZES, help="large is 10 x usual"
    )
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="for commands")
    parser.add_argument("--inputs", type=Path, help="a folder that keeps the inputs for next time")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, *numbers = arguments.child
        return child(arguments.inputs, name, *map(int, numbers))
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.inputs or Path(temporary)
        root.mkdir(exist_ok=True)
        print(f"| feature | input | {' | '.join(MODES)} |", flush=True)
        for name in filter(jobs.JOBS.get, arguments.only):
            job = jobs.JOBS[name]
            every = dict(zip(SIZES, (job.small, job.usual, 10 * job.usual), strict=True))
            for size in dict.fromkeys(every[own] for own in arguments.sizes):
                print(row(root, name, size, arguments.modes), flush=True)
        if "start" in arguments.only:
            start(root)
    if "correlation" in arguments.only:
        peers.correlation()


if __name__ == "__main__":
    main()
