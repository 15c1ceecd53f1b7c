"""The M-step of a mixture (section 8.3.2 of the thesis), under each component's priors."""

from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from cmodel_jax.errors import require
from cmodel_jax.inference.potentials import safe_log
from cmodel_jax.learning.expectation import MixtureStatistics
from cmodel_jax.learning.weak_priors import WEAK_PRIORS, GivenPriors, WeakPriors
from cmodel_jax.model.component import PSEUDO_COUNT, as_floats
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Scale
from cmodel_jax.model.mixture import Mixture, among_clutter_of
from cmodel_jax.model.presence import JointPresence
from cmodel_jax.scenes import Scenes

_LEAST = 1e-6  # of a proportion that is learned


class Proportions(NamedTuple):
    """A Dirichlet prior, as its concentration less 1. Without one, the values are held."""

    pseudo_counts: Array | None

    @classmethod
    def of(cls, name: str, prior: Any, count: int) -> "Proportions":
        if prior is None:
            return cls(jnp.full(count, PSEUDO_COUNT))
        if eqx.is_array(prior):
            return cls(None)
        family = "Beta" if name == "share" else "Dirichlet"
        require(type(prior).__name__ == family, f"the prior on {name} must be a {family}")
        is_beta = family == "Beta"
        given = as_floats(
            [prior.concentration1, prior.concentration0] if is_beta else prior.concentration
        )
        require(given.shape == (count,), f"the prior on {name} is not for {count} outcomes")
        return cls(given - 1)

    def log_prior(self, values: Array) -> Array | float:
        return 0.0 if self.pseudo_counts is None else (self.pseudo_counts * safe_log(values)).sum()

    def m_step(self, values: Array, counts: Array) -> Array:
        if self.pseudo_counts is None:
            return values
        counts = jnp.maximum(counts + self.pseudo_counts, _LEAST * counts.sum())
        return counts / counts.sum()


class MixturePriors(WeakPriors):
    """The priors on the clutter count once, and those on the rest once for each component."""

    each: tuple[WeakPriors, ...]
    weights: Proportions
    share: Proportions
    held: dict[str, Array]  # of the weights and the share
    anchor: Constellation  # its clutter, a constant, stands in where the real one must not count

    @classmethod
    def of(
        cls, model: Mixture, scenes: Scenes, priors: GivenPriors | None, learns_share: bool
    ) -> "MixturePriors":
        named = dict(priors.named) if priors else {}
        if not learns_share:
            named.setdefault("share", model.share)
        rest = priors and priors.replace(weights=None, share=None)
        each = tuple(rest.for_em(c, scenes) if rest else WEAK_PRIORS for c in model.components)
        held = {n: named[n] for n in ("weights", "share") if eqx.is_array(named.get(n))}
        replace(model, **held)  # checks them
        weights = Proportions.of("weights", named.get("weights"), len(each))
        share = Proportions.of("share", named.get("share"), 2)
        return cls(each, weights, share, held, each[0].starts([model.components[0]])[0])

    def starts(self, models: list[Any]) -> list[Any]:
        columns = zip(*(model.components for model in models), strict=True)
        moved = [own.starts(list(column)) for own, column in zip(self.each, columns, strict=True)]
        return [
            replace(model, components=row, **self.held)
            for model, *row in zip(models, *moved, strict=True)
        ]

    def log_prior(self, model: Any, scale: Scale) -> Array:
        first, *others = model.components
        counted = first, *(among_clutter_of(other, self.anchor) for other in others)
        total = sum(own.log_prior(c, scale) for own, c in zip(self.each, counted, strict=True))
        share = self.share.log_prior(jnp.stack([model.share, 1 - model.share]))
        return as_floats(total + self.weights.log_prior(model.weights) + share)

    def m_step(self, model: Any, statistics: MixtureStatistics) -> Any:  # type: ignore[override]
        components, counts = [], []
        for priors, component, own in zip(
            self.each, model.components, statistics.each, strict=True
        ):
            count, patterns = own.scenes, own.patterns
            if self.share.pseudo_counts is not None and isinstance(
                component.presence, JointPresence
            ):
                # An object with no part cannot be told from no object, so it counts as none.
                assert patterns is not None
                count, patterns = count - patterns[0], patterns * (np.arange(len(patterns)) > 0)
            counts.append(count)
            own = replace(own, patterns=patterns, scale=statistics.scale)
            components.append(priors.m_step(component, own))
        objects = jnp.stack(counts)
        both = jnp.stack([objects.sum(), statistics.scenes - objects.sum()])
        share = self.share.m_step(model.share[None], both)[0]
        return Mixture(components, self.weights.m_step(model.weights, objects), share)

    def loose(self, model: Any) -> Any:
        arrays, builders = zip(
            *(own.loose(c) for own, c in zip(self.each, model.components, strict=True)), strict=True
        )

        def build(moved: Any) -> Mixture:
            components = [builder(own) for builder, own in zip(builders, moved, strict=True)]
            return replace(model, components=components)

        return arrays, build
