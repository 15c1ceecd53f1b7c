import jax
import numpy as np
import pytest

import cmodel_jax as cm
from cmodel_jax.learning import selection
from cmodel_jax.learning.trials import Trial

KEY, EXTENT = jax.random.key(0), (100, 100)
MEAN = np.array([[0, 0], [10, 20], [-15, 10]])
TRUTH = cm.Constellation.create([1, 4, 6], MEAN, np.ones(6), [0.9] * 3, [1.5] * 8)


@pytest.fixture(scope="module")
def data():
    keys = jax.random.split(KEY, 2)
    return [TRUTH.sample(keys[i], 90, EXTENT, with_object=i == 0)[0] for i in range(2)]


@pytest.mark.optimised
def test_every_strategy_and_criterion_finds_the_true_parts(data, compilations):
    first = cm.select_parts(*data, 3, key=KEY)
    with compilations() as compiled:
        others = [cm.select_parts(*data, 3, key=KEY, strategy=s) for s in selection.STRATEGIES]
    assert not compiled
    others.append(cm.select_parts(*data, 3, key=KEY, criterion="e_opt", strategy="forward"))
    for model, score in [first, *others]:
        assert sorted(model.part_types) == [1, 4, 6]
        assert score > 0.75
        mean = model.shape.mean[np.argsort(model.part_types)]
        np.testing.assert_allclose(mean - mean[0], MEAN, atol=0.7)
    assert cm.metrics.roc(*map(first.model.log_ratio, data)).auc > 0.95
    apart = cm.select_parts(*data, 3, key=KEY, min_distance=20)
    assert sorted(apart.model.part_types) != [1, 4, 6]


def test_later_strategies_escape_the_greedy_choice():
    """Type 0 is the best alone, but 1 and 2 are best together."""

    def evaluate(choices, parent):
        def score(types):
            alone = sum([3, 2, 1, 0.5, 2.5][t] for t in types)
            return (
                alone
                + 6 * ({1, 2} <= types)
                + 4 * ({2, 3} <= types and 0 not in types)
                - 2 * ({0, 4} <= types)
            )

        return [Trial(choice, None, score(set(choice)), None, None, None) for choice in choices]

    ranked = sorted(evaluate([(t,) for t in range(5)], None), key=lambda trial: -trial.score)
    found = {
        name: sorted(run(evaluate, ranked, 3).types) for name, run in selection.STRATEGIES.items()
    }
    assert found["best-individual"] == [0, 1, 4]
    assert found["forward"] == [0, 1, 2]
    assert found["add-one-take-one"] == [1, 2, 3]
    assert sorted(selection.floating(evaluate, ranked, 4).types) == [1, 2, 3, 4]
    assert 0 in selection.forward(evaluate, ranked, 4).types
