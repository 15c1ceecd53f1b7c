"""Refine appearance, shape and presence together, by how well log R tells object from clutter."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from cmodel_jax.inference.xla import einsum, wide_jit
from cmodel_jax.methods.dense.clutter import Clutter
from cmodel_jax.methods.dense.growth import least_variance
from cmodel_jax.methods.dense.priors import PartPriors
from cmodel_jax.model.dense import DenseConstellation, Grid, log_terms
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import track
from cmodel_jax.recognizers.search import Hit, landmark_stride, window, window_size
from cmodel_jax.vision.pyramid import Pyramid

Example = tuple[Pyramid, Hit]
Views = tuple[DenseConstellation, ...]

_HALF_BATCH = 8  # windows on each of two threads: object and clutter in equal numbers
_SLOPE = 0.04  # of the loss in log R. A small one asks for a wide margin
_RATE, _DECAY = 0.04, 0.06
_DROPPED = 0.15  # the chance that a part is hidden from a window
_JITTER, _STRETCH, _SHIFT = 0.25, 0.12, 8  # of log zoom, of each axis's, and in pixels
_MOST_PRESENT = 0.98
_WARM_UP = 10
# How fast each parameter moves, relative to the filters.
_PACE = {"bias": 4.0, "mean": 4.0, "log_variance": 2.0, "log_odds": 2.0, "threshold": 20.0}

_OPTIMISER = optax.partition(
    {
        # One scale for all of a group's filters keeps the whitened geometry, as Adam would not.
        "white": optax.chain(
            optax.scale_by_novograd(0.9, 0.99),
            optax.stateless_with_tree_map(lambda update, _: 0.1 * update.size**0.5 * update),
            optax.add_decayed_weights(_DECAY),
        ),
        **{
            name: optax.chain(optax.scale_by_adam(0.9, 0.99), optax.scale(pace))
            for name, pace in _PACE.items()
        },
    },
    {name: name for name in ("white", *_PACE)},
)


class _Batch(NamedTuple):
    grids: Grid
    weights: list[Float[np.ndarray, "B F"]]  # of each view's parts
    signs: Float[np.ndarray, "B"]  # 1 for the object, -1 for clutter
    owners: Float[np.ndarray, "B K"]  # 1 for a view that must beat the others


class Refiner:
    """Stochastic gradient descent on windows. `views` is the current model.

    `rivals` also learn to tell their own objects from each other's.
    """

    def __init__(
        self, views: Views, clutter: Clutter, priors: PartPriors, images: int, rivals: bool = False
    ) -> None:
        self.start, self.rivals = views, rivals
        self.clutter, self.priors, self.images = clutter, priors, images
        self.whitening = jax.device_put(clutter.whitening)
        self.reset()

    def reset(self) -> None:
        self.views = self.start
        self.negatives: list[Example] = []
        self.history: list[float] = []

    def run(
        self,
        positives: Sequence[Example],
        negatives: Sequence[Example],
        rates: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        """Take a step at each of the learning `rates`, which are at most 1.

        Half of the earlier negatives stay in use.
        """
        if not self.history:
            ratios = ([hit.log_ratio for _, hit in each] for each in (positives, negatives))
            threshold = np.mean(list(map(np.quantile, ratios, (0.2, 0.9), strict=True))) + 6
            self.free = jax.device_put(_unconstrained(self.views, self.clutter, threshold))
            self.state = jax.jit(_OPTIMISER.init)(self.free)
        self.negatives = [*self.negatives[::2], *negatives]
        features = positives[0][0].features
        size, stride = window_size(self.start, features), landmark_stride(features)

        def gradient(rng: np.random.Generator) -> Any:
            batch = self._batch(positives, self.negatives, size, rng)
            return jax.block_until_ready(
                _gradient.on_one_thread(self.views, self.free["threshold"], batch, stride)  # type: ignore[attr-defined]
            )

        for rate in track(rates, "Refining", len(rates)):
            first = not self.history
            losses, gradients = zip(*thread_map(gradient, rng.spawn(2), alone=first), strict=True)
            self.history.append(-float(np.mean(losses)) / _HALF_BATCH)
            rate *= _RATE * min(len(self.history) / _WARM_UP, 1)
            fixed = self.start, self.whitening, self.priors, np.float32(self.images)
            self.free, self.state, self.views = _step(
                self.free, self.state, gradients, np.float32(rate), *fixed
            )

    def _batch(
        self,
        positives: Sequence[Example],
        negatives: Sequence[Example],
        size: np.ndarray,
        rng: np.random.Generator,
    ) -> _Batch:
        def jittered(examples: Sequence[Example]) -> tuple[Grid, int]:
            image, hit = examples[int(rng.integers(len(examples)))]
            place = hit.place
            centre = place.centre + rng.uniform(-_SHIFT, _SHIFT, 2) / place.zoom
            stretch = rng.uniform(-_JITTER, _JITTER) + rng.uniform(-_STRETCH, _STRETCH) * np.array(
                [1, -1]
            )
            moved = place._replace(centre=centre)
            return window(image, moved, size, self.clutter.mean, np.exp(stretch)), hit.view

        signs = np.repeat(np.array([1, -1], np.float32), _HALF_BATCH // 2)
        grids, chosen = zip(
            *(jittered(positives if sign > 0 else negatives) for sign in signs), strict=True
        )
        owners = np.eye(len(self.views), dtype="f")[list(chosen)] * (signs[:, None] > 0)
        kept = [rng.random((_HALF_BATCH, len(view.blocks))) > _DROPPED for view in self.views]
        weights = [each / np.float32(1 - _DROPPED) for each in kept]
        return _Batch(
            Grid(*map(np.array, zip(*grids, strict=True))), weights, signs, owners * self.rivals
        )


@functools.partial(wide_jit, static_argnums=3)
def _gradient(views: Views, threshold: Array, batch: _Batch, stride: int) -> tuple[Array, Any]:
    nearby = jnp.arange(1.0 - 3 * stride, 3 * stride, stride)
    rows, columns = (side // 2 + nearby for side in batch.grids.inside.shape[1:])

    def log_ratios(views: Views, grid: Grid, weights: Any) -> Array:
        terms = zip(weights, log_terms(views, grid, rows, columns), strict=True)
        return jax.nn.logsumexp(jnp.stack([einsum("f,frc->rc", *each) for each in terms]), (1, 2))

    def loss(views: Views, threshold: Array) -> Array:
        each = jax.vmap(log_ratios, (None, 0, 0))(views, batch.grids, batch.weights)
        margins = batch.signs * _SLOPE * (jax.nn.logsumexp(each, 1) - threshold)
        confusion = -batch.owners * jax.nn.log_softmax(_SLOPE * each)
        return jax.nn.softplus(-margins).sum() + confusion.sum()

    return jax.value_and_grad(loss, (0, 1))(views, threshold)


@eqx.filter_jit
def _step(
    free: dict[str, Any],
    state: Any,
    gradients: Any,
    rate: Any,
    start: Views,
    whitening: dict[int, Array],
    priors: PartPriors,
    images: Any,
) -> tuple[dict[str, Any], Any, Views]:
    def outputs(free: dict[str, Any]) -> tuple[tuple[Views, Array], Any]:
        views = _constrained(free, start, whitening, priors)
        return (views, free["threshold"]), -sum(map(priors.log_prob, views), jnp.zeros(()))

    summed = jax.tree.map(lambda *each: sum(each), *gradients)
    (gradient,) = jax.vjp(outputs, free)[1]((summed, 2.0 * _HALF_BATCH / images.astype(float)))
    updates, state = _OPTIMISER.update(gradient, state, free)
    free = jax.tree.map(lambda value, update: value - rate * update, free, updates)
    return free, state, _constrained(free, start, whitening, priors)


def _unconstrained(views: Views, clutter: Clutter, threshold: float) -> dict[str, Any]:
    def white(group: Any) -> np.ndarray:
        matrix = clutter.whitening[group.block]  # whose columns are orthogonal
        return np.reshape(group.filters, (len(group.bias), -1)) @ (matrix / (matrix**2).sum(0))

    views = jax.device_get(views)
    probs = [view.presence.probs / _MOST_PRESENT for view in views]
    return {
        "white": [[white(group) for group in view.appearance] for view in views],
        "bias": [[group.bias for group in view.appearance] for view in views],
        "mean": [view.shape.mean for view in views],
        "log_variance": [np.log(view.shape.variance[1:] - _floor(view)) for view in views],
        "log_odds": [np.log(p / (1 - p)) for p in probs],
        "threshold": np.asarray(threshold, probs[0].dtype),
    }


def _constrained(
    free: dict[str, Any], start: Views, whitening: dict[int, Array], priors: PartPriors
) -> Views:
    views = []
    for k, view in enumerate(start):
        appearance = tuple(
            type(group)(
                einsum("fd,pd->fp", white, whitening[group.block]).reshape(group.filters.shape),
                bias,
                group.block,
            )
            for group, white, bias in zip(
                view.appearance, free["white"][k], free["bias"][k], strict=True
            )
        )
        variance, probs = priors.held(
            _floor(view) + jnp.exp(free["log_variance"][k]),
            _MOST_PRESENT * jax.nn.sigmoid(free["log_odds"][k]),
        )
        variance = view.shape.variance.at[1:].set(jnp.maximum(variance, _floor(view)))
        views.append(
            eqx.tree_at(
                lambda v: (v.appearance, v.shape.mean, v.shape.variance, v.presence.probs),
                view,
                (appearance, free["mean"][k], variance, probs),
            )
        )
    return tuple(views)


def _floor(view: DenseConstellation) -> np.ndarray:
    return least_variance(view.blocks)[:, None].astype(view.shape.mean.dtype)
