"""Split pictures into figure and ground, from a rough map of where the figure is."""

import numpy as np
from jaxtyping import Float
from scipy.ndimage import gaussian_filter
from scipy.special import expit, logit

_SHADES, _TEXTURES = 16, 3  # bins of each picture's histograms
_LOOKS = _SHADES * _TEXTURES
_MOST_EVIDENCE = 2.5  # from one pixel's look, as a logarithm
_SURE = 0.01  # the map is never nearer than this to 0 or 1
_SMOOTHNESS, _LEAST_SMOOTHNESS = 1.25, 0.1  # the cost of an outline, and its share on a sharp edge
_STEPS = 30
_BANDS, _BAND_BLUR = 12, 0.7  # of rows, in each of which the ground has its own looks
_LOCAL = 0.6  # the weight of those, against the whole ground's


class Pictures:
    """A stack of gray pictures of one size. Pixels that lie outside their image are NaN."""

    def __init__(self, pixels: Float[np.ndarray, "I H W"]) -> None:
        self.inside = np.isfinite(pixels)
        gray = np.where(self.inside, pixels, 0).astype(np.float32)
        weight = _blurred(self.inside, 1.5) + 1e-6
        steps = [np.diff(pixels, axis=axis).astype(np.float32) for axis in (1, 2)]
        detail = np.abs(gray - _blurred(gray, 1.5) / weight) * self.inside
        texture = _bins(_blurred(detail, 1.5) / weight, self.inside, _TEXTURES)
        looks = (gray * _SHADES).clip(0, _SHADES - 1).astype(int) * _TEXTURES + texture
        bands = np.arange(gray.shape[1])[:, None] * _BANDS // gray.shape[1]
        self.bins = (np.arange(len(gray))[:, None, None] * _BANDS + bands) * _LOOKS + looks
        self.costs, self.flows = [_costs(each) for each in steps], [np.zeros_like(s) for s in steps]

    def figure(
        self, prior: Float[np.ndarray, "H W"], guess: np.ndarray
    ) -> Float[np.ndarray, "I H W"]:
        """Each pixel's probability of being figure. The two sides' looks come from `guess`."""
        figure, ground = self._counts(guess), self._counts(1 - guess)
        # The ground changes with height: sky, trees, grass. Else a horizon would join the figure.
        local = _density(gaussian_filter(ground, (0, _BAND_BLUR, 0, 0)))
        anywhere = _density(ground.sum(1, keepdims=True))
        own = _density(figure.sum(1, keepdims=True))
        evidence = np.log(own / (_LOCAL * local + (1 - _LOCAL) * anywhere))
        evidence = evidence.clip(-_MOST_EVIDENCE, _MOST_EVIDENCE).ravel()[self.bins] * self.inside
        return expit(self._flattened((evidence + logit(prior.clip(_SURE, 1 - _SURE))).astype("f")))

    def _counts(self, weights: np.ndarray) -> Float[np.ndarray, "I bands shades textures"]:
        size = len(self.bins) * _BANDS * _LOOKS
        counts = np.bincount(self.bins.ravel(), (weights * self.inside).ravel(), size)
        return gaussian_filter(counts.reshape(-1, _BANDS, _SHADES, _TEXTURES), (0, 0, 0.6, 0.4))

    def _flattened(self, log_odds: np.ndarray) -> np.ndarray:
        """Denoised by total variation, which is cheap across edges. Its sign is the minimal cut.

        Projected gradient steps on the dual, which go on from the last call's.
        """
        down, across = self.flows
        for _ in range(_STEPS):
            values = log_odds.copy()
            values[:, :-1] += down
            values[:, 1:] -= down
            values[:, :, :-1] += across
            values[:, :, 1:] -= across
            for axis, (flow, cost) in enumerate(zip(self.flows, self.costs, strict=True), 1):
                flow += 0.24 * np.diff(values, axis=axis)
                np.clip(flow, -cost, cost, out=flow)
        return values


def _density(counts: np.ndarray) -> np.ndarray:
    return (counts + 0.2) / (counts + 0.2).sum((2, 3), keepdims=True)


def _blurred(stack: np.ndarray, width: float) -> np.ndarray:
    return gaussian_filter(stack.astype(np.float32), (0, width, width))


def _bins(values: np.ndarray, inside: np.ndarray, count: int) -> np.ndarray:
    """Of equal size within each picture."""
    levels = np.arange(1, count) / count
    edges = (
        np.quantile(v[i], levels) if i.any() else levels
        for v, i in zip(values, inside, strict=True)
    )
    return np.array(list(map(np.searchsorted, edges, values, strict=True)))


def _costs(steps: np.ndarray) -> np.ndarray:
    """Of an outline between neighbours that differ by these steps. The image's border is free."""
    is_known = np.isfinite(steps)
    squares = np.where(is_known, steps, 0) ** 2
    typical = squares.sum((1, 2), keepdims=True) / (is_known.sum((1, 2), keepdims=True) + 1) + 1e-8
    flat = _LEAST_SMOOTHNESS + (1 - _LEAST_SMOOTHNESS) * np.exp(-squares / (2 * typical))
    return (_SMOOTHNESS * flat * is_known).astype(np.float32)
