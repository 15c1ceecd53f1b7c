"""The steps that both methods take, from a first model to a recognizer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import logsumexp

from cmodel_jax.errors import require
from cmodel_jax.learning.weak_priors import WEAK_PRIORS
from cmodel_jax.methods.calibration import line_after_joining, log_odds_line
from cmodel_jax.methods.membership import Attempt, learn_from_members
from cmodel_jax.methods.posed.examples import Examples
from cmodel_jax.methods.posed.refinement import refine
from cmodel_jax.methods.posed.training import expectation_maximisation
from cmodel_jax.recognizers.base import Recognizer
from cmodel_jax.recognizers.exhaustive import ExhaustiveRecognizer
from cmodel_jax.recognizers.mixed import merge
from cmodel_jax.recognizers.regions import RegionRecognizer, Summed
from cmodel_jax.scenes import Scenes

if TYPE_CHECKING:
    from cmodel_jax.bayes.priors import Priors

# The defaults of both methods.
REGIONS, DIMENSIONS, MAX_SIDE, STEPS = 190, 40, 360, 250

_ITERATIONS = 6


class Trained(NamedTuple):
    summed: Summed
    examples: Examples
    history: Float[np.ndarray, "iterations"]  # of EM
    line: tuple[float, float]  # from log R to log odds
    loss: float  # the cross-entropy of its calibrated odds, on the held-out scenes
    trials: tuple[tuple[tuple[str, ...], float], ...] = ()  # all that it was the best of


class Recipe(NamedTuple):
    method: str
    steps: int  # of refinement
    priors: "Priors | None"
    rng: np.random.Generator

    def check(self, parts: int, most: int) -> None:
        name = f"the method {self.method}"
        require(2 <= parts <= most, f"{name} takes 2 to {most} parts, not {parts}")
        require(self.steps >= 0, "steps must not be negative")
        if self.priors:
            require(
                [*self.priors.named] == [*self.priors.for_any_size().named] == ["presence"],
                f"{name} takes only one prior for all parts on presence: for others, pass its model"
                " to cm.fit as init",
            )

    def recognizer(
        self,
        examples: Examples,
        kinds: Bool[np.ndarray, "K I"],
        trials: Callable[[Examples], Iterable[Trained]],
        max_side: int,
    ) -> Recognizer:
        """A component for each kind of image, from the best of its `trials`.

        All share the regions' basis and the clutter.
        """

        def best(own: np.ndarray) -> Trained:
            """Only the best so far keeps its scenes, which are large."""
            losses = []

            def loss(trained: Trained) -> float:
                losses.append((trained.examples.detector.kinds, trained.loss))
                return trained.loss

            winner = min(trials(examples.among(own)), key=loss)
            return winner._replace(trials=tuple(sorted(losses, key=lambda pair: pair[1])))

        def log_odds(trained: Trained) -> np.ndarray:
            _, positive, negative = trained.examples
            scenes = Scenes.concatenate([positive.originals, negative.originals[negative.tested]])
            return np.polyval(trained.line, trained.summed.log_ratio(scenes))

        def attempt(kinds: np.ndarray) -> Attempt[list[Trained]]:
            every = list(map(best, kinds))
            scores, clutter = np.split(logsumexp([*map(log_odds, every)], 0), [kinds.shape[1]])
            return Attempt(every, scores, clutter, sum(len(own.trials) for own in every))

        every, told = learn_from_members(attempt, kinds, examples.positive.tested)
        members = [self._finished(own, max_side) for own in every]
        return replace(merge(members) if len(members) > 1 else members[0], report=told)

    def train(self, start: Summed, examples: Examples) -> Trained:
        scenes = examples.positive.train
        priors = self.priors.for_em(start.model, scenes) if self.priors else WEAK_PRIORS
        summed, history = expectation_maximisation(start, scenes, _ITERATIONS, priors)
        summed = self._refined(summed, scenes, examples, self.steps)
        positive, negative = (summed.log_ratio(side.held) for side in examples[1:])
        slope, intercept = log_odds_line(positive, negative)
        missed = np.logaddexp(0, -slope * positive - intercept).mean()
        alarms = np.logaddexp(0, slope * negative + intercept).mean()
        return Trained(summed, examples, history, (slope, intercept), float(missed + alarms) / 2)

    def _finished(self, best: Trained, max_side: int) -> RegionRecognizer:
        """The held-out images of the object are scored, and then the last steps learn them too."""
        before, examples, history, *_ = best
        detector, positive, negative = examples
        every = Scenes.concatenate([positive.train, positive.held])
        after = self._refined(before, every, examples, self.steps // 2)
        common: dict[str, Any] = {
            "method": self.method,
            "max_side": max_side,
            "history": history,
            "model": jax.device_put(after.model),
        }
        unseen = float(after.model.presence.log_terms(0)[0][:, 0].sum())

        def line(positives: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> dict[str, Any]:
            slope, intercept = line_after_joining(positives, earlier, later, unseen)
            return {"slope": slope, "intercept": intercept}

        exhaustive = None
        if after.is_star and not detector.oriented:
            last = ExhaustiveRecognizer(**common, slope=1, intercept=0, basis=detector.basis)
            first = replace(last, model=before.model)
            scored = (first, positive), (first, negative), (last, negative)
            exhaustive = replace(last, **line(*(r.score(side.held_images) for r, side in scored)))
        summed = (before, positive), (before, negative), (after, negative)
        own = line(*(s.log_ratio(side.held) for s, side in summed))
        return RegionRecognizer(
            **common, **own, detector=detector, exhaustive=exhaustive, trials=best.trials
        )

    def _refined(self, summed: Summed, positive: Scenes, examples: Examples, steps: int) -> Summed:
        if not steps:
            return summed
        negative = Scenes.concatenate([examples.negative.train, examples.positive.unused])
        return refine(summed, positive, negative, steps, self.rng)
