"""How well scores separate images with the object from those without."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cmodel_jax.errors import InputError


class Roc(NamedTuple):
    """Both rates at every threshold, from the strictest to the most lenient."""

    false_alarm_rate: np.ndarray
    detection_rate: np.ndarray

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.detection_rate, self.false_alarm_rate))

    @property
    def equal_error_rate(self) -> float:
        """The least, over thresholds, of the larger of the miss and false-alarm rates."""
        return float(np.maximum(1 - self.detection_rate, self.false_alarm_rate).min())

    @property
    def detection_rate_at_zero_false_alarms(self) -> float:
        return float(self.detection_rate[self.false_alarm_rate == 0].max())


def roc(positive: ArrayLike, negative: ArrayLike) -> Roc:
    """The ROC curve of the scores with the object, and those without."""
    from sklearn.metrics import roc_curve  # slow to import, and detection does without it

    positive, negative = np.ravel(positive), np.ravel(negative)
    if not (len(positive) and len(negative)):
        raise InputError("a ROC curve needs scores of both classes")
    labels = np.arange(len(positive) + len(negative)) < len(positive)
    return Roc(*roc_curve(labels, np.append(positive, negative), drop_intermediate=False)[:2])
