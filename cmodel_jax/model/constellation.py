"""The constellation model: components composed into one sum over hypotheses."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from cmodel_jax import storage
from cmodel_jax.inference.exact import best_hypothesis, log_evidence
from cmodel_jax.inference.potentials import LOG_ZERO, Potentials, presence_patterns
from cmodel_jax.inference.xla import is_traced, wide_jit
from cmodel_jax.model.attributes import Attributes, GaussianAttributes
from cmodel_jax.model.clutter import Clutter, PoissonClutter
from cmodel_jax.model.component import Component, as_floats, require
from cmodel_jax.model.data import Data, Layout, PlannedScenes, lay_out, pack
from cmodel_jax.model.presence import IndependentPresence, JointPresence, Presence
from cmodel_jax.model.sampling import sample_scenes
from cmodel_jax.model.shape import GaussianShape, Invariance, Shape
from cmodel_jax.scenes import Scenes, encode_types, per_scene


class Posterior(NamedTuple):
    """What `Constellation.infer` finds, given that the object is there."""

    log_ratio: Float[np.ndarray, "I"]
    marginals: list[Float[np.ndarray, "F n"]]  # the probability that part f is point j
    best: Int[np.ndarray, "I F"]  # each part's point in the best hypothesis, or -1
    positions: Float[np.ndarray, "I F D"]  # of that point, or where the missing part is expected


class Constellation(eqx.Module):
    """An object as parts in a flexible arrangement, among clutter.

    `part_types` gives each part's type as a number, or as one of `type_names`. Names are matched
    to those of the scenes. Points of a type that the model does not have are ignored.
    """

    part_types: tuple[int, ...] = eqx.field(static=True)
    shape: Shape
    presence: Presence
    clutter: Clutter
    attributes: Attributes | None
    type_names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        part_types: Any,
        shape: Shape,
        presence: Presence,
        clutter: Clutter,
        attributes: Attributes | None = None,
        type_names: Sequence[str] | None = None,
    ) -> None:
        self.part_types, self.type_names = number_parts(part_types, type_names)
        self.shape, self.presence = shape, presence
        self.clutter, self.attributes = clutter, attributes

    def __check_init__(self) -> None:
        parts, types = len(self.part_types), self.clutter.n_types
        sizes = {}
        if isinstance(self.shape, GaussianShape):
            sizes["mean"] = len(self.shape.mean)
        if isinstance(self.presence, IndependentPresence):
            sizes["presence"] = len(self.presence.probs)
        if isinstance(self.presence, JointPresence):
            sizes["the presence table"] = self.presence.table.ndim
        if isinstance(self.attributes, GaussianAttributes):
            sizes["attributes"] = len(self.attributes.part_mean)
            given = len(self.attributes.clutter_mean)
            require(given == types, f"attributes are for {given} types, but clutter for {types}")
        for name, size in sizes.items():
            require(size == parts, f"{name} is for {size} parts, but part_types lists {parts}")
        needed = len(self.type_names) if self.type_names else max(types, max(self.part_types) + 1)
        require(types == needed, f"clutter is given for {types} types, but there are {needed}")

    @classmethod
    def create(
        cls,
        part_types: Any,
        mean: Any,
        cov: Any,
        presence: Any,
        clutter: Any,
        invariance: Invariance = "translation",
        area: Any = None,
    ) -> "Constellation":
        """Build Weber's model from arrays, which may be traced.

        Parameters
        ----------
        part_types : (F,) numbers or names
        mean : (F, D)
        cov : (F*D, F*D) in the order of `mean.ravel()`, or its (F*D,) diagonal
        presence : (F,) independent probabilities, or a table of shape (2,)*F
        clutter : (T,) mean counts, in sorted order for names, or a dict from name to count
        invariance : "translation", or "none" for absolute positions
        area : the area that `clutter` is counted over; without it, each scene's own
        """
        names = None
        if isinstance(clutter, Mapping):
            require(all(isinstance(n, str) for n in clutter), "clutter's keys must be type names")
            names, clutter = list(clutter), list(clutter.values())
        presence = as_floats(presence)
        independent = presence.shape == (len(part_types),)
        require(
            independent or presence.shape == (2,) * len(part_types),
            f"presence has shape {presence.shape}, not (F,) or (2,)*F for F = {len(part_types)}",
        )
        return cls(
            part_types,
            GaussianShape(mean, cov, invariance),
            IndependentPresence(presence) if independent else JointPresence(presence),
            PoissonClutter(clutter, area),
            type_names=names,
        )

    def log_ratio(self, scenes: Scenes | PlannedScenes, method: str = "auto") -> Float[Array, "I"]:
        """log p(scene | object) - log p(scene | clutter). Differentiable in the parameters."""
        require(method in ("auto", "exact"), f"method is {method!r}, not 'auto' or 'exact'")
        return _log_ratio(self, self.plan(scenes))

    def log_prob(self, scenes: Scenes | PlannedScenes, method: str = "auto") -> Float[Array, "I"]:
        """log p(scene | object)."""
        return self.log_ratio(scenes, method) + _clutter_log_prob(self, self.plan(scenes))

    def counting_log_ratio(self, scenes: Scenes | PlannedScenes) -> Float[Array, "I"]:
        """The log ratio of the classifier that only counts the points of each type (4.2.2)."""
        return _counting_log_ratio(self, self.plan(scenes))

    def infer(self, scenes: Scenes) -> Posterior:
        """Find the parts in each scene. The results are NumPy arrays."""
        log_ratio, marginals = jax.device_get(_marginals(self, self.plan(scenes).data))
        return Posterior(
            log_ratio[: len(scenes)],
            [marginals[:, a : a + n] for a, n in zip(scenes.starts, scenes.sizes, strict=True)],
            *self.locate(scenes),
        )

    def locate(
        self, scenes: Scenes, layout: Layout | None = None
    ) -> tuple[Int[np.ndarray, "I F"], Float[np.ndarray, "I F D"]]:
        """Only the `best` and `positions` of `infer`."""
        data = self.plan(scenes, layout).data
        best, positions = (np.asarray(a)[: len(scenes)] for a in _locate(self, data))
        positions = positions.astype(float)
        if self.shape.invariance == "translation":
            positions += np.asarray(data.centres)[: len(scenes), None]
        positions += self.shape.origin or 0
        positions[best >= 0] = scenes.points[best[best >= 0]]
        return np.where(best >= 0, best - scenes.starts[:, None], -1), positions

    def sample(
        self, key: PRNGKeyArray, n: int, extent: Any, with_object: Any = True, origin: Any = 0.0
    ) -> tuple[Scenes, Int[np.ndarray, "I F"]]:
        """Draw `n` scenes, and the index of each part's point in them (-1 where it is missing).

        `with_object` is one flag or one per scene. Parts that fall outside the extent are kept.
        """
        dims = np.atleast_1d(extent).shape[-1]
        self._check_dims(dims)
        extent, origin = per_scene(extent, n, dims, "extent"), per_scene(origin, n, dims, "origin")
        require(np.isfinite(extent).all() and (extent > 0).all(), "extent must be positive")
        return sample_scenes(self, key, extent, origin, np.broadcast_to(with_object, n))

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    def plan(self, scenes: Scenes | PlannedScenes, layout: Layout | None = None) -> PlannedScenes:
        """Lay out the scenes' hypotheses for these part types. The scenes keep it for reuse.

        The result can stand in for the scenes. Those planned with one `layout` share compiled code.
        """
        if isinstance(scenes, PlannedScenes):
            same = scenes.part_types == self.part_types
            same &= scenes.data.counts.shape[-1] == self.clutter.n_types
            require(same, "these scenes were planned for a model with other types")
            return scenes
        self._check_dims(scenes.dims)
        dtype = jax.dtypes.canonicalize_dtype(float)
        origin = self.shape.origin
        key = (self.part_types, self.type_names, self.clutter.n_types, origin, dtype, layout)
        if key not in scenes.plans:
            own = self.renumber(scenes.measured_in(1, origin) if origin else scenes)
            layout = layout or lay_out([own], self.part_types)
            data = pack(own, self.part_types, self.clutter.n_types, layout)
            self._check_precision(data)
            with jax.ensure_compile_time_eval():
                data = jax.device_put(data)
            scenes.plans[key] = PlannedScenes(data, len(scenes), self.part_types)
        return scenes.plans[key]

    def renumber(self, scenes: Scenes) -> Scenes:
        """Give named types the numbers that they have in this model."""
        if scenes.type_names and not self.type_names:
            # Their numbers would depend on which names these scenes happen to hold.
            require(
                scenes.n_types == self.clutter.n_types,
                f"the model's {self.clutter.n_types} types are numbered, and cannot be matched to"
                f" the scenes' {scenes.type_names}: name the model's types too",
            )
        if not (self.type_names and scenes.type_names) or self.type_names == scenes.type_names:
            return scenes
        number = {name: t for t, name in enumerate(self.type_names)}
        require(
            number.keys() & set(scenes.type_names),
            f"the scenes' types {scenes.type_names} include none of the model's {self.type_names}",
        )
        numbers = np.array([number.setdefault(name, len(number)) for name in scenes.type_names])
        return replace(scenes, types=numbers[scenes.types], type_names=tuple(number))

    @property
    def components(self) -> tuple[Component, ...]:
        optional = () if self.attributes is None else (self.attributes,)
        return (self.shape, self.presence, self.clutter, *optional)

    def potentials(self, data: Data) -> Potentials:
        """The components' terms, in the form that `cmodel_jax.inference` sums."""
        parts = len(self.part_types)
        unary = jnp.broadcast_to(-self.clutter.log_intensity(data), (parts, len(data.points)))
        if self.attributes is not None:
            unary += self.attributes.log_part_density(data)
            unary -= self.attributes.log_clutter_density(data)
        patterns = self._pattern_terms(data)
        if self.shape.invariance == "translation":
            patterns -= data.log_area[:, None] * presence_patterns(parts).any(1)
        return Potentials(data.points, data.centres, unary, patterns, self.shape.geometry())

    def clutter_log_prob(self, data: Data) -> Float[Array, "I"]:
        """log p(scene | clutter) for each scene, padding included."""
        log_prob = self.clutter.log_prob(data)
        if self.attributes is None:
            return log_prob
        terms = self.attributes.log_clutter_density(data) * data.point_weight
        return log_prob + jax.ops.segment_sum(terms, data.scene, len(log_prob))

    def _pattern_terms(self, data: Data) -> Float[Array, "I 2**F"]:
        of_type = np.array(self.part_types)[:, None] == np.arange(self.clutter.n_types)
        taken = presence_patterns(len(of_type)).astype(int) @ of_type
        terms = self.presence.log_table() + self.clutter.log_count_terms(data, taken)
        return jnp.broadcast_to(terms, (len(data.counts), len(taken)))

    def _check_precision(self, data: Data) -> None:
        if isinstance(self.shape, GaussianShape) and not is_traced(self.shape.cov):
            rounding = np.finfo(data.points.dtype).eps * np.abs(data.points).max()
            if rounding > 0.02 * np.sqrt(np.diag(self.shape.cov).min()):
                message = "these scenes are too large for float32 to resolve so tight a shape"
                warnings.warn(f"{message}: turn on jax_enable_x64", RuntimeWarning, stacklevel=4)

    def _check_dims(self, dims: int) -> None:
        if isinstance(self.shape, GaussianShape):
            own = self.shape.mean.shape[-1]
            require(own == dims, f"the model is {own}-dimensional, the scenes {dims}-dimensional")


