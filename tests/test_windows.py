import numpy as np
import pytest

import cmodel_jax as cm
from cmodel_jax.windows import joined


def field(dims):
    rng, extent = np.random.default_rng(dims), np.array([[10.0, 7, 3], [2, 5.5, 9]])[:, :dims]
    points = [100 + rng.uniform(0, own, (200, dims)) for own in extent]
    types = rng.choice(["a", "b"], (2, 200))
    return cm.Scenes.from_points(points, types, extent, origin=100, attributes=points)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(("size", "stride"), [(3, 1.25), (2.5, None), (2, 2), (1, 3), (30, 1)])
def test_each_window_holds_the_points_inside_it_with_their_indices(dims, size, stride):
    scenes = field(dims)
    windows = scenes.windows(size, stride)
    indices = np.split(windows.indices, windows.starts[1:])
    for i, (window, own) in enumerate(zip(windows, indices, strict=True)):
        whole = scenes[int(windows.parents[i])]
        places = whole.points - windows.origin[i]
        assert own.tolist() == np.flatnonzero(((places >= 0) & (places < size)).all(1)).tolist()
        for cut, uncut in zip(window, whole, strict=True):
            np.testing.assert_array_equal(cut, uncut[own])
    assert (windows.extent <= size).all()
    if (stride or 0) <= size:
        again, volume = joined(windows)
        assert volume == pytest.approx(scenes.extent.prod(1).sum())
        np.testing.assert_array_equal(again.points, scenes.points)
        np.testing.assert_allclose(again.extent, scenes.extent)


def test_indices_outlast_selection_and_joining():
    scenes = field(1)
    windows = scenes.windows(2)
    some = cm.Scenes.concatenate([windows[[5, 2]].of_types([1]), windows[3:4].of_types([1])])
    np.testing.assert_array_equal(scenes.points[some.indices], some.points)
    assert some.parents.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("size", "stride", "message"),
    [(0, 1, "positive"), (1, np.nan, "positive"), (1, 1e-9, "longer stride"), ((1, 2), 1, "shape")],
)
def test_bad_windows_are_refused(size, stride, message):
    with pytest.raises(cm.InputError, match=message):
        field(1).windows(size, stride)


def test_a_forgotten_origin_is_refused():
    scenes = cm.Scenes.from_points([[3600.5]], [[0]], extent=(10,))
    with pytest.raises(cm.InputError, match="check the origin"):
        scenes.windows(1)
