"""Cut the scenes into batches for threads and devices, and run a function over them."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from cmodel_jax.errors import require
from cmodel_jax.inference.exact import Exact
from cmodel_jax.inference.plan import MAX_CELLS, check_size, round_up
from cmodel_jax.inference.pruned import Search
from cmodel_jax.inference.scenewise import check_choices, choice_width
from cmodel_jax.inference.xla import is_traced, is_tracing
from cmodel_jax.model.choice import Method, Sum, choose_method, part_counts
from cmodel_jax.model.data import Data, Layout, Scale, lay_out, pack
from cmodel_jax.model.devices import on_mesh, to_mesh, unstack
from cmodel_jax.model.shape import NormalShape
from cmodel_jax.parallel import WORKERS, thread_map
from cmodel_jax.scenes import Scenes

if TYPE_CHECKING:
    from cmodel_jax.model.constellation import Constellation

_BATCH_SCENES = 32  # the most in one call of a scene-wise sum
_BATCH_TERMS = 2**23


class PlannedScenes(eqx.Module):
    """Scenes made ready for one list of part types, by `Constellation.plan`.

    On a mesh, each batch has a leading axis with a share for every device.
    """

    method: Sum
    batches: tuple[Data, ...]
    sizes: tuple[int, ...] = eqx.field(static=True)  # the scenes in each share
    layout: Layout = eqx.field(static=True)
    part_types: tuple[int, ...] = eqx.field(static=True)
    mesh: Mesh | None = eqx.field(static=True, default=None)

    def map(self, function: Callable[..., Any], model: Any) -> list[Any]:
        """The jitted `function(model, method, data)` for each share, in order."""
        if self.mesh is not None:
            run = functools.partial(on_mesh(function, self.mesh), model, self.method)
            return [share for batch in self.batches for share in unstack(run(batch))]
        run = functools.partial(function, model, self.method)
        if is_tracing(model, self.batches[0]):
            if len(self.batches) == 1:
                return [run(self.batches[0])]
            return unstack(jax.lax.map(run, jax.tree.map(lambda *a: jnp.stack(a), *self.batches)))
        if isinstance(self.method, Exact):
            return [jax.device_get(run(batch)) for batch in self.batches]
        run = functools.partial(getattr(function, "on_one_thread", function), model, self.method)
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def in_thread(data: Data) -> Any:
            with jax.enable_x64(x64):
                return jax.device_get(run(data))

        return list(thread_map(in_thread, self.batches, alone=0))

    def join(self, shares: list[Any]) -> Any:
        """One result, from the shares' results with a row for each scene."""

        def rows(*leaves: Any) -> Any:
            xp: Any = jnp if is_traced(leaves[0]) else np
            return xp.concatenate(
                [xp.asarray(a)[:n] for a, n in zip(leaves, self.sizes, strict=True)]
            )

        return jax.tree.map(rows, *shares)


AnyScenes = Scenes | PlannedScenes | Iterable[Scenes]


def each_batch(scenes: AnyScenes) -> Iterable[Scenes | PlannedScenes]:
    """The scenes as a stream, which is read one batch at a time."""
    if isinstance(scenes, Scenes | PlannedScenes):
        yield scenes
        return
    batch = None
    for batch in scenes:
        require(
            isinstance(batch, Scenes | PlannedScenes), f"a {type(batch).__name__} is not Scenes"
        )
        yield batch
    require(batch is not None, "there are no batches of scenes")


def plan_each(
    model: "Constellation",
    scenes: AnyScenes,
    method: Method,
    search: Search | None = None,
    reuse: int = 1,
) -> Iterator[tuple[Scenes | PlannedScenes, PlannedScenes]]:
    """Each batch with its plan. Layouts only grow, so that a stream compiles little."""
    previous = None
    for batch in each_batch(scenes):
        if isinstance(batch, PlannedScenes):
            yield batch, model.plan(batch)
            continue
        chosen = choose_method(model, batch, method, search, reuse)
        planned = plan(model, batch, chosen, previous=previous)
        previous = planned.layout
        yield batch, planned


