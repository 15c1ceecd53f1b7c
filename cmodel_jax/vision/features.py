"""What the dense method needs of a descriptor, and a user's own function as one."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Float

from cmodel_jax.errors import require
from cmodel_jax.model.dense import in_blocks

_SMALLEST_CELL = 4


class Features(abc.ABC):
    """A descriptor for each square cell of an image."""

    cell: int  # the side, in pixels
    # Cheap features are computed anew for each training window, and at finer steps of size.
    is_cheap: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, image: Float[np.ndarray, "H W"]) -> Float[np.ndarray, "H/cell W/cell C"]:
        """The image is gray, from 0 to 1, and its sides are multiples of `cell`."""

    def mirrored_channels(self, count: int) -> np.ndarray:
        """For each channel, the one that holds its value when the image is flipped sideways."""
        return np.arange(count)


@dataclass(frozen=True, eq=False)
class OwnFeatures(Features):
    """A function from a gray image to a grid of descriptors that covers it evenly."""

    function: Callable[[np.ndarray], Any]
    cell: int
    block: int  # so many of the function's cells, each way, are averaged into one

    @classmethod
    def of(cls, function: Callable[[np.ndarray], Any]) -> "OwnFeatures":
        """Find the size of the function's cells by trying it."""
        probe = np.random.default_rng(0).random((224, 224), np.float32)
        own = max(1, round(len(probe) / len(_checked(function(probe)))))
        block = -(-_SMALLEST_CELL // own)
        return cls(function, own * block, block)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        cells, own = _checked(self.function(image)), self.cell // self.block
        wanted = tuple(side // own for side in image.shape)
        require(
            cells.shape[:2] == wanted,
            f"the feature function gave {cells.shape[:2]} cells for {image.shape} pixels: with"
            f" cells of {own} pixels, it must give {wanted}",
        )
        return in_blocks(cells, self.block)


def bucket(size: int, unit: int) -> int:
    """Round up to one of a few multiples of `unit`, so that few shapes need compiling."""
    step = unit << max(0, int(np.log2(max(size / (3 * unit), 1))))
    return -(-size // step) * step


def _checked(result: Any) -> np.ndarray:
    cells = np.asarray(result, np.float32)
    require(
        cells.ndim == 3 and cells.size,
        f"the feature function gave shape {cells.shape}, not (rows, columns, channels)",
    )
    require(np.isfinite(cells).all(), "the feature function gave a NaN or infinite value")
    return cells
