"""Find the object's views: a seed for each, then alignment and growth in turn."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from cmodel_jax.methods.dense.clutter import Clutter
from cmodel_jax.methods.dense.growth import Grown, grow, median_zoom, support
from cmodel_jax.methods.dense.seeds import SeedFinder, best_fitted
from cmodel_jax.model.dense import DenseConstellation
from cmodel_jax.progress import map_with_bar
from cmodel_jax.recognizers.search import Hit, Search
from cmodel_jax.vision.features import Features
from cmodel_jax.vision.pyramid import Pyramid

_IMAGES, _NEGATIVES = 150, 40  # the most that are swept
_TRUSTED = 0.85  # of the images that a view fits best
_MOST_ZOOM = 0.85  # of the finest level that is searched for seeds
_SMALLER = 1.6  # alignment looks for objects this much smaller than the usual one
_OVERLAP = 0.4  # between the false alarms that are taken from one image
_MOST_VIEWS = 3
# Another view needs this many images that the others do not explain, and a seed of this merit.
_FEWEST, _LEAST_SHARE, _LEAST_MERIT = 10, 0.2, 3.0


def find_views(
    images: Sequence[Pyramid],
    negatives: Sequence[Pyramid],
    clutter: Clutter,
    finest: float,
    parts: int | None,
    count: int | None,
    rng: np.random.Generator,
) -> list[Grown]:
    """`count` views, or as many as the images need. `finest` is the largest zoom for seeds."""
    among = rng.permutation(len(images))[:_IMAGES]
    finder = SeedFinder(negatives, clutter, finest, rng)
    negatives = [negatives[i] for i in rng.permutation(len(negatives))[:_NEGATIVES]]

    def sweep(views: list[Grown], some: Sequence[Pyramid]) -> list[Hit]:
        top = top_zoom(views, finest, _SMALLER, images[0].features)
        return [hits[0] for hits in best_hits([v.view for v in views], clutter, some, top)]

    def aligned(views: list[Grown], among: np.ndarray) -> list[Grown]:
        """Hard EM: give each image its best view and place, and grow the views again."""
        hits, again = sweep(views, [images[i] for i in among]), []
        for old, own in zip(views, _members(hits, len(views), _TRUSTED), strict=True):
            places = {among[j]: hits[j].place for j in own}
            if len(places) < min(4, len(among)):
                again.append(old)
                continue
            if images[0].features.is_cheap:
                # A loose star prefers the object enlarged, so keep the usual size from creeping.
                creep = median_zoom(places) / old.zoom
                places = {i: at._replace(zoom=at.zoom / creep) for i, at in places.items()}
            again.append(grow(images, places, clutter, _MOST_ZOOM * finest, parts))
        return again

    views: list[Grown] = []
    left = among
    while True:
        seed = max(finder.find(images, left), key=lambda s: support(images, s.places, clutter))
        if views and count is None and seed.merit < _LEAST_MERIT:
            break
        new = [grow(images, seed.places, clutter, _MOST_ZOOM * finest, parts)]
        for some in left[: max(len(left) // 2, 50)], left:
            new = aligned(new, some)
        views += new
        if len(views) == (count or _MOST_VIEWS):
            break
        hits = sweep(views, [images[i] for i in among])
        ratios = np.array([hit.log_ratio for hit in hits])
        if count is None:
            chance = np.quantile([hit.log_ratio for hit in sweep(views, negatives)], 0.9)
            fitted = np.concatenate(_members(hits, len(views), 1))
            left = np.delete(among, fitted[ratios[fitted] > chance])
            if len(left) < max(_FEWEST, _LEAST_SHARE * len(among)):
                break
        else:
            left = among[np.argsort(ratios)[: max(len(among) * (count - len(views)) // count, 2)]]
    return aligned(views, among) if len(views) > 1 else views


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
