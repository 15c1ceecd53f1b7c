"""Starting models for EM, drawn from the data."""

from typing import Any, Literal, NamedTuple, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy.spatial import KDTree

from cmodel_jax.errors import require
from cmodel_jax.inference.plan import MAX_PARTS
from cmodel_jax.model.attributes import GaussianAttributes
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data
from cmodel_jax.model.overdispersed import OverdispersedClutter
from cmodel_jax.model.presence import IndependentPresence, JointPresence, Presence
from cmodel_jax.model.shape import GaussianShape, Invariance, NormalShape
from cmodel_jax.model.star import StarShape
from cmodel_jax.ragged import pairs_of
from cmodel_jax.scenes import Scenes

Covariance = Literal["full", "diagonal", "star"]
ClutterKind = Literal["poisson", "overdispersed"]

_CLUTTERS: dict[str, type[PoissonClutter]] = {
    "poisson": PoissonClutter,
    "overdispersed": OverdispersedClutter,
}
_PRESENCE = 0.8
_MAX_OFFSETS = 200_000  # per part, in the search for offsets that recur
_MAX_ANCHORS = 64


class Family(NamedTuple):
    """The kind of model to fit."""

    part_types: tuple[int, ...]
    type_names: tuple[str, ...] | None = None
    invariance: Invariance = "translation"
    presence: Literal["independent", "joint"] = "independent"
    covariance: Covariance = "full"
    clutter: ClutterKind = "poisson"

    def start(self, mean: Float[Array, "F D"], cov: Array, data: Data) -> Constellation:
        """A model with this shape, whose other components say no more than the data's totals."""
        require(self.presence in ("independent", "joint"), "presence is 'independent' or 'joint'")
        require(self.clutter in _CLUTTERS, "clutter is 'poisson' or 'overdispersed'")
        types, clutter = np.array(self.part_types), _CLUTTERS[self.clutter].of_all_points(data)
        counts = jnp.maximum(clutter.counts.at[types].add(-_PRESENCE), clutter.counts / 4)
        presence: Presence = IndependentPresence(jnp.full(len(types), _PRESENCE))
        if self.presence == "joint":
            require(
                len(types) <= MAX_PARTS, f"a joint presence table takes up to {MAX_PARTS} parts"
            )
            presence = JointPresence(jnp.exp(presence.log_table()).reshape((2,) * len(types)))
        return Constellation(
            self.part_types,
            self.shape(mean, cov),
            presence,
            eqx.tree_at(lambda c: c.counts, clutter, counts),
            GaussianAttributes.of_types(data, types) if data.attributes.shape[1] else None,
            self.type_names,
        )

    def parameter_count(self, scenes: Scenes) -> int:
        """Of the shape, the presence and the parts' attributes."""
        parts = len(self.part_types)
        means = (parts - (self.invariance == "translation")) * scenes.dims
        spreads = means * (means + 1) // 2 if self.covariance == "full" else means
        presence = 2**parts - 1 if self.presence == "joint" else parts
        return means + spreads + presence + 2 * parts * scenes.attributes.shape[1]

    def shape(self, mean: Any, cov: Any) -> NormalShape:
        """This family's kind of shape, from a full covariance. A star's landmark is part 0."""
        kinds = get_args(Covariance)
        require(self.covariance in kinds, f"covariance is {self.covariance!r}, not one of {kinds}")
        if self.covariance == "star":
            require(self.invariance == "translation", "a star is translation invariant")
            variance = cov.diagonal().reshape(mean.shape)
            return StarShape(mean, variance + variance[0])
        return GaussianShape(
            mean, cov if self.covariance == "full" else cov.diagonal(), self.invariance
        )


def is_auto(part_types: Any) -> bool:
    return isinstance(part_types, str) and part_types == "auto"


def seed_of(key: PRNGKeyArray | None) -> np.ndarray:
    """For NumPy's generator. Without a key, it is that of seed 0."""
    return np.asarray(jax.random.bits(jax.random.key(0) if key is None else key, (4,), "uint32"))


def spread(scenes: Scenes) -> float:
    """How far points typically lie from each other's mean, along one axis."""
    centred = scenes.centred
    within = np.sqrt((centred**2).sum() / max(centred.size, 1))
    side = np.exp(np.log(scenes.extent).mean())
    return float(within if within > 1e-9 * side else side / 4)


