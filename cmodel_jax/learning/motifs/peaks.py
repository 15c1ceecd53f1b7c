"""Cells of a histogram that hold more than they do once the points are jittered."""

import numpy as np
from jaxtyping import Float, Int

JITTER = 2.5  # cells, either way

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # of Fibonacci hashing


class Histogram:
    """Over whole-number labels and cells of coordinates. Cells are hashed, so few are stored."""

    def __init__(self, width: float, items: float, rng: np.random.Generator) -> None:
        self.width, self.shift = width, rng.random()
        self.bits = int(np.clip(np.log2(items + 1) + 2, 10, 22))

    def slots(self, labels: list[np.ndarray], coordinates: np.ndarray) -> Int[np.ndarray, "n"]:
        cells = np.floor(coordinates.T / self.width + self.shift)
        code = np.zeros(len(coordinates), np.uint64)
        for column in *labels, *cells:
            code = (code + column.astype(np.int64).view(np.uint64)) * _MULTIPLIER
            code ^= code >> np.uint64(29)
        return (code >> np.uint64(64 - self.bits)).view(np.int64)

    def counts(self, slots: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(slots, weights, 2**self.bits)


def excess(counts: np.ndarray, jittered: list[np.ndarray]) -> Float[np.ndarray, "slots"]:
    """In standard deviations, by the square roots of Poisson counts."""
    roots = np.sqrt(counts + 0.4) - np.sqrt(np.mean(jittered, 0) + 0.4)
    return 2 * roots / np.sqrt(1 + 1 / len(jittered))
