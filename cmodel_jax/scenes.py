"""Sets of typed points: the only data that a model sees."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, overload

import jax
import numpy as np
from numpy.typing import ArrayLike

from cmodel_jax import windows
from cmodel_jax.errors import InputError
from cmodel_jax.ragged import ranks

MAX_TYPES = 10_000


class Scene(NamedTuple):
    """One scene's points, in the order in which they were given."""

    points: np.ndarray
    types: np.ndarray
    attributes: np.ndarray


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False, repr=False)
class Scenes:
    """Scenes of typed points, stored end to end on the host in float64.

    Build them with `from_points` or `from_table`. They are immutable, and constants to `jax.jit`.
    An integer index gives a `Scene`; a slice, mask or list of indices gives `Scenes`.
    """

    points: np.ndarray  # (N, D)
    types: np.ndarray  # (N,) numbers, which index `type_names` if there are any
    attributes: np.ndarray  # (N, A), where A may be 0
    sizes: np.ndarray  # (I,) points in each scene
    extent: np.ndarray  # (I, D)
    origin: np.ndarray  # (I, D)
    type_names: tuple[str, ...] | None = None
    mesh: jax.sharding.Mesh | None = None  # set by `shard`
    # Of windows: each point's index in the scene that it was cut from, and each window's scene.
    indices: np.ndarray | None = None  # (N,)
    parents: np.ndarray | None = None  # (I,)
    plans: dict[Any, Any] = field(default_factory=dict, init=False)  # kept by models, for reuse

    def __post_init__(self) -> None:
        for values, name in ((self.points, "coordinate"), (self.attributes, "attribute")):
            bad = np.flatnonzero(~np.isfinite(values).all(1))
            if len(bad):
                scene = self.scene_index[bad[0]]
                point = bad[0] - self.starts[scene]
                raise InputError(f"scene {scene}, point {point}: a NaN or infinite {name}")
        if not (np.isfinite(self.extent + self.origin).all() and (self.extent > 0).all()):
            raise InputError("extent must be positive and finite, and origin finite")
        for values in vars(self).values():
            if isinstance(values, np.ndarray):
                values.setflags(write=False)

    @classmethod
    def from_points(
        cls,
        points: Sequence[ArrayLike],
        types: Sequence[ArrayLike],
        extent: ArrayLike,
        *,
        origin: ArrayLike = 0.0,
        attributes: Sequence[ArrayLike] | None = None,
    ) -> "Scenes":
        """Gather scenes from one array each.

        Parameters
        ----------
        points : per scene, (n, D) coordinates; n may be 0
        types : per scene, (n,) numbers from 0, or names
        extent, origin : (D,) or (I, D), the size and the lower corner of the region observed
        attributes : per scene, (n, A) or (n,) measurements, such as a detector's response
        """
        dims = np.atleast_1d(extent).shape[-1]
        labels = [np.asarray(t).ravel() for t in types]
        sizes = np.array([len(t) for t in labels], int)
        used = [t for t in labels if len(t)]
        codes, names = encode_types(np.concatenate(used) if used else np.zeros(0, int))
        return cls(
            _join(points, sizes, "points", dims),
            codes,
            np.zeros((len(codes), 0)) if attributes is None else _join(attributes, sizes),
            sizes,
            per_scene(extent, len(sizes), dims, "extent"),
            per_scene(origin, len(sizes), dims, "origin"),
            names,
        )

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        coordinates: str | Sequence[str],
        extent: ArrayLike,
        scene: str | None = "scene",
        type: str = "type",
        attributes: str | Sequence[str] = (),
        origin: ArrayLike = 0.0,
        scene_ids: ArrayLike | None = None,
    ) -> "Scenes":
        """Gather scenes from a pandas or polars frame, or a dict of arrays, with a row per point.

        `coordinates`, `scene`, `type` and `attributes` name columns. Scenes come in the order of
        their first rows, or of `scene_ids`, which can also list scenes that have no rows. With
        `scene=None`, the table is one scene.
        """
        ids = [0] * len(_column(table, type)) if scene is None else _column(table, scene).tolist()
        if any(_is_blank(name) for name in set(ids)):
            raise InputError(f"column {scene!r} has an empty value")
        listed = dict.fromkeys(ids) if scene_ids is None else np.asarray(scene_ids).tolist()
        number = {name: i for i, name in enumerate(listed)}
        if len(number) < len(listed) or not number.keys() >= set(ids):
            raise InputError(f"scene_ids must list each value of column {scene!r} once")
        index = np.array([number[name] for name in ids], int)
        order = np.argsort(index, kind="stable")
        points = _numbers(table, coordinates, len(ids))
        codes, names = encode_types(_column(table, type, len(ids)))
        return cls(
            points[order],
            codes[order],
            _numbers(table, attributes, len(ids))[order],
            np.bincount(index, minlength=len(number)),
            per_scene(extent, len(number), points.shape[1], "extent"),
            per_scene(origin, len(number), points.shape[1], "origin"),
            names,
        )

    @classmethod
    def concatenate(cls, sets: Sequence["Scenes"]) -> "Scenes":
        """Join sets of scenes. Named types are matched by name.

        Sets of windows are taken to be of different scenes. Beside plain scenes they become plain.
        """
        filled = [s for s in sets if len(s.points)] or sets[:1]
        kinds = {(s.attributes.shape[1], s.type_names is None) for s in filled}
        if len(kinds) > 1 or len({s.dims for s in sets}) > 1:
            raise InputError("the scenes differ in dimensions, attributes or the naming of types")
        fields = (filled, ("points", "types", "attributes")), (sets, ("sizes", "extent", "origin"))
        arrays: dict[str, Any] = {
            f: np.concatenate([getattr(s, f) for s in some]) for some, own in fields for f in own
        }
        if all(s.parents is not None for s in sets):
            indices, parents = zip(*(s.numbers for s in sets), strict=True)
            firsts = np.cumsum([0, *(own.max(initial=-1) + 1 for own in parents)])
            arrays["parents"] = np.concatenate([*map(np.add, parents, firsts[:-1], strict=True)])
            arrays["indices"] = np.concatenate(indices)
        joined = cls(**arrays, mesh=sets[0].mesh)
        named = sets if filled[0].type_names or not len(joined.points) else ()
        names = sorted({name for s in named for name in s.type_names or ()})
        types = [np.searchsorted(names, s.type_names)[s.types] for s in sets if s.type_names]
        return (
            replace(joined, types=np.concatenate(types), type_names=tuple(names))
            if names
            else joined
        )

    @property
    def dims(self) -> int:
        return self.points.shape[1]

    @property
    def n_types(self) -> int:
        return len(self.type_names) if self.type_names else int(self.types.max(initial=-1)) + 1

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The row of each scene's first point."""
        starts = np.cumsum(self.sizes) - self.sizes
        starts.setflags(write=False)
        return starts

    @property
    def scene_index(self) -> np.ndarray:
        """The scene of each point."""
        return np.repeat(np.arange(len(self)), self.sizes)

    @property
    def centres(self) -> np.ndarray:
        """The mean of each scene's points, or 0 if it has none."""
        sums = [np.bincount(self.scene_index, x, len(self)) for x in self.points.T]
        return np.stack(sums, 1) / np.maximum(self.sizes, 1)[:, None]

    @property
    def centred(self) -> np.ndarray:
        """The points, from their scene's centre."""
        return self.points - self.centres[self.scene_index]

    @property
    def numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """`indices` and `parents`, which for scenes that are no windows are their own."""
        if self.indices is None or self.parents is None:
            return ranks(self.sizes), np.arange(len(self))
        return self.indices, self.parents

    def windows(self, size: ArrayLike, stride: ArrayLike | None = None) -> "Scenes":
        """Cut each scene into a grid of windows, by default half of their `size` apart.

        Both are numbers, or (D,). Points keep their coordinates, and `indices` gives their numbers
        in the uncut scene. Empty windows are kept, and the last ones end with the extent.
        """
        size = per_scene(size, 1, self.dims, "size")[0]
        stride = size / 2 if stride is None else per_scene(stride, 1, self.dims, "stride")[0]
        return windows.cut(windows.joined(self)[0], size, stride)

    def counts(self, n_types: int) -> np.ndarray:
        """How many points each scene has of each of the first `n_types` types."""
        cell = (self.scene_index * n_types + self.types)[self.types < n_types]
        return np.bincount(cell, minlength=len(self) * n_types).reshape(len(self), n_types)

    def shard(self, devices: Sequence[Any] | None = None) -> "Scenes":
        """The same scenes, with the work on them spread over `devices`: by default, all.

        Under `jax.distributed`, every process holds the same scenes and makes the same calls.
        """
        devices = jax.devices() if devices is None else devices
        if not np.size(devices):
            raise InputError("there are no devices to shard over")
        return replace(self, mesh=jax.sharding.Mesh(np.ravel(devices), ("scenes",)))

    def measured_in(self, unit: float, zero: ArrayLike) -> "Scenes":
        """The same scenes, with lengths in `unit` and positions from `zero`."""
        points, origin = ((a - np.asarray(zero)) / unit for a in (self.points, self.origin))
        return replace(self, points=points, extent=self.extent / unit, origin=origin)

    def where(self, keep: np.ndarray) -> "Scenes":
        """Keep the points for which this (N,) mask is true."""
        rows = np.flatnonzero(keep)
        sizes = np.diff(np.searchsorted(rows, np.cumsum(self.sizes)), prepend=0)
        return self.with_rows(rows, sizes)

    def with_rows(self, rows: np.ndarray, sizes: np.ndarray, **changes: Any) -> "Scenes":
        """These points, in scenes of these sizes. `changes` replace other fields."""
        per_point = ("points", "types", "attributes", "indices")
        kept = {name: a[rows] for name in per_point if (a := getattr(self, name)) is not None}
        return replace(self, sizes=sizes, **kept | changes)

    def of_types(self, types: Sequence[int]) -> "Scenes":
        """Keep the points of these types, which are renumbered in the order given."""
        number = np.full(max(self.n_types, *(t + 1 for t in types)), -1)
        number[list(types)] = np.arange(len(types))
        kept = self.where((number >= 0)[self.types])
        names = self.type_names and tuple(self.type_names[t] for t in types)
        return replace(kept, types=number[kept.types], type_names=names)

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Scene]:
        return map(self._scene, self.starts, self.sizes, strict=True)

    @overload
    def __getitem__(self, index: int) -> Scene: ...
    @overload
    def __getitem__(self, index: slice | list[int] | np.ndarray) -> "Scenes": ...
    def __getitem__(self, index: Any) -> "Scene | Scenes":
        starts, sizes = self.starts[index], self.sizes[index]
        if np.ndim(sizes) == 0:
            return self._scene(starts, sizes)
        rows = np.repeat(starts, sizes) + ranks(sizes)
        own = {"extent": self.extent[index], "origin": self.origin[index]}
        parents = None if self.parents is None else self.parents[index]
        return self.with_rows(rows, sizes, parents=parents, **own)

    def __repr__(self) -> str:
        return f"Scenes({len(self)} scenes, {len(self.points)} points in {self.dims}-D)"

    def _scene(self, start: Any, size: Any) -> Scene:
        rows = slice(start, start + size)
        return Scene(self.points[rows], self.types[rows], self.attributes[rows])


