"""Learn from each set's training photographs, and measure the error on its test photographs."""

import argparse
import time
from pathlib import Path

import numpy as np

import cmodel_jax as cm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds SET/train and SET/test")
    parser.add_argument("--sets", nargs="+", default=["faces", "cars-parked", "leaves"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    background = arguments.data / "background"
    for name in arguments.sets:
        for seed in arguments.seeds:
            start = time.perf_counter()
            recognizer = cm.learn(arguments.data / name / "train", background / "train", seed=seed)
            seconds = time.perf_counter() - start
            positive = recognizer.score(arguments.data / name / "test")
            negative = recognizer.score(background / "test")
            curve = cm.metrics.roc(positive, negative)
            print(
                f"{name}, seed {seed}: equal error rate {curve.equal_error_rate:.1%},"
                f" area {curve.auc:.3f}; at probability 0.5, {np.mean(positive <= 0):.1%} missed"
                f" and {np.mean(negative > 0):.1%} false alarms; learned in {seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
