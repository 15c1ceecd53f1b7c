import pytest

import cmodel_jax as cm


def test_rates():
    curve = cm.metrics.roc([5, 4, 2, 0], [3, 1, -1, -2, -3])
    assert curve.equal_error_rate == pytest.approx(0.25)
    assert curve.auc == pytest.approx(17 / 20)
    assert curve.detection_rate_at_zero_false_alarms == 0.5


def test_ties_cannot_be_split():
    curve = cm.metrics.roc([0, 0], [0, 0])
    assert (curve.equal_error_rate, curve.auc, curve.detection_rate_at_zero_false_alarms) == (
        1,
        0.5,
        0,
    )
