"""Constellations whose instances are scattered over a long recording or a large field."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from cmodel_jax import storage
from cmodel_jax.errors import require
from cmodel_jax.inference.local.rotations import as_rotations
from cmodel_jax.model import finding
from cmodel_jax.model.choice import Method
from cmodel_jax.model.component import as_floats, concrete
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.mixture import check_alike
from cmodel_jax.model.sites import Sought, all_instances, check_local
from cmodel_jax.scenes import Scenes


class Motifs(eqx.Module):
    """Each component's instances are a Poisson process, with mean `counts` in a window of `area`.

    Parameters
    ----------
    rotations : (K, D, D) matrices, or a number to spread evenly. An instance takes any one
    dispersions : for each component, the variance of a factor that all types' intensities share
        over a stretch of its size, as in bursts
    """

    components: tuple[Constellation, ...]
    counts: Float[Array, "C"]
    area: float = eqx.field(static=True)
    rotations: Float[Array, "K D D"] | None
    dispersions: Float[Array, "C"]

    def __init__(
        self,
        components: Sequence[Constellation],
        counts: ArrayLike,
        area: float,
        rotations: Any = None,
        dispersions: ArrayLike = 0.0,
    ) -> None:
        check_alike(components)
        self.components, self.area = tuple(components), float(area)
        require(0 < self.area < np.inf, "area must be positive")
        for component in components:
            check_local(component)
        for name, given in ("counts", counts), ("dispersions", dispersions):
            fits = np.shape(given) in ((), (len(components),))
            require(fits, f"{name} must be one number, or one for each component")
            known = concrete(as_floats(given), name)
            require(known is None or (known >= 0).all(), f"{name} must not be negative")
        self.counts, self.dispersions = (
            jnp.broadcast_to(as_floats(given), len(components)) for given in (counts, dispersions)
        )
        dims = components[0].shape.mean.shape[1]  # type: ignore[attr-defined]
        self.rotations = None if rotations is None else as_floats(as_rotations(rotations, dims))

    @property
    def share(self) -> float:
        """Of the windows that hold the centre of an instance."""
        return float(-np.expm1(-np.sum(self.counts)))

    @property
    def part_types(self) -> list[list[int] | list[str]]:
        """Each component's, as names if the types have them."""
        names = self.components[0].type_names
        return [
            [names[t] for t in own.part_types] if names else list(own.part_types)
            for own in self.components
        ]

    def find(
        self, scenes: Scenes, threshold: float = 0.0, method: Method = "auto"
    ) -> dict[str, np.ndarray]:
        """Every instance once, as the table of `Constellation.find`. `scenes` may be windows.

        The score is the log odds of an instance there. If there are rotations, the column
        `rotation` indexes the likeliest.
        """
        return finding.find_locally(self.sought, scenes, threshold, method)

    def log_ratio(self, scenes: Scenes, method: Method = "auto") -> Float[np.ndarray, "I"]:
        """log p(scene | any number of instances) - log p(scene | clutter), for each on its own."""
        apart = replace(scenes, indices=None, parents=None)
        field, found, _ = all_instances(self.sought, apart, method)
        gains = np.bincount(
            field.scene_at(found.centres), np.logaddexp(0, found.scores), len(apart)
        )
        return gains - scenes.extent.prod(1) / self.area * float(self.counts.sum())

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    @property
    def sought(self) -> list[Sought]:
        rotations = None if self.rotations is None else np.asarray(self.rotations, float)
        each = zip(self.components, self.counts.tolist(), self.dispersions.tolist(), strict=True)
        return [
            Sought(model, max(count, 1e-30) / self.area, dispersion, rotations)
            for model, count, dispersion in each
        ]
