"""Fit a model to scenes whose true hypotheses are known (section 7.2 of the thesis)."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cmodel_jax.errors import require
from cmodel_jax.learning.em import Known
from cmodel_jax.learning.runs import FitResult, Runner, result_of
from cmodel_jax.learning.starts import Covariance, Family
from cmodel_jax.learning.units import from_unit_spread, to_unit_spread
from cmodel_jax.model.constellation import number_parts
from cmodel_jax.model.data import data_without_plan
from cmodel_jax.model.shape import Invariance
from cmodel_jax.scenes import Scenes


def fit_supervised(
    scenes: Scenes,
    hypotheses: ArrayLike,
    part_types: Any,
    *,
    invariance: Invariance = "translation",
    presence: Literal["independent", "joint"] = "independent",
    covariance: Covariance = "full",
    max_iter: int = 1000,
    tol: float = 1e-6,
) -> FitResult:
    """Learn from labelled points. The other parameters are those of `fit`.

    `hypotheses[i][f]` is the index of part f's point in scene i, or -1 if it is missing, as
    `Constellation.sample` returns it. EM runs over the positions of the missing parts only.
    """
    family = Family(*number_parts(part_types, scenes.type_names), invariance, presence, covariance)
    scaled = to_unit_spread(scenes, family)
    rows = _rows(scenes, np.asarray(hypotheses), family.part_types)
    data = data_without_plan(scaled, family.part_types)
    mean = np.zeros((rows.shape[1], scenes.dims))
    model = family.start(mean, np.eye(mean.size), data)  # type: ignore[arg-type]
    runner = Runner.in_one_program(data, tol, Known(rows))  # type: ignore[arg-type]
    return from_unit_spread(result_of(runner.finish([model], max_iter)), scenes, family)


def _rows(scenes: Scenes, hypotheses: np.ndarray, part_types: tuple[int, ...]) -> np.ndarray:
    """Check the hypotheses, and index them into all the scenes' points."""
    shape = (len(scenes), len(part_types))
    require(
        hypotheses.shape == shape and hypotheses.dtype.kind in "iu",
        f"hypotheses must be integers of shape {shape}",
    )
    present = hypotheses >= 0
    rows = np.where(present, hypotheses.astype(int) + scenes.starts[:, None], -1)
    wrong_type = present & (scenes.types.take(rows, mode="clip") != part_types)
    repeated = present & ((rows[:, :, None] == rows[:, None]).sum(2) > 1)
    for bad, cause in (
        ((hypotheses < -1) | (hypotheses >= scenes.sizes[:, None]), "no such point"),
        (wrong_type, "the point has another type"),
        (repeated, "another part has the same point"),
    ):
        scene, part = np.unravel_index(bad.argmax(), shape)
        require(not bad.any(), f"scene {scene}, part {part}: {cause}")
    return rows
