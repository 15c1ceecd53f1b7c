"""Fit a model to unlabelled scenes: EM from several starts."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from cmodel_jax.errors import require
from cmodel_jax.inference.local.rotations import as_rotations
from cmodel_jax.inference.xla import make_room
from cmodel_jax.learning.checkpoint import Checkpoint
from cmodel_jax.learning.motifs.fitting import MotifFitter
from cmodel_jax.learning.restarts import TRIAL_ITERATIONS, Restarts, bind
from cmodel_jax.learning.runs import FitResult, Runner, result_of
from cmodel_jax.learning.starts import ClutterKind, Covariance, Family, is_auto, seed_of
from cmodel_jax.learning.units import from_unit_spread
from cmodel_jax.learning.weak_priors import GivenPriors
from cmodel_jax.model.assignment import MAX_COMPONENTS
from cmodel_jax.model.choice import Method
from cmodel_jax.model.constellation import Constellation, number_parts
from cmodel_jax.model.mixture import Mixture
from cmodel_jax.model.motifs import Motifs
from cmodel_jax.model.planning import each_batch
from cmodel_jax.model.shape import Invariance
from cmodel_jax.scenes import Scenes

# Restarts see no more of the data than this.
_SAMPLE_SCENES, _SAMPLE_POINTS = 2000, 1_000_000


def fit(
    scenes: Scenes | Iterable[Scenes],
    part_types: Any = None,
    *,
    key: PRNGKeyArray | None = None,
    invariance: Invariance = "translation",
    presence: Literal["independent", "joint"] = "independent",
    covariance: Covariance = "full",
    clutter: ClutterKind = "poisson",
    components: int | Literal["auto"] | None = None,
    share: float | Literal["learn"] | None = None,
    rotations: Any = None,
    method: Method = "auto",
    priors: GivenPriors | None = None,
    init: Constellation | Mixture | Motifs | None = None,
    n_init: int | None = None,
    max_iter: int = 1000,
    tol: float = 1e-4,
    checkpoint: str | os.PathLike | None = None,
) -> FitResult:
    """Learn a model from scenes that hold the object somewhere.

    Attributes of the points, if they have any, are modelled as Gaussian. The model is a `Mixture`
    if `components` or `share` is given, or a prior on the share, and otherwise a `Constellation`.
    Over `Scenes.windows`, or with `rotations`, it is `Motifs`, whose share is always learned.

    Parameters
    ----------
    scenes : `Scenes`, or batches of them that can be iterated over again and again
    part_types : (F,) the type of each part, as numbers or names; or such a list for each component.
        Over windows, "auto" chooses them from the data
    key : for drawing the starts; seed 0 if not given
    covariance : "full", "diagonal", or "star" with part 0 as the landmark
    clutter : "poisson", or "overdispersed" for counts that vary more than that
    components : of a mixture; "auto" adds them for as long as BIC improves
    share : of the scenes that hold an object, or "learn"; by default all do
    rotations : that the object may take: (K, D, D) matrices, or a number to spread evenly
    method : as in `log_ratio`, but where "auto" would search, each E-step takes one small sample
    priors : `cm.bayes.Priors`, which make the result the posterior's mode
    init : a model to start from instead, whose part types and components are kept
    n_init : the starts for each component: by default 32 if the sum is exact, and otherwise 4
    max_iter : a `ConvergenceWarning` is raised if the best run has not converged by then
    tol : a run has converged when an iteration gains less than this per scene
    checkpoint : a file that keeps the progress; the same call resumes from it
    """
    require((n_init is None or n_init > 0) and max_iter > 0, "n_init and max_iter must be positive")
    require(
        not isinstance(scenes, Iterator),
        "an iterator can be read only once, and EM reads its batches at every step: pass a"
        " sequence, or an object with __iter__",
    )
    make_room()
    seed = seed_of(key)
    rng = np.random.default_rng(seed)
    kinds = invariance, "joint" if priors and priors.need_a_table else presence, covariance, clutter
    if (
        getattr(scenes, "parents", None) is not None
        or rotations is not None
        or isinstance(init, Motifs)
    ):
        require(isinstance(scenes, Scenes), "motifs are learned from Scenes, not from batches")
        assert isinstance(scenes, Scenes)
        require(len(scenes.points), "there are no points to fit")
        refused = {
            "invariance": invariance != "translation",
            "clutter": clutter != "poisson",
            "components": components == "auto",
            "share": share not in (None, "learn"),
            "n_init": n_init,
            "checkpoint": checkpoint,
        }
        for name, is_given in refused.items():
            require(not is_given, f"over windows or rotations, fit does not take this {name}")
        rotations = getattr(init, "rotations", None) if rotations is None else rotations
        turns = None if rotations is None else as_rotations(rotations, scenes.dims)
        fitter = MotifFitter(scenes, turns, method, priors, max_iter, tol, rng)
        if init is not None:
            return fitter.fit(_each(_checked(init, part_types, components)))
        return fitter.fit(_families(part_types, components, scenes.type_names, *kinds))
    require(not is_auto(part_types), "the data choose part_types only for scenes.windows(size)")
    sample, is_whole = _sample(scenes, rng)
    require(len(sample), "there are no scenes to fit")
    named = priors.named if priors else {}
    is_share = share in (None, "learn") or (isinstance(share, Real) and 0 < share <= 1)
    require(is_share, f"share is {share!r}, not 'learn' or a number above 0 and up to 1")
    if "share" in named:
        require(share in (None, "learn"), "give share or a prior on it, not both")
        share = "learn"
    mixes = components is not None or share is not None
    trial = min(max_iter, TRIAL_ITERATIONS)
    settings = kinds, components, share, method, n_init, tol, trial, priors and priors.fingerprint()
    if init is None:
        families = _families(part_types, components, sample.type_names, *kinds)
        saved = Checkpoint(checkpoint, scenes, (families, seed, settings))
        restarts = Restarts(sample, method, priors, n_init, max_iter, tol, saved, rng)
        if mixes or np.ndim(next(iter(part_types))):
            held = None if share == "learn" else float(share or 1)
            several = all(len(family.part_types) > 1 for family in families)
            require(held or several, "a share cannot be told from the presence of a single part")
            run = restarts.mixture(families, held, components == "auto")
        else:
            run = restarts.one(families[0])
        result = result_of(run, warn=is_whole)
        result = result if priors else from_unit_spread(result, sample, families[0])
        if is_whole:
            return result
        init = result.model
    else:
        init = _going_on(_checked(init, part_types, components), components, share)
        described = [own.part_types for own in _each(init)], jax.tree.leaves(init)
        saved = Checkpoint(checkpoint, scenes, (described, settings))
    bound = bind(priors, init, sample, share == "learn")
    runner = Runner.of(init, scenes, method, tol, max_iter, saved, bound)  # type: ignore[arg-type]
    return result_of(runner.finish(bound.starts([init]), max_iter))


def _sample(scenes: Scenes | Iterable[Scenes], rng: np.random.Generator) -> tuple[Scenes, bool]:
    """The scenes for restarts, and whether they are all there is. A stream gives its first."""
    is_whole = True
    if not isinstance(scenes, Scenes):
        held: list[Any] = []
        for batch in each_batch(scenes):
            require(isinstance(batch, Scenes), "fit takes Scenes, not a plan")
            require(
                getattr(batch, "parents", None) is None,
                "join batches of windows with Scenes.concatenate",
            )
            count, points = sum(map(len, held)), sum(len(each.points) for each in held)
            if not (is_whole := count < _SAMPLE_SCENES and points < _SAMPLE_POINTS):
                break
            held.append(batch)
        scenes = Scenes.concatenate(held)
    size = min(_SAMPLE_SCENES, math.ceil(len(scenes) * _SAMPLE_POINTS / max(len(scenes.points), 1)))
    if len(scenes) <= size:
        return scenes, is_whole
    return scenes[np.sort(rng.choice(len(scenes), size, replace=False))], False


def _families(
    part_types: Any, components: int | str | None, names: Any, *kinds: Any
) -> list[Family]:
    """One for each component, or for as many as "auto" may choose."""
    require(part_types is not None, "give part_types, or a model as init")
    is_count = components in range(1, MAX_COMPONENTS + 1)
    require(
        is_count or components in (None, "auto"), f"components is 1 to {MAX_COMPONENTS} or 'auto'"
    )
    if is_auto(part_types):
        return [Family((), names, *kinds)] * int(components or 1)
    if len(part_types) and all(np.ndim(own) for own in part_types):
        require(
            components in (None, "auto", len(part_types)),
            f"part_types lists {len(part_types)} components, not {components}",
        )
    else:
        part_types = [part_types] * (
            MAX_COMPONENTS if components == "auto" else int(components or 1)
        )
    return [Family(*number_parts(own, names), *kinds) for own in part_types]


def _each(model: Any) -> list[Constellation]:
    return list(model.components) if isinstance(model, Mixture | Motifs) else [model]


def _checked(init: Any, part_types: Any, components: Any) -> Any:
    each = _each(init)
    require(components in (None, len(each)), f"init has {len(each)} components, not {components}")
    if part_types is not None:
        given = _families(part_types, len(each), each[0].type_names)
        same = [own.part_types for own in given] == [own.part_types for own in each]
        require(same, "part_types differ from those of init")
    return init


def _going_on(init: Any, components: Any, share: Any) -> Any:
    """`init`, as a mixture if the other arguments ask for one."""
    if share is None and components is None:
        return init
    mixture = init if isinstance(init, Mixture) else Mixture([init])
    if share == "learn":  # EM cannot leave a share of 1
        share = min(float(mixture.share), 0.99)
    return mixture if share is None else replace(mixture, share=share)
