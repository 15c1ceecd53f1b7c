"""Rerun the experiments of Weber's thesis, and write its numbers beside ours, with figures."""

import argparse
import functools
import inspect
import time
from pathlib import Path

from experiments import images, synthetic
from matplotlib.figure import Figure

import cmodel_jax as cm

ON_POINTS = {
    "local-maxima": synthetic.local_maxima,
    "overfitting": synthetic.overfitting,
    "likelihood": synthetic.likelihood_and_error,
}
ON_IMAGES = {
    "e-opt": images.predicted_error,
    "parts-hard": images.parts_hard,
    "parts-soft": images.parts_soft,
    "letter": images.letter,
    "occlusion": images.occlusion,
    "scales": images.several_scales,
    "views": images.views,
    "mixtures": images.mixtures,
    "soft": images.soft_detection,
}
LEGEND = "A pair such as 2% / 6% is the equal error rate in training and in test."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the photographs; without them, only points")
    parser.add_argument("--output", "-o", type=Path, required=True, help="a folder")
    parser.add_argument("--only", nargs="+", choices=[*ON_POINTS, *ON_IMAGES])
    arguments = parser.parse_args()
    names = arguments.only or [*ON_POINTS, *(ON_IMAGES if arguments.data else ())]
    if not arguments.data and ON_IMAGES.keys() & names:
        parser.error("experiments on images need --data")
    arguments.output.mkdir(parents=True, exist_ok=True)
    text = f"# The thesis's experiments\n\n{LEGEND}\n"
    for name in names:
        experiment, start = (ON_POINTS | ON_IMAGES)[name], time.perf_counter()
        figure = Figure((12, 6), layout="constrained")
        run = (
            functools.partial(experiment, data=arguments.data) if name in ON_IMAGES else experiment
        )
        rows = "".join(f"| {' | '.join(row)} |\n" for row in run(figure))
        cm.plot.save(figure, arguments.output / f"{name}.png")
        text += f"\n## {name}\n\n{inspect.getdoc(experiment)}\n\n"
        text += "| | the thesis | ours |\n|---|---|---|\n"
        text += f"{rows}\n![{name}]({name}.png)\n"
        (arguments.output / "table.md").write_text(text)
        print(f"{name}, {time.perf_counter() - start:.0f} s\n{rows}", flush=True)


if __name__ == "__main__":
    main()
