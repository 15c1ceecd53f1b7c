"""Recipes that turn training images into a `Recognizer`."""

from typing import TYPE_CHECKING, Any

from cmodel_jax.methods import weber
from cmodel_jax.model.component import require
from cmodel_jax.recognizer import Recognizer
from cmodel_jax.vision.images import list_images

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

METHODS = {"weber": weber.learn}


def learn(
    images: Any,
    background: Any,
    *,
    method: str = "weber",
    parts: int | None = None,
    components: int = 1,
    seed: int = 0,
    priors: "Priors | None" = None,
    **options: Any,
) -> Recognizer:
    """Learn an object from images that show it somewhere, and images that do not.

    Parameters
    ----------
    images, background : a folder, a list of paths or a list of arrays
    parts : the number of parts; by default the method's own
    components : the number of constellations in the model, which must be 1
    seed : the same seed and images give the same model
    priors : `cm.bayes.Priors` for the constellation, in the pixels of the shrunk images
    options : the method's own; see `cmodel_jax.methods.weber.learn`
    """
    require(method in METHODS, f"there is no method {method!r}: choose from {', '.join(METHODS)}")
    require(components == 1, "mixtures are not supported: components must be 1")
    if parts is not None:
        options["parts"] = parts
    sources, background_sources = list_images(images), list_images(background)
    require(sources, "there are no images of the object")
    require(background_sources, "there are no background images")
    return METHODS[method](sources, background_sources, seed=seed, priors=priors, **options)
