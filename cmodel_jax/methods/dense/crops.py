"""If someone has cut the images tightly about the object, their borders are its box.

Agreement between the images would leave out whatever varies, such as the roof of a car.
"""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from cmodel_jax.methods.dense.growth import Grown
from cmodel_jax.methods.dense.refinement import Example

# As shares of a crop's sides: how far its centre and its size may stray, and what agreement fills.
_STRAY, _FILLED = np.array([[0.15], [0.3]]), 0.72
_USUAL = 0.85  # of the images


def boxed_as_cropped(grown: Grown, examples: Sequence[Example]) -> Grown:
    """The view, with its centre and box moved if these finds of it lie alike in their images."""
    if not examples:
        return grown
    cell = examples[0][0].features.cell
    frames = np.array(
        [
            np.array([(image.shape / 2 - centre) * (1, -1 if flip else 1), image.shape]) * zoom
            for image, (_, _, (zoom, centre, flip), _) in examples
        ]
    )
    shift, sides = usual = np.median(frames, 0) / cell
    is_usual = (np.abs(frames / cell - usual) < _STRAY * sides).all((1, 2))
    agreeing = np.asarray(grown.view.extent) + grown.view.appearance[0].filters.shape[1] - 1
    filled = (agreeing / sides)[sides.argmax()]

    if is_usual.mean() < _USUAL or filled < _FILLED:
        return grown
    mean = grown.view.shape.mean
    moved = mean.at[1:].add(-shift.astype(mean.dtype)), jnp.asarray(sides, mean.dtype)
    view = eqx.tree_at(lambda view: (view.shape.mean, view.extent), grown.view, moved)
    return Grown(view, {i: place.moved(shift * cell) for i, place in grown.places.items()})
