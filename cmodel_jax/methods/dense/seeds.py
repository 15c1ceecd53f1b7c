"""Find patches that recur in the images of the object, and not in clutter."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from cmodel_jax.inference.xla import einsum, wide_jit
from cmodel_jax.methods.dense.clutter import Clutter, coarse, patches, whitening
from cmodel_jax.parallel import thread_map
from cmodel_jax.progress import map_with_bar
from cmodel_jax.vision.features import bucket
from cmodel_jax.vision.pyramid import Place, Pyramid

_POSITIVES, _NEGATIVES = 100, 60  # the most images that are searched
_BLOCK = 2
_DIMENSIONS = 192
_RIDGE = 0.3
FAINT = 40.0  # a squared length: shorter descriptors match nothing well
_CANDIDATES, _FINALISTS = 3072, 128
_SHARES = (0.15, 0.3, 0.45, 0.6, 0.6)  # of the images, whose matches are averaged in each round
_KEPT = 0.7  # the share of a seed's matches that are trusted
_FEWEST = 5
_APART = 4.5  # deviations between two clusters; the halves of one Gaussian have 2.7
_SEEDS = 10
_SAME = 0.8  # the cosine between templates of one patch
_CLOSE = 0.3  # how far a seed's merit may fall short of the best, as a share


class Seed(NamedTuple):
    places: dict[int, Place]  # by image, the best match first
    merit: float  # how far its matches stand above those in clutter, in deviations of those


class _Described(NamedTuple):
    descriptors: Float[Array, "padded D"]
    zooms: Float[np.ndarray, "N"]
    centres: Float[np.ndarray, "N 2"]

    def place(self, index: int) -> Place:
        index = min(index, len(self.zooms) - 1)  # the padding wins where nothing matches
        return Place(self.zooms[index], self.centres[index])


class SeedFinder:
    """Holds the whitened patches of the clutter, which every seed is judged against."""

    def __init__(
        self, negatives: Sequence[Pyramid], clutter: Clutter, top: float, rng: np.random.Generator
    ) -> None:
        self.mean, self.top, self.rng = clutter.mean, top, rng
        self.side = clutter.side + (clutter.side > 1)
        chosen = [negatives[i] for i in rng.permutation(len(negatives))[:_NEGATIVES].tolist()]
        levels = list(thread_map(self._levels, chosen))
        maps = [cells for each in levels for _, cells, _ in each]
        self.projection = jax.device_put(whitening(maps, self.side, _RIDGE, rng)[:, :_DIMENSIONS])
        self.negatives = list(thread_map(self._describe, levels))

    def find(self, images: Sequence[Pyramid], among: np.ndarray, share: float = 1) -> list[Seed]:
        """Try random patches, and sharpen the best by averaging their matches.

        About this `share` of the images is taken to hold one object.
        """
        among = self.rng.permutation(among)[:_POSITIVES]
        own = map_with_bar(
            "Finding a seed", lambda i: self._describe(self._levels(images[i])), list(among)
        )
        count, tables = len(own), [np.asarray(each.descriptors) for each in own]
        sources = self.rng.integers(count, size=_CANDIDATES)
        templates = np.array([tables[i][self.rng.integers(len(own[i].zooms))] for i in sources])
        scores = np.array(self._each(_best_scores, templates, own))
        scores[sources, np.arange(_CANDIDATES)] = 0
        templates = templates[np.argsort(-_merit(scores, count, share))[:_FINALISTS]]
        members = np.zeros((count, *templates.shape), np.float32)
        for used in _SHARES:
            matches = self._each(_best_matches, _unit(templates), own)
            scores, where = map(np.array, zip(*matches, strict=True))
            matched = np.array([table[at] for table, at in zip(tables, where, strict=False)])
            # An image is judged by the template without its own patch.
            scores[:count] = (_unit(templates - members) * matched).sum(2)
            used = min(max(used * share, 4 / count), _SHARES[-1])
            least = np.quantile(scores[:count], 1 - used, 0)
            members = matched * (scores[:count] >= least)[..., None]
            templates = members.sum(0)
        merit = _merit(scores, count, share)
        seeds: list[Seed] = []
        units, left = _unit(templates), merit.copy()
        while len(seeds) < _SEEDS and np.isfinite(left.max()):
            best = left.argmax()
            trusted = best_fitted(scores[:count, best], _KEPT * share)
            places = {int(among[i]): own[i].place(where[i, best]) for i in trusted}
            seeds.append(Seed(places, float(merit[best])))
            left[best] = left[units @ units[best] > _SAME] = -np.inf
        return [
            seed for seed in seeds if seed.merit >= seeds[0].merit - _CLOSE * abs(seeds[0].merit)
        ]

    def _each(self, function: object, templates: np.ndarray, own: list[_Described]) -> list:
        on_device, run = jax.device_put(templates), function.on_one_thread  # type: ignore[attr-defined]
        every = [*own, *self.negatives]
        return list(thread_map(lambda i: jax.device_get(run(on_device, i.descriptors)), every))

    def _levels(self, image: Pyramid) -> list[tuple[float, np.ndarray, np.ndarray]]:
        """Each level's zoom, its blocks, and the pixels from one block to the next."""
        levels = ((zoom, image.level(zoom)) for zoom in image.zooms(self.top))
        return [
            (zoom, coarse(cells - self.mean, _BLOCK), _BLOCK * image.shape / cells.shape[:2])
            for zoom, cells in levels
        ]

    def _describe(self, levels: list[tuple[float, np.ndarray, np.ndarray]]) -> _Described:
        zooms = np.concatenate([np.full(cells[..., 0].size, zoom) for zoom, cells, _ in levels])
        table = np.zeros((bucket(len(zooms), 256), len(self.projection)), np.float32)
        flat = [patches(cells, self.side).reshape(-1, table.shape[1]) for _, cells, _ in levels]
        np.concatenate(flat, out=table[: len(zooms)])
        centres = [
            (np.indices(cells.shape[:2]).reshape(2, -1).T + self.side % 2 / 2) * pitch
            for _, cells, pitch in levels
        ]
        descriptors = _normalised.on_one_thread(table, self.projection).block_until_ready()  # type: ignore[attr-defined]
        return _Described(descriptors, zooms, np.concatenate(centres))


