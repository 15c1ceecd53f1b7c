"""Undo what the likelihood cannot see: translation, and the exchange of parts of one type."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

from cmodel_jax.bayes.covariance import embed, observed_basis, project
from cmodel_jax.bayes.named import is_built_in, parameters_of, with_parameters
from cmodel_jax.bayes.parameterisation import Parameterisation
from cmodel_jax.model.constellation import Constellation
from cmodel_jax.model.presence import JointPresence
from cmodel_jax.model.star import StarShape

Groups = Sequence[Sequence[int]]


def relabel(
    samples: Mapping[str, Any], model: Constellation, groups: Groups | None = None
) -> dict[str, np.ndarray]:
    """Centre draws of `parameters_of(model)`, and order each one's parts as the model's are.

    The draws may have any leading axes. Other entries are dropped.

    Parameters
    ----------
    groups : lists of parts that may be exchanged: by default those of one type, which is right
        if the priors treat them alike
    """
    own = jax.device_get(parameters_of(model))
    draws = {name: np.array(samples[name]) for name in own if name in samples}
    if not (is_built_in(model.shape) or model.is_posed):
        return draws
    if "mean" in draws:
        mean = draws["mean"]
        flat = mean.shape[-2:] != own["mean"].shape
        lead = mean.shape[: -1 if flat else -2]
        draws = {name: a.reshape(-1, *own[name].shape) for name, a in draws.items()}
        if model.shape.invariance == "translation":
            draws["mean"] -= draws["mean"].mean(1, keepdims=True)
            own["mean"] = own["mean"] - own["mean"].mean(0)
        orders = _orders(draws["mean"], own["mean"], alike(model) if groups is None else groups)
        for order in np.unique(orders, axis=0):
            rows = (orders == order).all(1)
            for name, value in _permuted(
                {n: a[rows] for n, a in draws.items()}, order, model
            ).items():
                draws[name][rows] = value
        draws = {name: a.reshape(*lead, *own[name].shape) for name, a in draws.items()}
    if "cov" in draws and own["cov"].ndim == 2 and len(basis := observed_basis(model.shape)):
        draws["cov"] = np.asarray(embed(basis, project(basis, draws["cov"])))  # type: ignore[arg-type]
    return draws


def alike(model: Constellation) -> Groups:
    """The parts of each type, apart from a star's landmark. None for components of a user's."""
    if not all(map(is_built_in, (model.shape, model.presence, model.attributes))):
        return []
    types, landmark = model.part_types, getattr(model.shape, "landmark", None)
    groups = [[f for f, own in enumerate(types) if own == t and f != landmark] for t in set(types)]
    return [group for group in groups if len(group) > 1]


def exchangeable(model: Constellation, sites: Parameterisation) -> Groups:
    """The groups of alike parts whose exchange changes neither the prior nor a fixed value."""
    groups, values = alike(model), jax.device_get(parameters_of(model))

    def is_free(a: int, b: int) -> bool:
        order = np.arange(len(model.part_types))
        order[[a, b]] = b, a
        swapped = _permuted({name: v[None] for name, v in values.items()}, order, model)
        other = with_parameters(model, {name: v[0] for name, v in swapped.items()})
        change, kept = _compare(sites, model, other)
        return bool(abs(change) < 0.01 and kept)

    found = []
    for group in groups:
        pairs = [pair for pair in itertools.combinations(group, 2) if is_free(*pair)]
        firsts = {f: min([f, *(a for a, b in pairs if b == f)]) for f in group}
        found += [[f for f in group if firsts[f] == first] for first in set(firsts.values())]
    return [group for group in found if len(group) > 1]


@jax.jit
def _compare(sites: Parameterisation, model: Constellation, other: Constellation) -> tuple:
    change = sites.log_prob(sites.values(other)) - sites.log_prob(sites.values(model))
    held = Parameterisation({}, {}, tuple((n, a.shape) for n, a in sites.fixed.items()))
    same = jax.tree.map(jax.numpy.allclose, held.values(other), held.values(model))
    return change, jax.numpy.array(list(same.values())).all()


def _orders(means: np.ndarray, reference: np.ndarray, groups: Groups) -> np.ndarray:
    """For each draw, the part that takes each place."""
    orders = np.tile(np.arange(len(reference)), (len(means), 1))
    for group in map(np.array, groups):
        costs = ((reference[group, None] - means[:, None, group]) ** 2).sum(3)
        orders[:, group] = [group[linear_sum_assignment(cost)[1]] for cost in costs]
    return orders


def _permuted(draws: dict[str, np.ndarray], order: np.ndarray, model: Any) -> dict[str, np.ndarray]:
    """Draws with one leading axis, and their parts in this order."""
    result: dict[str, np.ndarray]
    result = {n: draws[n][:, order] for n in ("mean", "part_mean", "part_std") if n in draws}
    if "presence" in draws:
        is_table = isinstance(model.presence, JointPresence)
        presence = draws["presence"]
        result["presence"] = presence.transpose(0, *order + 1) if is_table else presence[:, order]
    if "cov" in draws:
        if isinstance(model.shape, StarShape):
            order = np.searchsorted(model.shape.leaves, order[model.shape.leaves])
        axes = np.arange(draws["cov"].shape[1]).reshape(len(order), -1)[order].ravel()
        cov = draws["cov"][:, axes]
        result["cov"] = cov[:, :, axes] if cov.ndim == 3 else cov
    return result
