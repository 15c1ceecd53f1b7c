"""Choose which types become parts (section 6.3.4 of the thesis)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy.special import logsumexp

from cmodel_jax.errors import require
from cmodel_jax.learning.em import CHUNK
from cmodel_jax.learning.fitting import fit
from cmodel_jax.learning.trials import Criterion, Trial, Trials, clutter_of, smooth_auc
from cmodel_jax.learning.weak_priors import GivenPriors
from cmodel_jax.model.assignment import MAX_COMPONENTS
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import data_without_plan
from cmodel_jax.model.mixture import Mixture, among_clutter_of
from cmodel_jax.progress import bar
from cmodel_jax.scenes import Scenes

Strategy = Literal["best-individual", "forward", "add-one-take-one", "floating"]
Evaluate = Callable[[Sequence[tuple[int, ...]], Trial], list[Trial]]

_MAX_SWEEPS = 2  # of add-one-take-one over all parts


class Selection(NamedTuple):
    """The chosen types are `model.part_types`, or those of each of its components."""

    model: Constellation | Mixture
    score: float  # the smoothed validation AUC, or 1 - E_opt


def select_parts(
    scenes: Scenes,
    background: Scenes,
    parts: int,
    *,
    key: PRNGKeyArray,
    components: int = 1,
    strategy: Strategy = "add-one-take-one",
    criterion: Criterion = "auc",
    validation: Scenes | None = None,
    shortlist: int = 48,
    min_distance: float = 0.0,
) -> Selection:
    """Choose `parts` different types, and fit a translation-invariant model to them.

    The shape is learned from `scenes`, and the clutter from `background`.

    Parameters
    ----------
    components : of a mixture. Each chooses in the scenes that the others leave unexplained (8.3.3)
    criterion : the area under the ROC curve of `validation` against `background`, or E_opt
    validation : scenes with the object; by default "auc" holds out a random third of `scenes`
    shortlist : only this many types, those that do best alone, are tried together
    min_distance : a choice whose parts come closer than this loses to any other
    """
    require(len(scenes) > 1 and len(background), "selection needs two scenes and a background")
    require(validation is None or len(validation), "there are no validation scenes")
    require(components in range(1, MAX_COMPONENTS + 1), f"components is 1 to {MAX_COMPONENTS}")
    require(components == 1 or criterion == "auc", "a mixture's parts are chosen by 'auc'")
    if validation is None and criterion == "auc":
        held_out = np.asarray(jax.random.permutation(key, len(scenes))) % 3 == 0
        scenes, validation = scenes[~held_out], scenes[held_out]
    # Joining the sets gives named types the same numbers in all.
    sets = [scenes, scenes[:0] if validation is None else validation, background]
    joined, stops = Scenes.concatenate(sets), np.cumsum([len(each) for each in sets])
    scenes, validation, background = map(
        joined.__getitem__, np.split(np.arange(stops[-1]), stops[:2])
    )
    trials = Trials(scenes, validation, background, parts, criterion, min_distance, key)
    chosen = [search(trials, strategy, shortlist)]
    if components == 1:
        return Selection(_in_pool(chosen[0], background, joined), chosen[0].score)

    def ratios() -> list[np.ndarray]:
        """Of each component so far, in the training, validation and background scenes."""
        each = [_in_pool(trial, background, joined).log_ratio(joined) for trial in chosen]
        return np.split(np.array(each), stops[:2], 1)

    while len(chosen) < components:
        *positive, negative = (logsumexp(each, 0) for each in ratios())
        left = (_unexplained(each, negative, components) for each in positive)
        chosen.append(search(trials.among(*left), strategy, shortlist))
    # The first choices had to serve the later components' scenes too.
    for k in [*range(components)] * _MAX_SWEEPS:
        own = [np.flatnonzero(each.argmax(0) == k) for each in ratios()[:2]]
        if min(map(len, own)) > 1:
            chosen[k] = search(trials.among(*own), strategy, shortlist)
    mixture = fit_together(chosen, scenes, background)
    _, *sides = np.split(np.asarray(mixture.log_ratio(joined)), stops[:2])
    return Selection(mixture, smooth_auc(*sides))


def fit_together(
    chosen: Sequence[Trial], scenes: Scenes, background: Scenes, priors: GivenPriors | None = None
) -> Mixture:
    """EM on the mixture of these choices. Its clutter is then the background's."""
    joined = Scenes.concatenate([scenes, background])
    start = Mixture([_in_pool(trial, background, joined) for trial in chosen])
    fitted = fit(scenes, init=start, priors=priors, tol=1e-3).model
    first = start.components[0]
    return replace(fitted, components=[among_clutter_of(each, first) for each in fitted.components])


