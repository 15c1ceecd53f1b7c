"""The generative process, run forwards (section 3.2.3 of the thesis)."""

from typing import TYPE_CHECKING

import jax
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from cmodel_jax.inference.plan import round_up
from cmodel_jax.model.component import as_floats
from cmodel_jax.ragged import ranks
from cmodel_jax.scenes import Scenes

if TYPE_CHECKING:
    from cmodel_jax.model.constellation import Constellation


def sample_scenes(
    model: "Constellation",
    key: PRNGKeyArray,
    extent: np.ndarray,
    origin: np.ndarray,
    with_object: np.ndarray,
) -> tuple[Scenes, Int[np.ndarray, "I F"]]:
    """Draw one scene per row of `extent`, and its true hypothesis."""
    clutter_key, object_key, attribute_key, order_key = jax.random.split(key, 4)
    n = len(extent)

    count_key, place_key = jax.random.split(clutter_key)
    counts = np.asarray(model.clutter.sample_counts(count_key, as_floats(np.log(extent).sum(1))))
    clutter_scene, clutter_type = np.divmod(
        np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1]
    )
    places = model.clutter.sample_places(place_key, _padded(clutter_type), extent.shape[1])
    clutter = np.asarray(places)[: len(clutter_type)] * extent[clutter_scene]

    # Objects are drawn about position zero, so that float32 keeps their digits.
    keys = jax.random.split(object_key, round_up(n, 16))
    poses = np.arange(extent.shape[1]) >= (2 if model.is_posed else np.inf)
    low, span = (as_floats(np.resize(a * poses, (len(keys), len(poses)))) for a in (origin, extent))
    present, x, place = (np.asarray(draw)[:n] for draw in _sample_objects(model, keys, low, span))
    x = x.astype(float) + (model.shape.origin or 0)
    if model.shape.invariance == "translation":
        x += ((origin + place * extent) * ~poses)[:, None]
    object_scene, object_part = np.nonzero(present & with_object[:, None])

    scene = np.concatenate([clutter_scene, object_scene])
    part = np.concatenate([np.full(len(clutter), -1), object_part])
    types = np.concatenate([clutter_type, np.array(model.part_types)[object_part]])
    points = np.concatenate([clutter + origin[clutter_scene], x[object_scene, object_part]])

    # Shuffling each scene makes all hypotheses equally likely.
    noise = np.asarray(jax.random.bits(order_key, _padded(scene).shape))
    order = np.lexsort((noise[: len(scene)], scene))
    scene, part, types, points = scene[order], part[order], types[order], points[order]
    sizes = np.bincount(scene, minlength=n)
    truth = np.full(present.shape, -1)
    truth[scene[part >= 0], part[part >= 0]] = ranks(sizes)[part >= 0]

    attributes = np.zeros((len(scene), 0))
    if model.attributes is not None:
        drawn = model.attributes.sample(attribute_key, _padded(types), _padded(part))
        attributes = np.asarray(drawn, float)[: len(scene)]
    return Scenes(points, types, attributes, sizes, extent, origin, model.type_names), truth


def _padded(numbers: np.ndarray) -> Array:
    """To a size that recurs, so that little is compiled."""
    return jax.device_put(np.pad(numbers, (0, round_up(len(numbers), 1024, 1) - len(numbers))))


@jax.jit
def _sample_objects(
    model: "Constellation", keys: PRNGKeyArray, low: Array, span: Array
) -> tuple[Array, Array, Array]:
    def one(key: PRNGKeyArray, low: Array, span: Array) -> tuple[Array, Array, Array]:
        presence_key, shape_key, place_key = jax.random.split(key, 3)
        present, place = (
            model.presence.sample(presence_key),
            jax.random.uniform(place_key, low.shape),
        )
        if model.shape.invariance == "none":
            return present, model.shape.sample(shape_key), place
        return present, model.shape.place(shape_key, present, low + place * span), place

    return jax.vmap(one)(keys, low, span)
