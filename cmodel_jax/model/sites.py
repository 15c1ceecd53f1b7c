"""Instances among very many points: each likely pose becomes a small scene, summed as any other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import orth
from scipy.special import logsumexp

from cmodel_jax.errors import require
from cmodel_jax.inference.local.field import Field
from cmodel_jax.inference.local.matching import claims, likeliest_count, search
from cmodel_jax.inference.local.rotations import nearest, small_turns
from cmodel_jax.inference.local.template import GATE, Matches, Template
from cmodel_jax.model import queries
from cmodel_jax.model.attributes import clutter_fields
from cmodel_jax.model.choice import Method, choose_method
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.component import as_floats
from cmodel_jax.model.planning import PlannedScenes, layout_for_reuse, plan
from cmodel_jax.model.shape import NormalShape
from cmodel_jax.scenes import Scenes

if TYPE_CHECKING:
    from cmodel_jax.model.constellation import Constellation

SITE_ODDS = 1e-3  # of an instance, before its points are seen: sites are given such an area

_CANDIDATES = 3  # for each part
_SUMMED_ROTATIONS = 4
CROWDED, _ROOMY = 256, 100  # a large scene's points, and its volume over the motif's


class Sought(NamedTuple):
    """A model whose instances are a Poisson process. Without a `rate`, the scenes give it."""

    model: "Constellation"
    rate: float | None = None
    dispersion: float = 0.0
    rotations: Float[np.ndarray, "K D D"] | None = None


class Sites(NamedTuple):
    """A scene for each match and rotation, in the model's frame. Its types number the parts."""

    scenes: Scenes
    rows: Int[np.ndarray, "n"]  # of its points in the field
    rotation: Int[np.ndarray, "M J"]


class Instances(NamedTuple):
    scores: Float[np.ndarray, "M"]
    centres: Float[np.ndarray, "M D"]  # in the field
    rows: Int[np.ndarray, "M F"]
    rotation: Int[np.ndarray, "M"]


def is_local(model: "Constellation") -> bool:
    """Whether its instances can be found pose by pose."""
    is_normal = isinstance(model.shape, NormalShape) and not model.is_posed
    is_uniform = type(model.clutter).log_intensity is PoissonClutter.log_intensity
    moves = model.shape.invariance == "translation" and len(model.part_types) > 1
    return is_normal and is_uniform and moves


def check_local(model: "Constellation") -> None:
    require(
        is_local(model),
        "a motif needs two or more parts, a Gaussian shape that is translation invariant, and"
        " uniform clutter",
    )


def is_large(scenes: Scenes, model: Any) -> bool:
    """Whether some scene has many points, and room for many instances."""
    if not is_local(model):
        return False
    span = np.ptp(model.shape.mean, axis=0) + 2 * GATE * np.sqrt(model.shape.cov.diagonal().max())
    room = np.maximum(scenes.extent / span, 1).prod(1)
    return bool(((scenes.sizes > CROWDED) & (room > _ROOMY)).any())


def usual_area(scenes: Scenes) -> float:
    """Of a window, since the last ones may be cut short; or the mean of other scenes."""
    areas = scenes.extent.prod(1) if len(scenes) else np.ones(1)
    return float(areas.mean() if scenes.parents is None else areas.max())


def field_for(model: "Constellation", scenes: Scenes) -> Field:
    model.check_dims(scenes.dims)
    field = Field.of(model.renumber(scenes))
    return field.where(field.types < model.clutter.n_types)


def template_of(sought: Sought, field: Field, area: float) -> Template:
    """`area` is a scene's, for clutter that is counted per scene."""
    model: Any = sought.model
    mean, cov = (np.asarray(a, float) for a in (model.shape.mean, model.shape.cov))
    (parts, dims), mean = mean.shape, mean - mean.mean(0)
    moves = [np.tile(np.eye(dims), (parts, 1))]
    if sought.rotations is not None:
        moves.append(small_turns(mean) / (np.abs(mean).max() + 1e-30))
    poses = orth(np.hstack(moves))
    rest = np.eye(mean.size) - poses @ poses.T
    variances = (rest @ cov @ rest).diagonal().reshape(mean.shape).sum(1)
    std = np.sqrt(variances / rest.diagonal().reshape(mean.shape).sum(1).clip(1e-3))
    counts = np.exp(np.asarray(model.clutter.log_mean_counts(as_floats([np.log(area)])), float))[0]
    return Template(
        np.array(model.part_types),
        mean,
        np.maximum(std, np.median(std) / 2 + 1e-3 * np.sqrt(cov.diagonal().min())),
        np.asarray(model.presence.marginals(), float).clip(0.01, 0.95),
        counts / area,
        sought.rate or (np.isin(field.types, model.part_types).sum() / parts + 1) / field.volume,
        sought.rotations is not None,
        sought.dispersion,
    )


def by_part(model: "Constellation", template: Template) -> "Constellation":
    """The model for sites, in which each part has a type of its own."""
    counts = template.intensities[template.types] * SITE_ODDS / template.rate
    attributes: Any = model.attributes
    if attributes is not None:
        rows = {name: each[template.types] for name, each in clutter_fields(attributes).items()}
        attributes = replace(attributes, **rows)
    parts = range(len(template.types))
    return type(model)(parts, model.shape, model.presence, PoissonClutter(counts), attributes)


