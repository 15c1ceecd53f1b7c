"""Fit motifs over windows: grow a template, centre a site on each match, and run EM on those."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float

from cmodel_jax.errors import NothingLearnedWarning, require
from cmodel_jax.inference.local.field import Field
from cmodel_jax.inference.local.matching import claims
from cmodel_jax.inference.local.rotations import nearest
from cmodel_jax.inference.local.template import Template
from cmodel_jax.learning.checkpoint import UNSAVED
from cmodel_jax.learning.mixture_priors import MixturePriors
from cmodel_jax.learning.motifs.growth import Grower, Grown
from cmodel_jax.learning.motifs.ticks import dithered
from cmodel_jax.learning.runs import FitResult, Runner, result_of
from cmodel_jax.learning.starts import Family
from cmodel_jax.learning.units import require_points_of
from cmodel_jax.learning.weak_priors import GivenPriors
from cmodel_jax.model.attributes import clutter_fields
from cmodel_jax.model.choice import Method
from cmodel_jax.model.clutter import PoissonClutter
from cmodel_jax.model.component import as_floats
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import data_without_plan
from cmodel_jax.model.mixture import Mixture, among_clutter_of
from cmodel_jax.model.motifs import Motifs
from cmodel_jax.model.presence import IndependentPresence
from cmodel_jax.model.sites import (
    CROWDED,
    SITE_ODDS,
    Sought,
    by_part,
    check_local,
    field_for,
    sites_at,
    template_of,
    usual_area,
)
from cmodel_jax.scenes import Scenes

_FRAMES = 100  # matches whose frames are tried as the model's


class _AmongFixedClutter(MixturePriors):
    """Sites were chosen for their points, so they say nothing of the clutter."""

    def m_step(self, model: Any, statistics: Any) -> Any:
        moved = super().m_step(model, statistics)
        return replace(moved, components=[among_clutter_of(*moved.components, *model.components)])


class MotifFitter(NamedTuple):
    scenes: Scenes
    rotations: Float[np.ndarray, "K D D"] | None
    method: Method
    priors: GivenPriors | None
    max_iter: int
    tol: float
    rng: np.random.Generator

    def fit(self, starts: Sequence[Family] | Sequence[Constellation]) -> FitResult:
        """Each component learns from the points that those before it leave."""
        for name in self.priors.named if self.priors else ():
            is_measured = name.startswith("clutter") or name in ("share", "weights")
            require(not is_measured, f"motifs take no prior on {name}")
        first, area = starts[0], usual_area(self.scenes)
        field = (
            Field.of(self.scenes) if isinstance(first, Family) else field_for(first, self.scenes)
        )
        field, results, templates = dithered(field, self.rng), list[FitResult](), list[Template]()
        types = field.scenes.n_types if isinstance(first, Family) else first.clutter.n_types
        for start in starts:
            template, matches = grown = self._grown(start, field, area)
            if grown.merit <= 0:
                message = f"nothing recurs clearly, so component {len(results)} is probably chance"
                warnings.warn(message, NothingLearnedWarning, stacklevel=3)
            keep, likely = np.ones(len(field.points), bool), matches.at(matches.scores > 0)
            keep[likely.rows[claims(likely)]] = False
            rest = field.where(keep)
            intensities = rest.intensities_of(types)
            template = template._replace(intensities=intensities)
            results.append(self._refined(start, Grown(template, matches), field))
            templates.append(template)
            field = rest
        clutter = PoissonClutter(intensities * area, area)
        model = Motifs(
            [eqx.tree_at(lambda m: m.clutter, result.model, clutter) for result in results],
            np.array([template.rate * area for template in templates]),
            area,
            self.rotations,
            np.array([field.dispersion(template.radius) for template in templates]),
        )
        history = np.concatenate([result.history for result in results])
        converged, estimated = zip(*(result[2:] for result in results), strict=True)
        return FitResult(model, history, all(converged), any(estimated))

    def _grown(self, start: Family | Constellation, field: Field, area: float) -> Grown:
        rotates = self.rotations is not None
        if isinstance(start, Constellation):
            check_local(start)
            template = template_of(Sought(start, rotations=self.rotations), field, area)
            return Grower(field, reach_of(self.scenes), rotates, None).searched(template)
        grown = grown_from(field, reach_of(self.scenes), rotates, start.part_types, self.rng)
        require(grown, "no points of these types lie within a window of each other")
        assert grown
        grown = _in_order(grown, start.part_types)
        return grown if self.rotations is None else _framed(grown, self.rotations)

    def _refined(self, start: Family | Constellation, grown: Grown, field: Field) -> FitResult:
        template, matches = grown
        model = start if isinstance(start, Constellation) else self._model(start, template, field)
        if not len(matches.scores):
            return FitResult(model, np.zeros(0), True, False)
        scenes = sites_at(template, field, matches, self.rotations).scenes
        mixture = Mixture([by_part(model, template)], share=SITE_ODDS)
        bound = _AmongFixedClutter.of(mixture, scenes, self.priors, False)
        runner = Runner.of(mixture, scenes, self.method, self.tol, 10, UNSAVED, bound)
        result = result_of(runner.finish(bound.starts([mixture]), self.max_iter))
        (own,) = result.model.components
        attributes: Any = own.attributes
        if attributes is not None:
            attributes = replace(attributes, **clutter_fields(model.attributes))
        model = replace(model, shape=own.shape, presence=own.presence, attributes=attributes)
        return result._replace(model=model)

    def _model(self, family: Family, template: Template, field: Field) -> Constellation:
        variances = template.std**2
        if self.rotations is not None:  # the nearest rotation is off by about a radian over this
            steps = len(self.rotations) ** (1 / 3) if field.dims == 3 else len(self.rotations) / 2
            variances = variances + (template.radius / steps) ** 2
        family = family._replace(part_types=tuple(template.types.tolist()))
        data = data_without_plan(field.scenes, family.part_types, len(template.intensities))
        model = family.start(template.mean, np.diag(np.repeat(variances, field.dims)), data)  # type: ignore[arg-type]
        if family.presence == "joint":
            return model
        return eqx.tree_at(
            lambda m: m.presence, model, IndependentPresence(as_floats(template.presence))
        )


def reach_of(scenes: Scenes) -> float:
    require(
        scenes.parents is not None or scenes.sizes.max() <= CROWDED,
        "pass scenes.windows(size), with a size of about twice the motif's",
    )
    return float(scenes.extent.max())


def grown_from(
    field: Field, reach: float, rotates: bool, part_types: Sequence[int], rng: np.random.Generator
) -> Grown | None:
    """Without `part_types`, the data choose them."""
    require(len(part_types) != 1, "a motif needs two or more parts")
    require_points_of(field.scenes, part_types, field.scenes.type_names)
    return Grower(field, reach, rotates, Counter(part_types) or None).best(rng)


def _in_order(grown: Grown, part_types: Sequence[int]) -> Grown:
    """That of `part_types`, and otherwise along the first axis."""
    template, matches = grown
    order = np.argsort(template.mean[:, 0])
    if part_types:
        require(len(order) == len(part_types), "some of the parts' types never lie near the others")
        order[np.argsort(part_types, kind="stable")] = order[
            np.argsort(template.types[order], kind="stable")
        ]
    matches = matches._replace(rows=matches.rows[:, order], shares=matches.shares[:, order])
    return Grown(template.of_parts(order), matches)


def _framed(grown: Grown, rotations: np.ndarray) -> Grown:
    """Turned so that its matches lie nearest to the rotations, which may cover only some angles."""
    template, matches = grown
    turns = matches.turns[:_FRAMES]

    def closeness(frame: np.ndarray) -> float:
        own = turns @ frame.T
        chosen = nearest(own, template.mean @ frame.T, rotations, 1)[:, 0]
        return float((own * rotations[chosen]).sum())

    frame = max(rotations[len(rotations) // 2].T @ turns, key=closeness, default=rotations[0])
    turned = template._replace(mean=template.mean @ frame.T)
    return Grown(turned, matches._replace(turns=matches.turns @ frame.T))
