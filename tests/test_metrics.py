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


def test_an_instance_counts_once_and_needs_most_of_a_rows_points():
    truth = [[0, 1, 2], [3, 4, -1], [6, 7, 8], [9, 10, 11]]
    table = {"part0": [0, 0, 3, 6, 20], "part1": [1, 1, 4, 30, 21], "part2": [2, -1, 5, -1, 22]}
    assert cm.metrics.recall_and_precision(table, truth) == (2 / 4, 2 / 5)
