"""Recipes that turn training images into a `Recognizer`."""

import importlib
import inspect
import warnings
from typing import TYPE_CHECKING, Any

from cmodel_jax.errors import NothingLearnedWarning, require
from cmodel_jax.inference.xla import make_room
from cmodel_jax.methods.outlines import with_outlines
from cmodel_jax.model.assignment import MAX_COMPONENTS
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.vision.images import list_images

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

# Modules here, each with a function `learn`.
METHODS = ("dense", "weber", "scale-invariant", "star")


def learn(
    images: Any,
    background: Any = None,
    *,
    method: str = "dense",
    parts: int | None = None,
    components: int | None = None,
    seed: int = 0,
    priors: "Priors | None" = None,
    **options: Any,
) -> Recognizer:
    """Learn an object from images that show it somewhere, or some of which do.

    The result's `report` says which do, and whether held-out images bear the model out.

    Parameters
    ----------
    images : a folder, a list of paths or a list of arrays
    background : likewise, images without the object. The method dense can do without
    parts, components : the parts of each constellation, and the number of constellations
    seed : the same seed and images give the same model
    priors : `cm.bayes.Priors` for the constellation, in the pixels of the shrunk images
    options : the method's own; see `learn` in its module, such as `cmodel_jax.methods.star`
    """
    require(method in METHODS, f"there is no method {method!r}: choose from {', '.join(METHODS)}")
    recipe = importlib.import_module(f"{__name__}.{method.replace('-', '_')}").learn
    options |= {"parts": parts, "components": components}
    options = {name: value for name, value in options.items() if value is not None}
    for name in options:
        known = name in inspect.signature(recipe).parameters
        require(known, f"the method {method} has no option {name!r}")
    fits = components is None or components in range(1, MAX_COMPONENTS + 1)
    require(fits, f"a model takes 1 to {MAX_COMPONENTS} components, not {components}")
    sources = list_images(images)
    require(sources, "there are no images of the object")
    background_sources = [] if background is None else list_images(background)
    require(background is None or background_sources, "there are no background images")
    make_room()
    recognizer = recipe(sources, background_sources, seed=seed, priors=priors, **options)
    if recognizer.report.learned is False:
        warnings.warn(recognizer.report.verdict, NothingLearnedWarning, stacklevel=2)
    return with_outlines(recognizer, [sources[i] for i in recognizer.report.members])