def draw_shapes(
    scenes: Scenes, family: Family, count: int, rng: np.random.Generator
) -> tuple[Float[np.ndarray, "count F D"], Float[np.ndarray, "count F*D F*D"]]:
    """Means and covariances to start from.

    Half are tight, around the points of one scene whose offsets recur most in the others. They find
    a rigid object in dense clutter. The rest are broad, around random points, as the thesis has it.
    """
    types, relative = family.part_types, family.invariance == "translation"
    width = spread(scenes)
    fullness = (scenes.counts(scenes.n_types)[:, types] > 0).sum(1)
    seeds = rng.permutation(len(scenes))
    seeds = seeds[np.argsort(-fullness[seeds], kind="stable")]
    trees: dict[int, list[KDTree]] = {}
    means, variances = [], []
    for i in range(count):
        scene = scenes[int(seeds[i % len(seeds)])]
        centre = scene.points.mean(0) if len(scene.points) else scenes.points.mean(0)
        anchors, anchor = np.zeros((1, scenes.dims)), i // 2 % len(types) if relative else -1
        mean = centre + width * rng.normal(size=(len(types), scenes.dims))
        std = np.full(len(types), width)
        if relative:
            anchors = rng.permutation(scene.points[scene.types == types[anchor]])[:_MAX_ANCHORS]
        if i % 2 == 0 and len(anchors):
            if anchor not in trees:
                trees[anchor] = [
                    _offsets(scenes, types[anchor] if relative else None, t) for t in types
                ]
            options = [scene.points[scene.types == t] for t in types]
            mean, std = min(
                (
                    _recurring(a, anchor, options, trees[anchor], len(scenes), mean, std)
                    for a in anchors
                ),
                key=lambda shape: np.log(shape[1]).sum(),
            )
            std = np.clip(std, width / 1000, width)
        else:
            mean = centre + (mean - centre) / 2
            std *= rng.uniform(0.4, 1)
        means.append(mean - mean.mean(0) * relative)
        variances.append(np.diag(np.repeat(std**2, scenes.dims)))
    return np.array(means), np.array(variances)


def likely_offset(scenes: Scenes, anchor_type: int, part_type: int) -> tuple[np.ndarray, float]:
    """The most common offset between two types' points, and the radius within which it recurs."""
    tree = _offsets(scenes, anchor_type, part_type)
    if tree.n < 2:
        return np.zeros(scenes.dims), np.inf
    offsets = tree.data[:: 1 + tree.n // 200]
    radius = _radius(tree, offsets, len(scenes))
    return offsets[radius.argmin()], radius.min()


def _offsets(scenes: Scenes, anchor_type: int | None, part_type: int) -> KDTree:
    """Where points of a type lie from the anchors in their scene, or from the origin."""
    scene, points = scenes.scene_index, np.flatnonzero(scenes.types == part_type)
    if anchor_type is None:
        return KDTree(scenes.points[points[:_MAX_OFFSETS]])
    anchors = np.flatnonzero(scenes.types == anchor_type)
    anchor, point = pairs_of(scene[anchors], scene[points], _MAX_OFFSETS)
    anchors, points = anchors[anchor], points[point]
    return KDTree((scenes.points[points] - scenes.points[anchors])[points != anchors])


def _radius(tree: KDTree, offsets: np.ndarray, scenes: int) -> np.ndarray:
    """How far from each offset one must look to find it again in a fifth of the scenes."""
    return tree.query(offsets, [min(tree.n, int(np.clip(scenes // 5, 2, 50)))])[0][:, 0]


def _recurring(
    origin: np.ndarray,
    anchor: int,
    options: list[np.ndarray],
    trees: list[KDTree],
    scenes: int,
    mean: np.ndarray,
    std: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Give each part the free point whose offset from `origin` has the nearest like offsets."""
    mean, std = mean.copy(), std.copy()
    taken = [origin]
    for f, (points, tree) in enumerate(zip(options, trees, strict=True)):
        points = points[~(points[:, None] == np.array(taken)).all(2).any(1)]
        if f != anchor and len(points) and tree.n > 1:
            radius = _radius(tree, points - origin, scenes)
            mean[f], std[f] = points[radius.argmin()], max(radius.min(), std[f] / 1000)
            taken.append(mean[f])
    if anchor >= 0:
        mean[anchor], std[anchor] = origin, std.min()
    return mean, std