def sites_at(
    template: Template, field: Field, matches: Matches, rotations: np.ndarray | None, count: int = 1
) -> Sites:
    """At each match's `count` nearest rotations. A point is a candidate for one part of one."""
    places = matches.placed(template.mean)
    found = [
        field.nearest(t, places[:, f], GATE * template.std[f], _CANDIDATES)
        for f, t in enumerate(template.types)
    ]
    distances, rows = (np.stack(each, 1) for each in zip(*found, strict=True))
    is_claimed = claims(matches)[..., None] & (rows == matches.rows[..., None])
    match, part, _ = where = np.nonzero(rows >= 0)
    order = np.lexsort((distances[where] / template.std[part], match, ~is_claimed[where]))
    kept = np.sort(order[np.unique(rows[where][order], return_index=True)[1]])
    rows, match, part = rows[where][kept], match[kept], part[kept]

    rotation = np.zeros((len(places), 1), int)
    if rotations is None:
        rotations = np.eye(field.dims)[None]
    else:
        rotation = nearest(matches.turns, template.mean, rotations, count)
    count = rotation.shape[1]
    scene = (match[:, None] * count + np.arange(count)).ravel()
    order = np.argsort(scene, kind="stable")
    scene, (rows, match, part) = scene[order], (a[order // count] for a in (rows, match, part))
    offsets = field.points[rows] - matches.centres[match]
    # The clutter's count per site is fixed, so a smaller site has a higher intensity.
    side = np.repeat(SITE_ODDS / template.rate / matches.gains, count) ** (1 / field.dims)
    extent = np.outer(side, np.ones(field.dims))
    scenes = Scenes(
        np.einsum("nd,nde->ne", offsets, rotations[rotation.ravel()[scene]]),
        part,
        field.scenes.attributes[rows],
        np.bincount(scene, minlength=rotation.size),
        extent,
        -extent / 2,
        mesh=field.scenes.mesh,
    )
    return Sites(scenes, rows, rotation)


def instances(sought: Sought, field: Field, area: float, method: Method) -> Instances:
    """Every likely pose, with the log odds of an instance there and its best hypothesis."""
    template, rotations = template_of(sought, field, area), sought.rotations
    matches = search(template, field)
    if not len(matches.scores):
        return Instances(matches.scores, matches.centres, matches.rows, np.zeros(0, int))
    model = by_part(sought.model, template)
    scenes, rows, rotation = sites_at(template, field, matches, rotations, _SUMMED_ROTATIONS)
    planned = _planned(model, scenes, method)
    ratios = np.asarray(model.log_ratio(planned), float).reshape(rotation.shape)
    scores = logsumexp(ratios, 1) + np.log(SITE_ODDS / matches.gains)
    scores -= 0 if rotations is None else np.log(len(rotations))
    if sought.rate is None:
        scores -= np.log(template.rate * field.volume)
        scores += np.log(likeliest_count(scores))
    chosen = np.arange(len(ratios)) * rotation.shape[1] + ratios.argmax(1)
    best, positions = (each[chosen] for each in queries.locate(model, scenes, planned))
    rows = np.append(rows, -1)[np.where(best >= 0, best + scenes.starts[chosen, None], -1)]
    shifts, turn = np.nan_to_num(positions.mean(1)), rotation.ravel()[chosen]
    if rotations is not None:
        shifts = np.einsum("mab,mb->ma", rotations[turn], shifts)
    return Instances(scores, matches.centres + shifts, rows, turn)


def _planned(model: "Constellation", scenes: Scenes, method: Method) -> PlannedScenes:
    """The sum runs once, so the time to compile it counts."""
    chosen = choose_method(model, scenes, method, None, 1)
    return plan(model, scenes, chosen, layout_for_reuse(model, [scenes], chosen, 1))


def all_instances(
    every: Sequence[Sought], scenes: Scenes, method: Method
) -> tuple[Field, Instances, Int[np.ndarray, "M"]]:
    """Those of several models, and whose each is. A point goes to the best that has it."""
    field = field_for(every[0].model, scenes)
    area = usual_area(scenes)
    each = [instances(sought, field, area, method) for sought in every]
    parts = max(own.rows.shape[1] for own in each)
    each = [
        own._replace(
            rows=np.pad(own.rows, ((0, 0), (0, parts - own.rows.shape[1])), constant_values=-1)
        )
        for own in each
    ]
    found = Instances(*map(np.concatenate, zip(*each, strict=True)))
    component = np.repeat(np.arange(len(each)), [len(own.scores) for own in each])
    record = np.full(len(field.points) + 1, -np.inf)
    rank = np.argsort(np.argsort(found.scores))[:, None]
    np.maximum.at(record, found.rows, rank)
    rows = np.where(record[found.rows] == rank, found.rows, -1)
    kept = 2 * (rows >= 0).sum(1) > (found.rows >= 0).sum(1)
    return field, Instances(*(a[kept] for a in found._replace(rows=rows))), component[kept]