def encode_types(labels: np.ndarray) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Number the types. Names are numbered in sorted order, and returned too."""
    if labels.dtype.kind == "O":
        if any(_is_blank(label) for label in labels):
            raise InputError("a type is missing")
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "UST":
        names, codes = np.unique(labels.astype(str), return_inverse=True)
        if len(names) > MAX_TYPES:
            raise InputError(f"{len(names):,} types are more than the limit of {MAX_TYPES:,}")
        return codes, tuple(names.tolist())
    numbers = labels.astype(float)
    bad = ~((numbers >= 0) & (numbers < MAX_TYPES) & (numbers == np.round(numbers)))
    if bad.any():
        raise InputError(
            f"type {labels[bad][0]} is neither a name nor a whole number from 0 to {MAX_TYPES - 1}"
        )
    return numbers.astype(int), None


def per_scene(values: ArrayLike, scenes: int, dims: int, name: str) -> np.ndarray:
    """Give every scene its own row of `values`."""
    array = np.asarray(values, float)
    if array.shape not in {(), (dims,), (scenes, dims)}:
        raise InputError(f"{name} has shape {array.shape}, not ({dims},) or ({scenes}, {dims})")
    return np.broadcast_to(array, (scenes, dims)).copy()


def _join(
    arrays: Sequence[ArrayLike], sizes: np.ndarray, name: str = "attributes", width: int = 0
) -> np.ndarray:
    if len(arrays) != len(sizes):
        raise InputError(f"{name} are given for {len(arrays)} scenes, but types for {len(sizes)}")
    rows = []
    for i, (given, size) in enumerate(zip(arrays, sizes, strict=True)):
        try:
            array = np.asarray(given, float)
        except TypeError, ValueError:
            raise InputError(f"scene {i}: {name} are not an array of numbers") from None
        if array.size == size == 0 and array.ndim < 2:
            continue
        array = array[:, None] if array.ndim == 1 else array
        width = width or array.shape[-1]
        if array.shape != (size, width):
            raise InputError(
                f"scene {i}: {name} have shape {np.shape(given)}, expected ({size}, {width})"
                " from the types and the extent"
            )
        rows.append(array)
    return np.concatenate(rows) if rows else np.zeros((0, width or 1))


def _is_blank(value: Any) -> bool:
    """Whether this is how a data frame marks a missing value."""
    return value is None or (not isinstance(value, str) and str(value) in {"nan", "<NA>", "NaT"})


def _column(table: Any, name: str, rows: int | None = None) -> np.ndarray:
    if name not in table:
        names = ", ".join(map(repr, getattr(table, "columns", table)))
        raise InputError(f"the table has no column {name!r}; it has {names}")
    column = np.asarray(table[name])
    if column.ndim != 1 or rows not in (None, len(column)):
        raise InputError(f"column {name!r} has shape {column.shape}, not one value per row")
    return column


def _numbers(table: Any, names: str | Sequence[str], rows: int) -> np.ndarray:
    names = [names] if isinstance(names, str) else names
    numbers = np.zeros((rows, len(names)))
    for k, name in enumerate(names):
        column = _column(table, name, rows)
        if column.dtype.kind in "mM":
            raise InputError(f"column {name!r} holds times: convert it to the extent's unit")
        try:
            numbers[:, k] = column
        except (TypeError, ValueError) as error:
            raise InputError(f"column {name!r} is not numeric: {error}") from None
        if len(bad := np.flatnonzero(~np.isfinite(numbers[:, k]))):
            raise InputError(f"column {name!r}, row {bad[0]}: a NaN, empty or infinite value")
    return numbers
