import itertools

import numpy as np
import pytest

import cmodel_jax as cm
from cmodel_jax.inference.local.field import Field
from cmodel_jax.learning.motifs import tuples


@pytest.mark.parametrize("size", [2, 3])
def test_slabs_list_every_near_tuple_once(size, monkeypatch):
    monkeypatch.setattr(tuples, "_SLAB_POINTS", 7)
    points = np.random.default_rng(0).uniform(0, 10, (60, 2))
    field = Field.of(cm.Scenes.from_points([points], [np.zeros(60, int)], (10, 10)))
    batches = list(tuples.Tuples(field, 2.5, size, True, None).batches())
    near = np.linalg.norm(points[:, None] - points, axis=2) <= 2.5
    every = itertools.combinations(range(60), size)
    assert len(batches) == 9
    assert sorted(tuple(sorted(row)) for rows, _ in batches for row in rows) == [
        own for own in every if near[np.ix_(own, own)].all()
    ]


def test_a_thin_sheet_is_cut_across_its_length(monkeypatch):
    sizes, tree = [], tuples.quick_tree
    monkeypatch.setattr(tuples, "quick_tree", lambda slab: sizes.append(len(slab)) or tree(slab))
    points = np.random.default_rng(0).uniform(0, (1, 5000), (20_000, 2))
    field = Field.of(cm.Scenes.from_points([points], [np.zeros(20_000, int)], (1, 5000)))
    assert len(list(tuples.Tuples(field, 2.0, 2, False, None).batches())) == 4
    assert sum(sizes) < 20_100
