"""The scale-invariant model of Fergus, Perona and Zisserman (2003)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from cmodel_jax.methods.kinds import kinds
from cmodel_jax.methods.posed.examples import Examples, gather
from cmodel_jax.methods.posed.recipe import DIMENSIONS, MAX_SIDE, REGIONS, STEPS, Recipe, Trained
from cmodel_jax.methods.posed.training import Grower
from cmodel_jax.model.posed import PosedShape
from cmodel_jax.model.presence import IndependentPresence
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.regions import Summed
from cmodel_jax.vision.images import Source

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

MAX_PARTS = 16

_LANDMARK_PRESENCE = 0.8


def learn(
    images: Sequence[Source],
    background: Sequence[Source],
    *,
    seed: int = 0,
    priors: "Priors | None" = None,
    parts: int = 8,
    components: int = 1,
    regions: int = REGIONS,
    dimensions: int = DIMENSIONS,
    oriented: bool = False,
    max_side: int = MAX_SIDE,
    steps: int = STEPS,
) -> Recognizer:
    """Kadir-Brady regions, under a joint Gaussian of their places and scales. Any may be missing.

    Parameters
    ----------
    regions : the most that are kept in an image
    dimensions : of the PCA
    oriented : whether regions have an angle too, which makes the model invariant to rotation
    max_side : images with a longer side shrink to this, here and in detection
    steps : of gradient descent on the error of classification, after EM; 0 leaves EM's model
    """
    recipe = Recipe("scale-invariant", steps, priors, np.random.default_rng(seed))
    recipe.check(parts, MAX_PARTS)
    settings = regions, dimensions, oriented, max_side
    examples = gather(images, background, ("kadir-brady",), recipe.rng, *settings)

    def trials(own: Examples) -> list[Trained]:
        return [recipe.train(joint_from(Grower(own, recipe.rng).star([0], parts)), own)]

    return recipe.recognizer(
        examples, kinds(images, background, components, seed), trials, max_side
    )


def joint_from(star: Summed) -> Summed:
    """The landmark takes a share of the variance that the leaves have in common."""
    shape: Any = star.model.shape
    own = np.min(shape.variance[1:], 0) / 3
    cov = np.diag(np.maximum(shape.variance - own, own).ravel())
    presence = jnp.asarray(star.model.presence.marginals()).at[0].set(_LANDMARK_PRESENCE)
    joint = PosedShape(shape.mean, cov, shape.nominal)
    return replace(
        star, model=replace(star.model, shape=joint, presence=IndependentPresence(presence))
    )