def refitted_together(
    chosen: Sequence[Trial], scenes: Scenes, background: Scenes, priors: GivenPriors | None
) -> list[Trial]:
    """The trials, with the shapes and presences that `fit_together` gives them."""
    fitted = fit_together(chosen, scenes, background, priors).components
    return [
        trial._replace(model=replace(trial.model, shape=own.shape, presence=own.presence))
        for trial, own in zip(chosen, fitted, strict=True)
    ]


def _in_pool(chosen: Trial, background: Scenes, pool: Scenes) -> Constellation:
    """The trial's model, for scenes with all the types."""
    data = data_without_plan(background, chosen.types, pool.n_types)
    clutter, attributes = clutter_of(chosen.model, data)
    shape, presence = chosen.model.shape, chosen.model.presence
    return Constellation(chosen.types, shape, presence, clutter, attributes, pool.type_names)


def _unexplained(ratios: np.ndarray, negative: np.ndarray, components: int) -> np.ndarray:
    """The scenes that score like background, and at least half of a component's even share."""
    count = max((ratios < np.quantile(negative, 0.95)).sum(), len(ratios) // (2 * components), 2)
    return np.sort(np.argsort(ratios)[:count])


def search(
    trials: Trials, strategy: Strategy, shortlist: int, larger: Trials | None = None
) -> Trial:
    """The best choice that the strategy finds, with EM run for longer.

    It then grows to the size of `larger` a part at a time, which costs far less than a search.
    """
    require(strategy in STRATEGIES, f"strategy is {strategy!r}, not one of {list(STRATEGIES)}")
    parts, types = len(trials.family.part_types), np.unique(trials.train.types).tolist()
    total = len((larger or trials).family.part_types)
    more = total - parts
    require(total <= len(types), f"{total} parts cannot be chosen from {len(types)} types")
    rounds = (1 if strategy == "best-individual" else 2 * parts + 1) + more
    with bar("Choosing parts", rounds) as advance:

        def evaluate(choices: Sequence[tuple[int, ...]], parent: Trial | None) -> list[Trial]:
            results = trials(choices, parent)
            advance(1)
            return results

        singles = evaluate([(t,) for t in types], None)
        ranked = sorted(singles, key=lambda trial: -trial.score)[: max(shortlist, total)]
        best = STRATEGIES[strategy](evaluate, ranked, parts)
        trials = larger or trials
        for _ in range(more):
            best = _add_best(evaluate, ranked[: max(shortlist * 2 // 3, total)], best.types, best)
    (best,) = trials([best.types], best, CHUNK)
    return best._replace(model=jax.device_put(best.model))


def best_individual(evaluate: Evaluate, ranked: list[Trial], parts: int) -> Trial:
    """The types that do best alone."""
    return evaluate([tuple(single.types[0] for single in ranked[:parts])], ranked[0])[0]


def forward(evaluate: Evaluate, ranked: list[Trial], parts: int) -> Trial:
    """From the best type, keep adding the one that helps most."""
    current = ranked[0]
    while len(current.types) < parts:
        current = _add_best(evaluate, ranked, current.types, current)
    return current


def add_one_take_one(evaluate: Evaluate, ranked: list[Trial], parts: int) -> Trial:
    """From the forward choice, replace each part in turn by the best other, while that helps."""
    current, unchanged = forward(evaluate, ranked, parts), 1
    for turn in range(_MAX_SWEEPS * parts):
        if unchanged == parts:
            break
        place = turn % parts
        kept = current.types[:place] + current.types[place + 1 :]
        found = _add_best(evaluate, ranked, kept, current, place)
        improved = found.score > current.score
        unchanged = 1 if improved and found.types != current.types else unchanged + 1
        current = found if improved else current
    return current


def floating(evaluate: Evaluate, ranked: list[Trial], parts: int) -> Trial:
    """After each addition, drop parts for as long as that beats the best choice of their number."""
    current, best = ranked[0], {1: ranked[0]}
    while len(current.types) < parts:
        added = _add_best(evaluate, ranked, current.types, current)
        size = len(added.types)
        current = best[size] = _best([added, best.get(size, added)])
        while size > 2:
            fewer = [tuple(t for t in current.types if t != dropped) for dropped in current.types]
            found, record = _best(evaluate(fewer, current)), best[size - 1]
            if found.score <= record.score or set(found.types) == set(record.types):
                break
            size -= 1
            current = best[size] = found
    return current


def _add_best(
    evaluate: Evaluate,
    ranked: list[Trial],
    kept: tuple[int, ...],
    parent: Trial,
    place: int | None = None,
) -> Trial:
    place = len(kept) if place is None else place
    others = [single.types for single in ranked if single.types[0] not in kept]
    return _best(evaluate([kept[:place] + other + kept[place:] for other in others], parent))


def _best(trials: Iterable[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.score)


STRATEGIES = {
    "best-individual": best_individual,
    "forward": forward,
    "add-one-take-one": add_one_take_one,
    "floating": floating,
}