def best_fitted(scores: np.ndarray, share: float) -> np.ndarray:
    """The indices of the best `share` of the scores, less any that form a lower cluster."""
    order = np.argsort(-scores)
    ranked, count = scores[order], len(scores)

    def separation(k: int) -> float:
        within = (k * ranked[:k].var() + (count - k) * ranked[k:].var()) / count
        return (ranked[:k].mean() - ranked[k:].mean()) / (np.sqrt(within) + 1e-9)

    least = max(_FEWEST, count // 5)
    split = max(range(least, count - least + 1), key=separation, default=0)
    kept = split if split and separation(split) > _APART else count
    return order[: min(kept, max(_FEWEST, int(share * count)))]


def _merit(scores: np.ndarray, positives: int, share: float) -> np.ndarray:
    """The best `share` of each side. Of the positives', a third may show some other view."""
    own, clutter = (np.sort(side, 0) for side in np.split(scores, [positives]))
    own = own[int(positives * (1 - share) + positives * share / 3) :]
    best = clutter[int(len(clutter) * (1 - share)) :]
    return (own.mean(0) - best.mean(0)) / (clutter.std(0) + 0.02)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-6)


@wide_jit
def _normalised(table: Array, projection: Array) -> Array:
    white = einsum("np,pd->nd", table, projection)
    return white * jax.lax.rsqrt((white**2).sum(1, keepdims=True) + FAINT)


@wide_jit
def _best_scores(templates: Array, descriptors: Array) -> Array:
    return einsum("nd,td->nt", descriptors, templates).max(0)


@wide_jit
def _best_matches(templates: Array, descriptors: Array) -> tuple[Array, Array]:
    scores = einsum("td,nd->tn", templates, descriptors)
    return scores.max(1), scores.argmax(1)