def plan(
    model: "Constellation",
    scenes: Scenes,
    method: Sum,
    layout: Layout | None = None,
    previous: Layout | None = None,
    least: int = 1,
) -> PlannedScenes:
    """With this `layout`, or else one no smaller than `previous`, and in `least` shares or more."""
    model.check_dims(scenes.dims)
    tiled, origin = isinstance(method, Exact), model.shape.origin
    previous = previous if previous and tiled == (not previous.choices) else None
    dtype = jax.dtypes.canonicalize_dtype(float)
    types = (model.part_types, model.type_names, model.clutter.n_types)
    key = (types, origin, dtype, tiled, layout, previous, least)
    _check_precision(model, scenes, dtype)
    if key not in scenes.plans:
        own = model.renumber(scenes.measured_in(1, origin) if origin else scenes)
        counts = part_counts(model, scenes)
        if tiled:
            check_size(counts, batched=True)
            shares = _cut(own, MAX_CELLS >> len(model.part_types), 1, least)
            layout = layout or lay_out(shares, model.part_types, previous)
        else:
            threads = WORKERS if jax.default_backend() == "cpu" and not layout else 1
            layout = layout or _scenewise_layout(own, counts, len(set(model.part_types)), previous)
            shares = _cut(own, layout.scenes, threads, least)
        scenes.plans[key] = _pack_all(model, own, shares, layout), tuple(map(len, shares)), layout
    batches, sizes, used = scenes.plans[key]
    return PlannedScenes(method, batches, sizes, used, model.part_types, scenes.mesh)


def layout_for_reuse(
    model: "Constellation", sets: Sequence[Scenes], method: Sum, reuse: int
) -> Layout | None:
    """One that weighs the time to compile against `reuse` runs, if each set is one exact batch."""
    if not isinstance(method, Exact) or max(map(len, sets)) << len(model.part_types) > MAX_CELLS:
        return None
    return lay_out(list(map(model.renumber, sets)), model.part_types, reuse=reuse)


def _scenewise_layout(
    scenes: Scenes, counts: np.ndarray, types: int, previous: Layout | None
) -> Layout:
    """It does not depend on the number of scenes, so that jobs of any size share compiled code."""
    check_choices(counts)
    previous = previous or Layout((), 1, 0)
    width = max(choice_width(counts.max(initial=0)), previous.choices)
    points = round_up(
        max(scenes.sizes.max(initial=0), types * width), previous.points // previous.scenes, bits=2
    )
    capacity = int(np.clip(_BATCH_TERMS // (counts.shape[1] * points), 1, _BATCH_SCENES))
    return Layout((), capacity, capacity * points, width)


def _cut(scenes: Scenes, capacity: int, threads: int, least: int) -> list[Scenes]:
    """Nearly equal shares: as many for each device or, without a mesh, for each thread."""
    together = scenes.mesh.size if scenes.mesh else max(min(threads, len(scenes)), 1)
    count = max(together * max(math.ceil(len(scenes) / capacity / together), 1), least)
    cuts = np.linspace(0, len(scenes), count + 1).astype(int)
    return [scenes[a:b] for a, b in itertools.pairwise(cuts)] if count > 1 else [scenes]


def _pack_all(
    model: "Constellation", scenes: Scenes, shares: list[Scenes], layout: Layout
) -> tuple[Data, ...]:
    scale, mesh = Scale.of(scenes), scenes.mesh

    def packed(share: Scenes) -> Data:
        return pack(share, model.part_types, model.clutter.n_types, layout, scale)

    with jax.ensure_compile_time_eval():
        if mesh is None:
            return tuple(jax.device_put(packed(share)) for share in shares)
        firsts = range(0, len(shares), mesh.size)
        return tuple(to_mesh(packed, shares[i : i + mesh.size], mesh) for i in firsts)


def _check_precision(model: "Constellation", scenes: Scenes, dtype: Any) -> None:
    if isinstance(model.shape, NormalShape) and not is_traced(cov := model.shape.cov):
        if "reach" not in scenes.plans:
            scenes.plans["reach"] = np.abs(scenes.centred).max(initial=0)
        variances, reach = np.diag(np.asarray(cov)), scenes.plans["reach"]
        if np.finfo(dtype).eps * reach > 0.02 * np.sqrt(variances[variances > 0].min()):
            message = "these scenes are too large for float32 to resolve so tight a shape"
            warnings.warn(f"{message}: turn on jax_enable_x64", RuntimeWarning, stacklevel=2)
