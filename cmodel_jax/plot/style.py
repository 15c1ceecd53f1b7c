"""What all pictures have in common."""

from typing import Any

from matplotlib.axes import Axes

MARKERS = "osDv^<>p"


def part_style(part: int) -> dict[str, Any]:
    return {"marker": MARKERS[part % len(MARKERS)], "color": f"C{part}", "mec": "white", "ls": ""}


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot  # picks a backend, which the command line never needs

    return pyplot.subplots(layout="constrained")[1]
