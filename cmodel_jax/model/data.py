"""Scenes as device arrays, with the plan of their hypotheses."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from cmodel_jax.inference.plan import (
    Kernel,
    Plan,
    check_size,
    choose_kernels,
    make_plan,
    reserve,
    round_up,
)
from cmodel_jax.inference.scenewise import Choices, list_choices
from cmodel_jax.scenes import Scenes


class Scale(NamedTuple):
    """What weak priors know of the scenes as a whole, so that units do not matter."""

    least_variance: Float[Array, ""]  # at the limit of the points' precision
    attribute_mean: Float[Array, "A"]
    attribute_std: Float[Array, "A"]

    @classmethod
    def of(cls, scenes: Scenes) -> "Scale":
        centred = scenes.centred
        side = np.exp(np.log(scenes.extent).mean()) if len(scenes) else 1.0
        spread = (centred**2).sum() / max(centred.size, 1) or side**2
        values = scenes.attributes if len(centred) else np.zeros((1, scenes.attributes.shape[1]))
        mean, std = values.mean(0), values.std(0)
        fields = (
            (8 * np.finfo("f4").eps) ** 2 * spread,
            mean,
            np.where(std > 1e-5 * abs(mean), std, 1),
        )
        return cls(*(np.asarray(a, jax.dtypes.canonicalize_dtype(float)) for a in fields))  # type: ignore[arg-type]


class Data(eqx.Module):
    """What components see of the scenes. It is a pytree, so it can be an argument of `jax.jit`.

    Scenes and points are padded to sizes that recur. Their weights are 0 there and for unknown
    types, and in a mixture they are the responsibilities: multiply any sum by them.
    """

    points: Float[Array, "N D"]  # from the scene's centre
    places: Float[Array, "N D"]  # from the scene's origin, as fractions of its extent
    types: Int[Array, "N"]
    attributes: Float[Array, "N A"]
    scene: Int[Array, "N"]
    point_weight: Float[Array, "N"]
    centres: Float[Array, "I D"]
    counts: Float[Array, "I T"]
    log_area: Float[Array, "I"]
    scene_weight: Float[Array, "I"]
    scale: Scale
    plan: Plan | Choices


class Layout(NamedTuple):
    """The sizes of a `Data`. Those with one layout share compiled code, and can be stacked."""

    kernels: tuple[Kernel, ...]
    scenes: int
    points: int
    choices: int = 0  # for each part, if scenes are to be taken one at a time and not in tiles


def lay_out(
    sets: Sequence[Scenes],
    part_types: tuple[int, ...],
    previous: Layout | None = None,
    reuse: int | None = None,
) -> Layout:
    """A layout that holds any of the sets: `previous`, if that is large enough."""
    counts = [scenes.counts(max(part_types) + 1)[:, part_types] for scenes in sets]
    for each in counts:
        check_size(each)
    largest = max(counts, key=lambda each: (each + 1.0).prod(1).sum())
    layout = previous or Layout(reserve(choose_kernels(largest, reuse), largest), 16, 512)
    kernels = layout.kernels
    for each in counts if previous or len(sets) > 1 else []:
        kernels = reserve(kernels, each)
    return Layout(
        kernels,
        round_up(max(map(len, sets)), layout.scenes),
        round_up(max(len(scenes.points) for scenes in sets), layout.points),
    )


def layout_for_at_most(count: int, part_types: tuple[int, ...], scenes: int) -> Layout:
    """A layout that holds any `scenes` scenes with up to `count` points of each type."""
    counts = np.full((scenes, len(part_types)), count)
    check_size(counts)
    kernels = reserve(choose_kernels(counts, reuse=100), counts)
    return Layout(kernels, scenes, scenes * count * (max(part_types) + 1))


def data_without_plan(scenes: Scenes, part_types: tuple[int, ...], n_types: int = 0) -> Data:
    """For work that sums no hypotheses."""
    layout = Layout((), len(scenes), len(scenes.points))
    return pack(scenes, part_types, n_types or scenes.n_types, layout)


def pack(
    scenes: Scenes,
    part_types: tuple[int, ...],
    n_types: int,
    layout: Layout,
    scale: Scale | None = None,
) -> Data:
    """Centre and pad the scenes, on the host. Points of types from `n_types` up get no weight."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    scene, counts = scenes.scene_index, scenes.counts(n_types)
    known = scenes.types < n_types
    # The centre is rounded first, so that it and the points from it add up without loss.
    centres = scenes.centres.astype(dtype)

    def pad(values: np.ndarray, size: int, kind: np.dtype | type = dtype) -> Array:
        padded = np.zeros((size, *values.shape[1:]), kind)
        padded[: len(values)] = values
        return padded  # type: ignore[return-value]

    plan: Any = None
    own = counts[:, part_types]
    if layout.choices:
        plan = list_choices(scenes.types, part_types, own, layout.scenes, layout.choices)
    elif layout.kernels:
        plan = make_plan(scene, scenes.types, part_types, own, layout.kernels, layout.points)
    log_area = np.log(scenes.extent).sum(1)
    typical = log_area.mean() if len(scenes) else 0
    return Data(
        points=pad(scenes.points - centres[scene], layout.points),
        places=pad((scenes.points - scenes.origin[scene]) / scenes.extent[scene], layout.points),
        types=pad(scenes.types * known, layout.points, np.int32),
        attributes=pad(scenes.attributes, layout.points),
        scene=pad(scene, layout.points, np.int32),
        point_weight=pad(known, layout.points),
        centres=pad(centres, layout.scenes),
        counts=pad(counts, layout.scenes),
        log_area=pad(np.append(log_area, [typical] * (layout.scenes - len(scenes))), layout.scenes),
        scene_weight=pad(np.ones(len(scenes)), layout.scenes),
        scale=Scale.of(scenes) if scale is None else scale,
        plan=plan,
    )
