"""Is there a motif? Learn on half of the data, and compare the other half with its surrogates."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.inference.local.field import Field
from cmodel_jax.inference.local.matching import search
from cmodel_jax.inference.local.rotations import as_rotations
from cmodel_jax.inference.local.template import Template
from cmodel_jax.learning.motifs.fitting import grown_from, reach_of
from cmodel_jax.learning.motifs.ticks import dithered
from cmodel_jax.learning.starts import is_auto, seed_of
from cmodel_jax.model.constellation import number_parts
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import track
from cmodel_jax.scenes import Scenes

LEVEL = 0.05

_FEWEST = round(1 / LEVEL) - 1  # surrogates
_ENOUGH = 10  # surrogates that reach the data's gain: Besag and Clifford's (1991) stopping rule
_BLOCKS, _BLOCK_WINDOWS = 20, 10  # the most in a scene, and the least length of one
_JITTER = 8  # deviations of the parts


class Significance(NamedTuple):
    p_value: float
    gain: float  # in the log likelihood of the held-out half, from the other half's motif
    surrogate_gains: Float[np.ndarray, "S"]  # of the kind of surrogate that gave `p_value`
    against: str  # that kind

    @property
    def found(self) -> bool:
        """At the 5% level."""
        return self.p_value <= LEVEL

    @property
    def verdict(self) -> str:
        opening, how = ("A motif", "more") if self.found else ("No motif", "no more")
        return (
            f"{opening}: what half of the data suggests recurs {how} in the other half than in"
            f" {self.against} (p = {self.p_value:.2g})."
        )


def against_chance(
    windows: Scenes,
    part_types: Any = "auto",
    *,
    rotations: Any = None,
    surrogates: int | Iterable[Scenes] = 99,
    jitter: float | None = None,
    key: PRNGKeyArray | None = None,
) -> Significance:
    """Test for a motif that bursts and other changes of rate do not explain.

    Parameters
    ----------
    windows, part_types : as in `fit`, for one component
    rotations : if given, the motif may lie at any angle
    surrogates : the most to draw; or your own, each like the scenes that the windows were cut from
    jitter : surrogates move each point anywhere in its cell of a grid this wide. Without it, a
        motif of several types must beat surrogates whose types are shifted against each other, and
        others in which nearby points trade types
    """
    is_list = np.ndim(part_types) == 1
    require(is_list or is_auto(part_types), "part_types is 'auto', or one list of types")
    is_count = isinstance(surrogates, Integral)
    require(jitter is None or (is_count and jitter > 0), "jitter is a width, for drawn surrogates")
    require(len(windows.points), "the windows hold no points")
    if rotations is not None:
        as_rotations(rotations, windows.dims)
    types = () if is_auto(part_types) else number_parts(part_types, windows.type_names)[0]
    rng, reach = np.random.default_rng(seed_of(key)), reach_of(windows)
    given: Any = rng.spawn(max(surrogates, 0)) if is_count else list(surrogates)  # type: ignore[arg-type,type-var]
    require(len(given) >= _FEWEST, f"a test at the 5% level needs {_FEWEST} surrogates or more")

    whole = dithered(Field.of(windows), rng)
    is_whole = whole.volume > 0.99 * whole.scenes.extent.prod(1).sum()
    require(is_whole, "the windows leave gaps, which surrogates would spread into")
    halves = _Halves.of(whole, reach)
    is_held = halves.held(whole)
    seen = Field(whole.scenes.where(~is_held), whole.volume * max(np.mean(~is_held), 0.01))
    grown = grown_from(seen, reach, rotations is not None, types, rng)
    if grown is None:
        return Significance(1.0, 0.0, np.zeros(0), "chance")
    template = grown.template

    def held_out(field: Field) -> Field:
        matters = np.isin(field.types, template.types) | bool(template.dispersion)
        return field.where(halves.held(field) & matters)

    def supplied(scenes: Scenes) -> Field:
        field = dithered(Field.of(scenes), np.random.default_rng(0))
        alike = {(len(f.scenes), f.dims, f.scenes.type_names) for f in (field, whole)}
        require(
            len(alike) == 1 and np.allclose(field.scenes.extent, whole.scenes.extent),
            "a surrogate must have the data's scenes, extent and types",
        )
        return held_out(field)

    held, span = held_out(whole), 2 * template.radius
    kinds: dict[str, Callable[[Any], Field]] = {"the surrogates given": supplied}
    if is_count:
        width = halves.cell(jitter or _JITTER * float(np.median(template.std)))
        kinds = {f"copies jittered by {width:.2g}": functools.partial(_jittered, held, width)}
        if jitter is None and len(np.unique(types or whole.types)) > 1:
            shifted = functools.partial(_shifted, held, halves.blocks(held), width)
            traded = functools.partial(_traded, held, template, halves.cell(span))
            kinds = {
                f"copies whose types are shifted by up to {width:.2g}": shifted,
                "copies in which nearby points trade types": traded,
            }
    gain, results = _gain(template, held), []
    for name, make in kinds.items():
        gains = thread_map(lambda each, make=make: _gain(template, make(each)), given, alone=0)  # type: ignore[misc]
        results.append(_compared(gain, track(gains, "Surrogates", len(given)), name))
        if not results[-1].found:
            break
    return max(results, key=lambda result: result.p_value)


class _Halves(NamedTuple):
    """Blocks along the longest axis alternate between the halves, so that drift is in both."""

    axis: int
    length: float

    @classmethod
    def of(cls, field: Field, reach: float) -> "_Halves":
        extent = field.scenes.extent.max(0)
        fewest = 1 if len(field.scenes) > 1 else 2
        blocks = np.clip(extent.max() // (_BLOCK_WINDOWS * reach), fewest, _BLOCKS)
        return cls(int(extent.argmax()), extent.max() / blocks)

    def blocks(self, field: Field) -> Int[np.ndarray, "N"]:
        """Numbered so that each scene begins with the other half than the last."""
        return (_places(field)[:, self.axis] // self.length).astype(int) + field.scene * (
            _BLOCKS + 1
        )

    def held(self, field: Field) -> Bool[np.ndarray, "N"]:
        return self.blocks(field) % 2 == 1

    def cell(self, width: float) -> float:
        """About so wide, and in one block."""
        return self.length / max(round(self.length / width), 1)


def _gain(template: Template, field: Field) -> float:
    return float(np.logaddexp(0, search(template, field).scores).sum())


def _compared(gain: float, gains: Iterator[float], against: str) -> Significance:
    drawn, as_high = [], 0
    for each in gains:
        drawn.append(each)
        as_high += each >= gain * (1 - 1e-9)
        if as_high == _ENOUGH:
            return Significance(as_high / len(drawn), gain, np.array(drawn), against)
    return Significance((as_high + 1) / (len(drawn) + 1), gain, np.array(drawn), against)


def _places(field: Field) -> Float[np.ndarray, "N D"]:
    """From each scene's origin, and inside it."""
    places = field.points - field.corners[field.scene]
    return places.clip(0, field.scenes.extent[field.scene] * (1 - 1e-12))


def _jittered(field: Field, width: float, rng: np.random.Generator) -> Field:
    """Interval jitter (Amarasingham et al., 2012): exact if rates are even within each cell."""
    places = _places(field)
    low = places // width * width
    high = np.minimum(low + width, field.scenes.extent[field.scene])
    return field.moved(low + (high - low) * rng.random(low.shape) - places)


def _shifted(field: Field, blocks: np.ndarray, width: float, rng: np.random.Generator) -> Field:
    """A type's points in a block move as one, so a neuron keeps its doublets and its rhythm."""
    trains, train = np.unique(blocks * field.scenes.n_types + field.types, return_inverse=True)
    return field.moved(rng.uniform(-width, width, (len(trains), field.dims))[train])


def _traded(field: Field, template: Template, width: float, rng: np.random.Generator) -> Field:
    """Exact if the motif's types rise and fall together, however sharply."""
    rows = np.flatnonzero(np.isin(field.types, template.types))
    cells = (*(_places(field)[rows] // width).T, field.scene[rows])
    types = field.types.copy()
    types[rows[np.lexsort(cells)]] = types[rows[np.lexsort((rng.random(len(rows)), *cells))]]
    return Field(replace(field.scenes, types=types), field.volume)
