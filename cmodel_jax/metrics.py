"""How well scores separate images with the object from those without, and instances are found."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cmodel_jax.errors import InputError
from cmodel_jax.model.finding import points_of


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


def recall_and_precision(table: Any, instances: ArrayLike) -> tuple[float, float]:
    """Of a table from `find` on one scene, against the (M, F) true points, with -1 for missing.

    A row is right if more than half of its points are of one instance, and no better row's are.
    """
    truth, found = np.asarray(instances), points_of(table)
    owner = np.full(max(truth.max(initial=0), found.max(initial=0)) + 2, -1)
    owner[truth[truth >= 0]] = np.nonzero(truth >= 0)[0]
    owners = owner[found]
    votes = ((owners[:, :, None] == owners[:, None]) & (owners[:, None] >= 0)).sum(2)
    right = len(np.unique(owners[2 * votes > (found >= 0).sum(1, keepdims=True)]))
    return right / max(len(truth), 1), right / max(len(found), 1)
