"""The constellation model: components composed into one sum over hypotheses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from cmodel_jax import storage
from cmodel_jax.errors import require
from cmodel_jax.inference.potentials import Evidence, Potentials
from cmodel_jax.model import finding, planning, queries
from cmodel_jax.model.attributes import Attributes, GaussianAttributes
from cmodel_jax.model.choice import Method, choose_method
from cmodel_jax.model.clutter import Clutter, PoissonClutter
from cmodel_jax.model.component import Component, as_floats
from cmodel_jax.model.data import Data, Layout
from cmodel_jax.model.planning import AnyScenes, PlannedScenes
from cmodel_jax.model.posed import Posed
from cmodel_jax.model.presence import IndependentPresence, JointPresence, Presence
from cmodel_jax.model.queries import Posterior
from cmodel_jax.model.sampling import sample_scenes
from cmodel_jax.model.shape import GaussianShape, Invariance, NormalShape, Shape
from cmodel_jax.scenes import Scenes, encode_types, per_scene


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
        if isinstance(self.shape, NormalShape):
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

    def log_ratio(self, scenes: AnyScenes, method: Method = "auto") -> Float[Array, "I"]:
        """log p(scene | object) - log p(scene | clutter). Differentiable in the parameters.

        Parameters
        ----------
        scenes : `Scenes`, a plan of them, or any iterable of batches of them
        method : "exact", "pruned" or a `cm.Search`, "star", or "auto" for the fastest that is right
            to 0.01. Where none is, the result is an estimate and an `EstimateWarning` says so.
        """
        return queries.log_ratios(self, scenes, method, with_clutter=False)

    def log_prob(self, scenes: AnyScenes, method: Method = "auto") -> Float[Array, "I"]:
        """log p(scene | object)."""
        return queries.log_ratios(self, scenes, method, with_clutter=True)

    def evidence(self, scenes: AnyScenes, method: Method = "auto") -> Evidence:
        """`log_ratio`, with its bounds and, where it is an estimate, its standard error."""
        return queries.evidence(self, scenes, method)

    def counting_log_ratio(self, scenes: Scenes | PlannedScenes) -> Float[Array, "I"]:
        """The log ratio of the classifier that only counts the points of each type (4.2.2)."""
        return queries.counting_log_ratio(self, scenes)

    def infer(self, scenes: Scenes, method: Method = "auto") -> Posterior:
        """Find the parts in each scene. The results are NumPy arrays."""
        return queries.infer(self, scenes, method)

    def locate(
        self, scenes: Scenes, method: Method = "auto", layout: Layout | None = None
    ) -> tuple[Int[np.ndarray, "I F"], Float[np.ndarray, "I F D"]]:
        """`best` and `positions` as in `infer`, with no second look where search is in doubt."""
        return queries.locate(self, scenes, self.plan(scenes, method, layout))

    def find(
        self, scenes: Scenes, threshold: float = 0.0, method: Method = "auto"
    ) -> dict[str, np.ndarray]:
        """Any number of objects, as a table with a row for each, each scene's best first.

        The columns are `scene`, `score`, `component`, the centre `x0`, `x1`... and each part's
        point `part0`, `part1`... (-1 if missing). The score is log R of the scene without the
        points of better objects, and is above `threshold`. For windows, and for scenes far larger
        than the object, it is the log odds of an instance there, as in `Motifs.find`.
        """
        return finding.find([self], np.ones(1), scenes, threshold, method)

    def sample(
        self, key: PRNGKeyArray, n: int, extent: Any, with_object: Any = True, origin: Any = 0.0
    ) -> tuple[Scenes, Int[np.ndarray, "I F"]]:
        """Draw `n` scenes, and the index of each part's point in them (-1 where it is missing).

        `with_object` is one flag or one per scene. Parts that fall outside the extent are kept.
        """
        dims = np.atleast_1d(extent).shape[-1]
        self.check_dims(dims)
        extent, origin = per_scene(extent, n, dims, "extent"), per_scene(origin, n, dims, "origin")
        require(np.isfinite(extent).all() and (extent > 0).all(), "extent must be positive")
        return sample_scenes(self, key, extent, origin, np.broadcast_to(with_object, n))

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    def plan(
        self, scenes: Scenes | PlannedScenes, method: Method = "auto", layout: Layout | None = None
    ) -> PlannedScenes:
        """Settle the method, and lay out the scenes for it. The scenes keep that for reuse.

        The result can stand in for the scenes. Those given one `layout` share compiled code, and
        are summed exactly if it is one of tiles.
        """
        if isinstance(scenes, PlannedScenes):
            same = scenes.part_types == self.part_types
            same &= scenes.batches[0].counts.shape[-1] == self.clutter.n_types
            require(same, "these scenes were planned for a model with other types")
            return scenes
        tiled = layout and not layout.choices
        chosen = choose_method(self, scenes, "exact" if tiled else method, None, 1)
        return planning.plan(self, scenes, chosen, layout)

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

    @property
    def is_posed(self) -> bool:
        """Whether the coordinates after the first two are a log scale and an angle."""
        return isinstance(self.shape, Posed)

    @property
    def has_independent_parts(self) -> bool:
        """Whether no component needs a table of presence patterns."""
        is_poisson = type(self.clutter).log_count_terms is Clutter.log_count_terms
        return is_poisson and type(self.presence).log_terms is not Presence.log_terms

    def potentials(self, data: Data) -> Potentials:
        """The components' terms, in the form that `cmodel_jax.inference` sums."""
        parts = len(self.part_types)
        unary = jnp.broadcast_to(-self.clutter.log_intensity(data), (parts, len(data.points)))
        if self.attributes is not None:
            unary += self.attributes.log_part_density(data)
            unary -= self.attributes.log_clutter_density(data)
        presence, table = self.presence.log_terms(parts)
        tables = [
            t for t in (table, self.clutter.log_count_terms(data, self.part_types)) if t is not None
        ]
        patterns = jnp.broadcast_to(sum(tables), (len(data.counts), 2**parts)) if tables else None
        placement = -data.log_area * (self.shape.invariance == "translation")
        points, centres = data.points, data.centres
        if self.is_posed:  # only positions are centred
            poses = centres * (jnp.arange(centres.shape[1]) >= 2)
            points, centres = points + poses[data.scene], centres - poses
        geometry = self.shape.geometry()
        return Potentials(points, centres, unary, presence, placement, patterns, geometry)

    def clutter_log_prob(self, data: Data) -> Float[Array, "I"]:
        """log p(scene | clutter) for each scene, padding included."""
        log_prob = self.clutter.log_prob(data)
        if self.attributes is None:
            return log_prob
        terms = self.attributes.log_clutter_density(data) * data.point_weight
        return log_prob + jax.ops.segment_sum(terms, data.scene, len(log_prob))

    def check_dims(self, dims: int) -> None:
        if isinstance(self.shape, NormalShape):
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