def number_parts(
    part_types: Any, type_names: Sequence[str] | None
) -> tuple[tuple[int, ...], tuple[str, ...] | None]:
    """Each part's type as a number, and the names that the numbers stand for, if any."""
    require(len(part_types) > 0, "a model needs at least one part")
    codes, used = encode_types(np.asarray(list(part_types)))
    names = used if type_names is None else tuple(type_names)
    if used and names:
        for name in used:
            require(name in names, f"part type {name!r} is not one of {names}")
        codes = np.array([names.index(name) for name in used])[codes]
    require(not names or codes.max() < len(names), f"part type {codes.max()} is not in {names}")
    return tuple(codes.tolist()), names


@wide_jit
def _log_ratio(model: Constellation, scenes: PlannedScenes) -> Array:
    return log_evidence(model.potentials(scenes.data), scenes.data.plan)[: scenes.n_scenes]


@jax.jit
def _clutter_log_prob(model: Constellation, scenes: PlannedScenes) -> Array:
    return model.clutter_log_prob(scenes.data)[: scenes.n_scenes]


@jax.jit
def _counting_log_ratio(model: Constellation, scenes: PlannedScenes) -> Array:
    """Equation 4.6: each present part brings the points left of its type, over their mean."""
    data, types = scenes.data, np.array(model.part_types)
    present = presence_patterns(len(types))
    earlier = present.astype(int) @ np.triu(types[:, None] == types, 1)
    left = data.counts[:, None, types] - earlier
    rates = jnp.exp(-model.clutter.log_intensity(data) - data.log_area[data.scene])
    totals = jnp.zeros_like(data.counts).at[data.scene, data.types].add(rates * data.point_weight)
    ways = left * (totals / jnp.maximum(data.counts, 1))[:, None, types]
    terms = jnp.where(left > 0, jnp.log(jnp.where(left > 0, ways, 1)), LOG_ZERO)
    log_weights = model._pattern_terms(data) + jnp.where(present, terms, 0).sum(2)
    return jax.nn.logsumexp(log_weights, 1)[: scenes.n_scenes]


@wide_jit
def _marginals(model: Constellation, data: Data) -> tuple[Array, Array]:
    potentials = model.potentials(data)
    log_ratio, pull_back = jax.vjp(
        lambda unary: log_evidence(replace(potentials, unary=unary), data.plan), potentials.unary
    )
    return log_ratio, pull_back(data.scene_weight)[0]


@wide_jit
def _locate(model: Constellation, data: Data) -> tuple[Array, Array]:
    potentials = model.potentials(data)
    best = best_hypothesis(potentials, data.plan)
    return best, jax.vmap(model.shape.expected_positions)(potentials.positions(best), best >= 0)
