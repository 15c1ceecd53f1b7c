import numpy as np
import pandas as pd
import polars as pl
import pytest

import cmodel_jax as cm

COLUMNS = {
    "scene": ["b", "a", "b"],
    "type": ["nose", "eye", "eye"],
    "row": [1.0, 2.0, 3.0],
    "col": [4, 5, 6],
    "response": [0.1, 0.2, 0.3],
}


def from_table(table, **options):
    return cm.Scenes.from_table(table, coordinates=["row", "col"], extent=(10, 10), **options)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_from_table(kind):
    scenes = from_table(kind(COLUMNS), attributes="response")
    assert scenes.type_names == ("eye", "nose")
    assert [scene.points.tolist() for scene in scenes] == [[[1, 4], [3, 6]], [[2, 5]]]
    assert scenes[0].types.tolist() == [1, 0]
    assert scenes[0].attributes.tolist() == [[0.1], [0.3]]


def test_from_table_with_categories_numbers_and_empty_scenes():
    frame = pd.DataFrame(COLUMNS).astype({"scene": "category"}).assign(type=[2.0, 0.0, 0.0])
    scenes = from_table(frame, scene_ids=["a", "c", "b"])
    assert scenes.type_names is None
    assert [scene.types.tolist() for scene in scenes] == [[0], [], [2, 0]]


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"row": [1.0, None, 3.0]}, "column 'row', row 1"),
        ({"row": ["1", "2,5", "3"]}, "column 'row' is not numeric"),
        ({"type": ["a", None, "b"]}, "a type is missing"),
        ({"type": [0, -1, 1]}, "type -1"),
        ({"scene": [0, None, 1]}, "column 'scene' has an empty value"),
    ],
)
def test_bad_tables_name_the_cause(kind, change, cause):
    with pytest.raises(cm.InputError, match=cause):
        from_table(kind(COLUMNS | change))


def test_a_missing_column_is_named():
    with pytest.raises(cm.InputError, match="no column 'image'; it has 'scene', 'type'"):
        from_table(pl.DataFrame(COLUMNS), scene="image")


@pytest.mark.parametrize(
    ("points", "extent", "cause"),
    [
        ([[[0, 0]], [[1, np.nan]]], (5, 5), "scene 1, point 0: a NaN"),
        ([[[0, 0]], [[1, 1], [2, 2]]], (5, 5), r"scene 1: points have shape \(2, 2\)"),
        ([[[0, 0]], [[1, 1]]], (5, 5, 5), r"expected \(1, 3\)"),
        ([[[0, 0]], [[1, 1]]], (5, 0), "extent must be positive"),
        ([[[0, 0]]], (5, 5), "given for 1 scenes"),
    ],
)
def test_bad_points_name_the_cause(points, extent, cause):
    with pytest.raises(cm.InputError, match=cause):
        cm.Scenes.from_points(points, [[0], [0]], extent)


def test_indexing_selecting_and_joining():
    scenes = cm.Scenes.from_points([[1, 2], [], [3]], [["b", "c"], [], ["c"]], [[4], [5], [6]])
    assert scenes[[2, 0]].points.ravel().tolist() == [3, 1, 2]
    assert scenes[1:].extent.tolist() == [[5], [6]]
    assert [scene.points.tolist() for scene in scenes.of_types([1])] == [[[2]], [], [[3]]]
    joined = cm.Scenes.concatenate([scenes, cm.Scenes.from_points([[7]], [["a"]], (8,))])
    assert [joined.type_names[t] for t in joined.types] == ["b", "c", "c", "a"]


def test_a_set_with_no_points_joins_any_other():
    named = cm.Scenes.from_points([[1]], [["b"]], (4,), attributes=[[0.5]])
    joined = cm.Scenes.concatenate([cm.Scenes.from_points([[]], [[]], (4,)), named])
    assert (joined.sizes.tolist(), joined.type_names) == ([0, 1], ("b",))
    assert joined.attributes.tolist() == [[0.5]]
