import numpy as np
import pytest

import cmodel_jax as cm


def test_an_ellipse_follows_the_covariance_in_rows_and_columns():
    model = cm.Constellation.create([r"$\x$"], [[10, 30]], [[2, 2], [2, 5]], [0.7], [1], "none")
    figure = cm.plot.summary(model)
    figure.draw_without_rendering()  # the name would be an error as mathematical text
    (ellipse,) = figure.axes[0].patches
    angles = np.linspace(0, 6, 12)
    outline = ellipse.get_patch_transform().transform(np.stack([np.cos(angles), np.sin(angles)], 1))
    offsets = outline[:, ::-1] - [10, 30]
    distances = (offsets @ np.linalg.inv([[2, 2], [2, 5]]) * offsets).sum(1)
    np.testing.assert_allclose(distances, 1, atol=1e-5)


@pytest.mark.parametrize("dims", [1, 3])
def test_other_dimensions_are_drawn(dims):
    model = cm.Constellation.create([0, 1], np.eye(2, dims), np.ones(2 * dims), [0.5, 0.9], [1, 1])
    labels = [text.get_text() for text in cm.plot.summary(model).axes[0].get_legend().get_texts()]
    assert labels == ["type 0, present 50%", "type 1, present 90%"]
