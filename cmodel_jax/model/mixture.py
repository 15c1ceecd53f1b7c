"""Several constellations among one clutter (chapter 8 of the thesis)."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from scipy.special import expit, logit, logsumexp, softmax

from cmodel_jax import storage
from cmodel_jax.errors import require
from cmodel_jax.inference.potentials import safe_log
from cmodel_jax.model import finding, queries
from cmodel_jax.model.assignment import Assignment, as_weights
from cmodel_jax.model.attributes import clutter_fields
from cmodel_jax.model.choice import Method
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.component import as_floats, concrete
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.planning import each_batch
from cmodel_jax.scenes import Scenes, per_scene


class Mixture(eqx.Module):
    """A `share` of the scenes holds an object, which is component k with probability `weights[k]`.

    Every component takes the first one's clutter; `merge` averages them instead. Parts of any
    component may use any of the types.
    """

    components: tuple[Constellation, ...]
    weights: Float[Array, "K"]
    share: Float[Array, ""]

    def __init__(
        self,
        components: Sequence[Constellation],
        weights: ArrayLike | None = None,
        share: ArrayLike = 1.0,
    ) -> None:
        check_alike(components)
        self.components = tuple(among_clutter_of(each, components[0]) for each in components)
        self.weights, self.share = as_weights(weights, len(components)), as_floats(share)
        require(self.share.ndim == 0, "share must be one number")
        if (known := concrete(self.share, "share")) is not None:
            require(0 < known <= 1, f"share must be above 0 and up to 1, not {known:g}")

    @classmethod
    def merge(cls, models: Sequence[Any], weights: ArrayLike | None = None) -> "Mixture":
        """From models or mixtures that were fitted apart, to the same types (experiment 5d).

        The clutter is the weighted mean of theirs. `cm.fit(scenes, init=mixture)` goes on from it.
        """
        mixtures = [model if isinstance(model, Mixture) else cls([model]) for model in models]
        models = [own for mixture in mixtures for own in mixture.components]
        check_alike(models)
        outer, first = as_weights(weights, len(mixtures)), models[0]
        weights = jnp.concatenate([w * m.weights for w, m in zip(outer, mixtures, strict=True)])
        sides = [_clutter_side(_in_area_of(model, first)) for model in models]

        def mean(*leaves: Any) -> Any:
            if not eqx.is_inexact_array(leaves[0]):
                return leaves[0]
            return leaves[0] + sum(
                w * (a - leaves[0]) for w, a in zip(weights, leaves, strict=True)
            )

        alike = len({jax.tree.structure(side) for side in sides}) == 1
        require(alike, "the models have different kinds of clutter")
        averaged = eqx.tree_at(_clutter_side, first, jax.tree.map(mean, *sides))
        return cls([averaged, *models[1:]], weights)

    def log_ratios(self, scenes: Any, method: Method = "auto") -> Float[Array, "I K"]:
        """Each component's `log_ratio`, for `Scenes` or batches of them."""
        return jnp.concatenate(
            [
                jnp.stack([each.log_ratio(batch, method) for each in self.tied().components], 1)
                for batch in each_batch(scenes)
            ]
        )

    def log_ratio(self, scenes: Any, method: Method = "auto") -> Float[Array, "I"]:
        """log p(scene | some object) - log p(scene | clutter), as in equation 8.10."""
        return jax.nn.logsumexp(self.log_ratios(scenes, method) + safe_log(self.weights), 1)

    def log_prob(self, scenes: Any, method: Method = "auto") -> Float[Array, "I"]:
        """log p(scene), where only `share` of the scenes hold an object."""

        def of(batch: Any) -> Array:
            terms = self.log_terms(self.log_ratios(batch, method))
            first = self.components[0]
            clutter = queries.clutter_log_prob(first, first.plan(batch, method))
            return jax.nn.logsumexp(terms, 1) + clutter

        return jnp.concatenate(list(map(of, each_batch(scenes))))

    def assign(self, scenes: Any, method: Method = "auto") -> Assignment:
        """Whether each scene holds an object, and of which component (equation 8.9)."""
        terms = np.asarray(self.log_ratios(scenes, method) + safe_log(self.weights), float)
        log_odds = logsumexp(terms, 1) + logit(float(self.share))
        return Assignment.of(expit(log_odds), softmax(terms, 1))

    def find(
        self, scenes: Scenes, threshold: float = 0.0, method: Method = "auto"
    ) -> dict[str, np.ndarray]:
        """As `Constellation.find`. A component with fewer parts has -1 for the rest."""
        return finding.find(self.components, np.asarray(self.weights), scenes, threshold, method)

    def sample(
        self, key: PRNGKeyArray, n: int, extent: Any, origin: Any = 0.0
    ) -> tuple[Scenes, Int[np.ndarray, "I"]]:
        """Draw `n` scenes, and the component in each, which is -1 where there is no object."""
        keys, count = jax.random.split(key, len(self.components) + 1), len(self.components)
        kind = np.asarray(jax.random.categorical(keys[-1], self.log_terms(0), shape=(n,)))
        dims = np.atleast_1d(extent).shape[-1]
        extent, origin = per_scene(extent, n, dims, "extent"), per_scene(origin, n, dims, "origin")
        rows = [np.flatnonzero(kind % count == k) for k in range(count)]
        drawn = [
            model.sample(key, len(own), extent[own], kind[own] < count, origin[own])[0]
            for model, key, own in zip(self.components, keys, rows, strict=False)
        ]
        order = np.argsort(np.concatenate(rows))
        return Scenes.concatenate(drawn)[order], np.where(kind < count, kind, -1)

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    def log_terms(self, log_ratios: Any) -> Float[Array, "*I K+1"]:
        """The log weight of each component in each scene, and then that of no object."""
        terms = log_ratios + safe_log(self.weights) + safe_log(self.share)
        return jnp.concatenate([terms, jnp.full_like(terms[..., :1], safe_log(1 - self.share))], -1)

    def tied(self) -> "Mixture":
        """After a change to the first component's clutter, such as a gradient step."""
        return replace(self)


def among_clutter_of(model: Constellation, other: Constellation) -> Constellation:
    return eqx.tree_at(_clutter_side, model, _clutter_side(other))


def _clutter_side(model: Constellation) -> tuple[Any, ...]:
    return model.clutter, *clutter_fields(model.attributes).values()


def _in_area_of(model: Any, other: Any) -> Constellation:
    """With its clutter counted over the other's area."""
    own, wanted = model.clutter, other.clutter
    if not all(isinstance(c, PoissonClutter) and c.log_area is not None for c in (own, wanted)):
        return model
    moved = own.counts * jnp.exp(wanted.log_area - own.log_area), wanted.log_area
    return eqx.tree_at(lambda m: (m.clutter.counts, m.clutter.log_area), model, moved)


def check_alike(models: Sequence[Constellation]) -> None:
    are_models = len(models) and all(isinstance(model, Constellation) for model in models)
    require(are_models, "a mixture is made of one or more Constellations")
    kinds = {(m.type_names, m.clutter.n_types, type(m.attributes)) for m in models}
    require(len(kinds) == 1, "a mixture's components must know the same types and attributes")
