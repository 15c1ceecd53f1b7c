"""Draws from a posterior, and what they predict."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import logsumexp

from cmodel_jax import storage
from cmodel_jax.bayes.labels import exchangeable, relabel
from cmodel_jax.bayes.named import with_parameters
from cmodel_jax.bayes.target import Target, parameters_at
from cmodel_jax.errors import require
from cmodel_jax.inference.exact import Exact
from cmodel_jax.inference.xla import wide_jit
from cmodel_jax.model.choice import Method
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.data import Data
from cmodel_jax.model.planning import AnyScenes, plan_each
from cmodel_jax.model.queries import batch_evidence, may_estimate, warn_of_estimates
from cmodel_jax.scenes import Scenes

_GROUP = 50  # draws in one call
_CHECKED_DRAWS = 4


@dataclass(frozen=True, eq=False, repr=False)
class PosteriorDraws:
    """What `nuts` and `svi` return. The draws are centred and relabelled to match `mode`."""

    mode: Constellation  # EM's, which also holds the fixed parameters
    names: tuple[str, ...]
    values: tuple[Float[np.ndarray, "chains draws ..."], ...]
    diverging: Bool[np.ndarray, "chains draws"]

    @property
    def samples(self) -> dict[str, Float[np.ndarray, "chains draws ..."]]:
        """The draws of each parameter that is not fixed."""
        return {name: np.asarray(a) for name, a in zip(self.names, self.values, strict=True)}

    def __len__(self) -> int:
        return self.diverging.size

    def __getitem__(self, draw: int) -> Constellation:
        """One draw as a model, counting through the chains."""
        at = np.unravel_index(range(len(self))[draw], self.diverging.shape)
        return with_parameters(self.mode, {name: a[at] for name, a in self.samples.items()})

    def __repr__(self) -> str:
        return f"PosteriorDraws({len(self)} draws of {', '.join(self.names)})"

    def log_ratio(
        self, scenes: AnyScenes, method: Method = "auto", draws: int = 200
    ) -> Float[np.ndarray, "I"]:
        """The log of the predictive density with the object over that of clutter alone.

        Both are means over at most `draws` evenly spaced draws.
        """
        ratio, clutter = self._terms(scenes, method, draws)
        return logsumexp(ratio + clutter, 0) - logsumexp(clutter, 0)

    def log_prob(
        self, scenes: AnyScenes, method: Method = "auto", draws: int = 200
    ) -> Float[np.ndarray, "I"]:
        """The log predictive density of each scene, given that it holds the object."""
        ratio, clutter = self._terms(scenes, method, draws)
        return logsumexp(ratio + clutter, 0, b=1 / len(ratio))

    def log_likelihood(
        self, scenes: AnyScenes, method: Method = "auto"
    ) -> Float[np.ndarray, "chains draws I"]:
        ratio, clutter = self._terms(scenes, method, len(self))
        return (ratio + clutter).reshape(*self.diverging.shape, -1)

    def intervals(self, probability: float = 0.9) -> dict[str, Float[np.ndarray, "2 ..."]]:
        """Each parameter's central interval. That of "mean" is for the parts' positions."""
        require(0 < probability < 1, "probability must lie between 0 and 1")
        ends = [(1 - probability) / 2, (1 + probability) / 2]
        return {name: np.quantile(a, ends, (0, 1)) for name, a in self.samples.items()}

    def r_hat(self) -> dict[str, np.ndarray]:
        """Split R-hat for each entry of each parameter. It is NaN for a constant one."""
        return {name: split_gelman_rubin(a.astype(float)) for name, a in self.samples.items()}

    def effective_size(self) -> dict[str, np.ndarray]:
        return {name: effective_sample_size(a.astype(float)) for name, a in self.samples.items()}

    def to_arviz(self, scenes: Scenes | None = None) -> Any:
        """ArviZ's `DataTree`, with the log likelihood of `scenes` if they are given."""
        import arviz  # not a dependency

        groups = {
            "posterior": self.samples,
            "sample_stats": {"diverging": np.asarray(self.diverging)},
        }
        if scenes is not None:
            groups["log_likelihood"] = {"scenes": self.log_likelihood(scenes)}
        return arviz.from_dict(groups)

    def save(self, path: str | Path) -> None:
        """Write a file that `cm.load` reads."""
        storage.save(self, path)

    def _terms(self, scenes: AnyScenes, method: Method, draws: int) -> list[np.ndarray]:
        """log R and the log density as clutter, each (draws, I)."""
        require(draws > 0, "draws must be positive")
        count = min(draws, len(self))
        rows = np.resize(np.arange(count) * len(self) // count, (-(-count // _GROUP), _GROUP))
        flat = {name: a.reshape(-1, *a.shape[2:]) for name, a in self.samples.items()}
        groups = [(self.mode, {name: a[group] for name, a in flat.items()}) for group in rows]
        batches, doubts = [], 0
        for _, planned in plan_each(self.mode, scenes, method, reuse=count):
            found = [planned.join(planned.map(_terms, group)) for group in groups]  # type: ignore[arg-type]
            *terms, certified = (np.hstack(each)[:, :count].T for each in zip(*found, strict=True))
            batches.append(terms)
            doubts += (~certified.all(0)).sum() * may_estimate(planned)
        warn_of_estimates(doubts)
        return [np.hstack(each).astype(float) for each in zip(*batches, strict=True)]


def draws_at(
    target: Target, z: np.ndarray, scenes: Scenes, diverging: np.ndarray
) -> PosteriorDraws:
    """From the sampler's vectors, of shape (chains, draws, n)."""
    start, sites = target.start, target.sites
    flat = jax.device_get(parameters_at(target, z.reshape(-1, z.shape[-1])))
    moving = sorted(sites.free_parameters)
    samples = {name: flat[name].reshape(*z.shape[:2], *flat[name].shape[1:]) for name in moving}
    samples = relabel(samples, start, exchangeable(start, sites))
    posterior = PosteriorDraws(start, tuple(samples), tuple(samples.values()), diverging)
    if not isinstance(target.method, Exact):  # it was chosen for the mode alone
        frozen = start.plan(replace(scenes, mesh=None), target.method)
        posterior.log_prob(frozen, draws=_CHECKED_DRAWS)
    return posterior


@wide_jit
def _terms(group: tuple[Constellation, dict], method: Any, data: Data) -> tuple[Array, ...]:
    """Each scene's log R, its density as clutter and whether log R is certified, by draw."""

    def one(values: dict[str, Array]) -> tuple[Array, ...]:
        model = with_parameters(group[0], values)
        found = batch_evidence(model, method, data)
        return found.log_ratio, model.clutter_log_prob(data), found.certified

    return tuple(a.T for a in jax.lax.map(one, group[1]))
