"""What learning found out about its own training images."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

LEVEL = 0.01  # of the test against chance


@dataclass(frozen=True, eq=False)
class Report:
    """The images are in the order given, and those of a folder in order of name."""

    probabilities: Float[np.ndarray, "I"]  # that each image holds the object
    p_value: float | None  # of the held-out images' scores; None if they were too few to tell
    held_out: int  # distinct images that the test rests on
    against: str  # what they were compared with

    @property
    def learned(self) -> bool | None:
        """Whether the held-out images beat chance (section 10.2.2), if that could be tested."""
        return None if self.p_value is None else self.p_value <= LEVEL

    @property
    def share(self) -> float:
        """Of the images that hold the object."""
        return float(np.mean(self.probabilities))

    @property
    def members(self) -> Int[np.ndarray, "M"]:
        """The indices of the images that probably hold the object."""
        return np.flatnonzero(np.asarray(self.probabilities) > 0.5)

    @property
    def verdict(self) -> str:
        if self.p_value is None:
            return "Too few distinct images were held out to test whether anything was learned."
        opening, how = ("An object", "") if self.learned else ("Nothing", "do not ")
        return (
            f"{opening} was learned: {self.held_out} held-out images {how}score clearly above"
            f" {self.against} (p = {self.p_value:.2g})."
        )
