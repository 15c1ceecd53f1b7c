"""Coordinates from a clock or a grid of pixels, whose ticks would be a perfectly rigid motif."""

import numpy as np

from cmodel_jax.inference.local.field import Field

_TRIES = 10  # of the least gaps, since a few points may lie off the grid
_MULTIPLES, _SLACK, _AGREEING, _FEWEST = 5.5, 0.15, 0.9, 10


def dithered(field: Field, rng: np.random.Generator) -> Field:
    """Each point is spread over its tick, along the axes that have ticks."""
    ticks = [_tick(values, field.scene) for values in field.scenes.points.T]
    return field.moved(rng.uniform(-0.5, 0.5, field.points.shape) * ticks) if any(ticks) else field


def _tick(values: np.ndarray, scene: np.ndarray) -> float:
    """The step of which the short gaps within scenes are multiples, or 0."""
    gaps = np.diff(values[np.lexsort((values, scene))])[np.diff(scene) == 0]
    gaps = np.sort(gaps[gaps > 1e-14 * np.abs(values).max(initial=0)])
    for step in gaps[:_TRIES]:
        steps = gaps[: np.searchsorted(gaps, _MULTIPLES * step)] / step
        if len(steps) >= _FEWEST and np.mean(np.abs(steps - steps.round()) < _SLACK) > _AGREEING:
            return float(step)
    return 0.0
