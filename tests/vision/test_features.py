import numpy as np
from scipy import ndimage
from skimage import data
from skimage.feature import match_template

from cmodel_jax.vision.correlation import correlate, find_peaks, high_pass, normalize
from cmodel_jax.vision.forstner import forstner_points
from cmodel_jax.vision.vocabulary import cluster_patches, patches_at

IMAGE = (data.camera()[100:260:2, 150:350:2] / 255).astype(np.float32)
CENTRES = np.array([[20, 30], [60, 70]])
TEMPLATES = patches_at(IMAGE, CENTRES, 11)


def test_forstner_tells_corners_from_circle_centres():
    rows, columns = np.indices((60, 90))
    image = (abs(rows - 29.5) < 10) & (abs(columns - 24.5) < 10)
    image |= (rows - 30) ** 2 + (columns - 65) ** 2 <= 5
    found = forstner_points(image * 1.0)
    corners = sorted(found.points[~found.is_circle].round(1).tolist())
    np.testing.assert_allclose(
        corners, [[r, c] for r in (19.5, 39.5) for c in (14.5, 34.5)], atol=0.4
    )
    np.testing.assert_allclose(found.points[found.is_circle], [[30, 65]], atol=0.4)


def test_featureless_and_tiny_images_have_no_points():
    for image in (np.zeros((50, 50), np.float32), IMAGE[:4, :4]):
        assert len(forstner_points(image).points) == 0
        assert (find_peaks(image, TEMPLATES, 3, 5).response == -1).all()


def test_correlation_agrees_with_scikit_image():
    expected = np.stack([match_template(IMAGE.astype(float), t) for t in TEMPLATES], 2)
    np.testing.assert_allclose(correlate(IMAGE, TEMPLATES, floor=0), expected, atol=1e-4)


def test_correlation_is_zero_on_flat_patches_and_bounded():
    image = IMAGE + 1000
    image[:30] = 1000.1
    maps = correlate(image, TEMPLATES, floor=0)
    assert np.abs(maps).max() <= 1
    assert np.abs(maps[:20]).max() < 1e-3


def test_peaks_are_the_best_local_maxima():
    peaks, maps = find_peaks(IMAGE, TEMPLATES, 3, 5), correlate(IMAGE, TEMPLATES)
    np.testing.assert_array_equal(peaks.points[:, 0], CENTRES)
    for t, (points, response) in enumerate(zip(*peaks, strict=True)):
        values = maps[..., t]
        is_maximum = values == ndimage.maximum_filter(values, 3)
        for point, value in zip(points - 5, response, strict=True):
            np.testing.assert_allclose(
                [values[tuple(point)], values[is_maximum].max()], value, atol=1e-5
            )
            is_maximum &= ((np.indices(values.shape).T - point) ** 2).sum(2).T > 25


def test_a_plateau_gives_one_peak():
    edge = np.zeros((100, 100), np.float32)
    edge[:, 50:] = 1
    for image in (edge, edge.T, np.tri(100, dtype=np.float32)):
        template = patches_at(image, np.array([[50, 50]]), 11)
        assert (find_peaks(image, template, 3, 5).response > 0.5).sum() == 1


def test_high_pass_removes_shading():
    ramp = np.linspace(0, 1, IMAGE.shape[1])
    difference = high_pass(IMAGE + ramp, 3) - high_pass(IMAGE, 3)
    assert np.abs(difference[:, 15:-15]).max() < 1e-5


def test_clustering_splits_merges_and_removes():
    rng = np.random.default_rng(0)
    common, other, rare = rng.normal(size=(3, 12, 12))

    def copies(pattern, count):
        return pattern + 0.05 * rng.normal(size=(count, 11, 11))

    def matches(templates, pattern):
        return (np.einsum("vij,ij", templates, normalize(pattern[None])[0]) > 0.98).tolist()

    a, shifted, b = common[:11, :11], common[1:, 1:], other[:11, :11]
    patches = np.concatenate(
        [copies(a, 60), copies(shifted, 30), copies(b, 40), copies(rare[1:, 1:], 3)]
    )
    templates = cluster_patches(patches, 40, min_members=10)
    assert len(templates) == 2
    assert matches(templates, b) == [False, True]
    split = cluster_patches(np.concatenate([copies(a, 60), copies(b, 40)]), 1, max_spread=0.3)
    assert [matches(split, a), matches(split, b)] == [[True, False], [False, True]]


def test_a_large_image_is_correlated_in_pieces_that_meet():
    rng = np.random.default_rng(9)
    image, templates = rng.random((230, 300), np.float32), rng.random((2, 5, 5), np.float32)
    expected = np.dstack([match_template(image, template) for template in templates])
    np.testing.assert_allclose(correlate(image, templates, 0), expected, atol=2e-3)
