"""Find the object's views: a seed for each, then alignment and growth in turn."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from cmodel_jax.methods.dense.clusters import clusters
from cmodel_jax.methods.dense.clutter import Clutter
from cmodel_jax.methods.dense.growth import Grown, grow, median_zoom, support
from cmodel_jax.methods.dense.seeds import Seed, SeedFinder, best_fitted
from cmodel_jax.methods.membership import worth_learning
from cmodel_jax.model.dense import DenseConstellation
from cmodel_jax.progress import map_with_bar
from cmodel_jax.recognizers.search import Hit, Search
from cmodel_jax.vision.features import Features
from cmodel_jax.vision.pyramid import Place, Pyramid

_IMAGES, _NEGATIVES = 150, 40  # the most that are swept
_TRUSTED = 0.85  # of the images that a view fits best
_MOST_ZOOM = 0.85  # of the finest level that is searched for seeds
SMALLER = 1.6  # alignment looks for objects this much smaller than the usual one
_OVERLAP = 0.4  # between the false alarms that are taken from one image
_MOST_VIEWS = 3
# Another view needs this many images that the others do not explain, and a seed of this merit.
_FEWEST, _LEAST_SHARE, _LEAST_MERIT = 10, 0.2, 3.0


class ViewFinder:
    """Grows views in these images. `finest` is the largest zoom for seeds."""

    def __init__(
        self,
        images: Sequence[Pyramid],
        negatives: Sequence[Pyramid],
        clutter: Clutter,
        finest: float,
        parts: int | None,
        rng: np.random.Generator,
    ) -> None:
        self.images, self.clutter, self.finest, self.parts = images, clutter, finest, parts
        self.among = rng.permutation(len(images))[:_IMAGES]
        self.seeds = SeedFinder(negatives, clutter, finest, rng)
        self.negatives = [
            negatives[i] for i in rng.permutation(len(negatives))[:_NEGATIVES].tolist()
        ]

    def views(self, count: int | None) -> list[Grown]:
        """As many as the images need. To reach a `count`, the commonest is split into kinds."""
        views: list[Grown] = []
        among = left = self.among
        while True:
            seed = self.best(self.seeds.find(self.images, left))
            if views and seed.merit < _LEAST_MERIT:
                break
            views.append(self._settled(seed, left))
            if len(views) == (count or _MOST_VIEWS):
                break
            hits = self.sweep(views, [self.images[i] for i in among.tolist()])
            ratios = np.array([hit.log_ratio for hit in hits])
            chance = np.array([hit.log_ratio for hit in self.sweep(views, self.negatives)])
            fitted = np.concatenate(_members(hits, len(views), 1))
            left = np.delete(among, fitted[ratios[fitted] > np.quantile(chance, 0.9)])
            if len(left) < max(_FEWEST, _LEAST_SHARE * len(among)):
                break
        if len(views) >= (count or 1):
            return self._aligned(views, among) if len(views) > 1 else views
        assert count
        chosen = np.array([hit.view for hit in hits])
        is_object = worth_learning(ratios, chance)
        commonest = np.bincount(chosen[is_object]).argmax()
        own, kinds = np.flatnonzero(is_object & (chosen == commonest)), count - len(views) + 1
        own = own if len(own) >= 2 * kinds else np.arange(len(among))
        places = {int(among[j]): hits[j].place for j in own}
        return self._split(views.pop(commonest), places, kinds) + views

    def best(self, seeds: Sequence[Seed]) -> Seed:
        return max(seeds, key=lambda seed: support(self.images, seed.places, self.clutter))

    def grown(self, places: dict[int, Place], before: Grown | None = None) -> Grown:
        """`before` is the view that found these places, if one did."""
        if before and self.images[0].features.is_cheap:
            # A loose star prefers the object enlarged, so keep the usual size from creeping.
            creep = median_zoom(places) / before.zoom
            places = {i: at._replace(zoom=at.zoom / creep) for i, at in places.items()}
        return grow(self.images, places, self.clutter, _MOST_ZOOM * self.finest, self.parts)

    def sweep(self, views: Sequence[Grown], some: Sequence[Pyramid]) -> list[Hit]:
        top = top_zoom(views, self.finest, SMALLER, self.images[0].features)
        return [hits[0] for hits in best_hits([v.view for v in views], self.clutter, some, top)]

    def _settled(self, seed: Seed, among: np.ndarray) -> Grown:
        views = [self.grown(seed.places)]
        for some in among[: max(len(among) // 2, 50)], among:
            views = self._aligned(views, some)
        return views[0]

    def _aligned(self, views: list[Grown], among: np.ndarray) -> list[Grown]:
        """Hard EM: give each image its best view and place, and grow the views again."""
        hits, again = self.sweep(views, [self.images[i] for i in among.tolist()]), []
        for old, own in zip(views, _members(hits, len(views), _TRUSTED), strict=True):
            places = {among[j]: hits[j].place for j in own}
            again.append(old if len(places) < min(4, len(among)) else self.grown(places, old))
        return again

    def _split(self, whole: Grown, places: dict[int, Place], count: int) -> list[Grown]:
        """Each kind starts where `whole` put it, or from a seed of its own if that is better."""
        among = np.array(list(places))
        images, extent = [self.images[i] for i in among.tolist()], np.asarray(whole.view.extent)
        kinds = clusters(images, list(places.values()), extent, self.clutter, count)
        views = []
        for own in (among[kinds == k] for k in range(count)):
            inherited = Seed({i: places[i] for i in own}, 0)
            views.append(
                self._settled(self.best([inherited, *self.seeds.find(self.images, own)]), own)
            )
        return views


def top_zoom(views: Sequence[Grown], finest: float, smaller: float, features: Features) -> float:
    """The zoom for objects `smaller` times the usual size. Costly features stop at `finest`."""
    usual = max(grown.zoom for grown in views)
    return usual * smaller if features.is_cheap else min(2 * usual, finest)


def best_hits(
    views: Sequence[DenseConstellation],
    clutter: Clutter,
    images: Sequence[Pyramid],
    top: float,
    count: int = 1,
) -> list[list[Hit]]:
    search = Search(views, images[0].features, clutter.mean)
    return map_with_bar(
        "Searching",
        lambda image: list(islice(search.sweep(image, top).hits(_OVERLAP), count)),
        images,
    )


def _members(hits: list[Hit], views: int, share: float) -> list[np.ndarray]:
    """For each view, the best `share` of the images that chose it."""
    ratios, chosen = np.array([(hit.log_ratio, hit.view) for hit in hits]).T
    owners = (np.flatnonzero(chosen == k) for k in range(views))
    return [own[best_fitted(ratios[own], share)] for own in owners]
