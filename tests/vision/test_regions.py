"""The scale-invariant detectors, and the patches that describe their regions."""

import numpy as np
import pytest
from scipy.stats import entropy
from skimage import data
from skimage.filters import rank
from skimage.morphology import disk

from cmodel_jax.vision import kadir_brady
from cmodel_jax.vision.images import read_image, rescale
from cmodel_jax.vision.patches import GradientLevels
from cmodel_jax.vision.poses import Pose
from cmodel_jax.vision.region_detector import OPERATORS
from cmodel_jax.vision.regions import Regions, strongest

PHOTO = read_image(data.astronaut(), 192).pixels
each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


def share_found(expected_points, expected_radii, found):
    """Of the expected regions, those with one found within 0.3 radii, and of nearly their size."""
    apart = (
        np.linalg.norm(expected_points[:, None] - found.points, axis=2) / expected_radii[:, None]
    )
    return (
        ((apart < 0.3) & (abs(np.log(found.radii / expected_radii[:, None])) < 0.25)).any(1).mean()
    )


@each_operator
def test_regions_follow_a_shift(operator):
    before, after = operator(PHOTO[:170, :170], 60), operator(PHOTO[13:183, 7:177], 200)
    moved = before.points - (13, 7)
    stays = moved.min(1) > before.radii
    assert stays.sum() > 25
    assert share_found(moved[stays], before.radii[stays], after) > 0.6
    assert share_found(moved[stays] + (0, 11), before.radii[stays], after) < 0.35


@each_operator
def test_regions_follow_a_doubling(operator):
    before, after = operator(PHOTO, 60), operator(rescale(PHOTO, 2), 200)
    assert share_found(2 * before.points + 0.5, 2 * before.radii, after) > 0.7
    assert share_found(2 * before.points + 0.5, before.radii, after) < 0.45


@each_operator
def test_featureless_images_have_no_regions(operator):
    for image in np.zeros((90, 70)), np.full((90, 70), 0.37), PHOTO[:1, :1], PHOTO[:7, :150]:
        assert len(operator(image).radii) == 0


@pytest.mark.parametrize("radius", [7, 16])
def test_kadir_brady_finds_a_disc_where_it_fills_half_the_window(radius):
    image = (
        np.hypot(*(np.indices((120, 120)) - np.reshape([50.5, 66.5], (2, 1, 1)))) < radius
    ) * 1.0
    found = kadir_brady.kadir_brady(image, 1000)
    centre = np.linalg.norm(found.points - (50.5, 66.5), axis=1).argmin()
    assert np.linalg.norm(found.points[centre] - (50.5, 66.5)) < 0.4 * radius
    assert found.radii[centre] == pytest.approx(radius * np.sqrt(2), rel=0.12)


def test_saliency_is_that_of_rank_filters():
    levels, radii = np.rint(PHOTO[:60, :80] * 15).astype(np.uint8), np.arange(3, 8)
    histograms = np.array([rank.windowed_histogram(levels, disk(r), n_bins=16) for r in radii])
    entropies, change = entropy(histograms, base=2, axis=3), abs(np.diff(histograms, axis=0)).sum(3)
    margin = entropies[1:-1] - np.maximum(entropies[:-2], entropies[2:])
    weight = (change[:-1] + change[1:]) / np.log(radii[2:] / radii[:-2])[:, None, None]
    found = kadir_brady.saliency(kadir_brady.bin_shares(levels / 15), radii, smooth=False).values
    clear = abs(margin) > 1e-4
    assert (margin > 1e-4).sum() > 500
    np.testing.assert_allclose(
        found[clear], ((margin > 0) * entropies[1:-1] * weight)[clear], atol=1e-3
    )


def test_a_region_suppresses_only_those_of_its_place_and_size():
    points = np.array([[50, 50], [52, 50], [52, 50], [70, 50], [2, 50.0]])
    found = Regions(points, np.array([10, 10, 20, 10, 10.0]), np.array([4, 3, 2, 1, 9.0]))
    assert strongest([found], 10, (100, 100)).strength.tolist() == [4, 2, 1]
    assert strongest([found], 2, (100, 100)).strength.tolist() == [4, 2]


@pytest.mark.parametrize("pose", [Pose(0, 1.7), Pose(2.0, 1.0)])
def test_patches_and_angles_follow_the_image(pose):
    regions = OPERATORS["harris"](PHOTO, 150)
    inner = (abs(regions.points - 96).max(1) + 4 * regions.radii < 96).nonzero()[0]
    regions = Regions(*(values[inner] for values in regions))
    moved = Regions(pose.forward(regions.points, PHOTO.shape), regions.radii * pose.zoom, None)
    before, after = GradientLevels(PHOTO), GradientLevels(pose.applied(PHOTO).clip(0, 1))
    patches = after.patches(moved, np.full(len(inner), pose.angle))
    nearest = np.linalg.norm(patches[:, None] - before.patches(regions), axis=2).argmin(1)
    assert len(inner) > 30 and (nearest == np.arange(len(inner))).mean() > 0.95
    turn = after.orientations(moved) - before.orientations(regions) - pose.angle
    assert np.median(abs(np.angle(np.exp(1j * turn)))) < 0.15


def test_the_overshoot_of_resizing_does_not_wrap_around():
    steps = np.kron(np.eye(2, dtype="f4"), np.ones((30, 30), "f4"))
    over, clipped = (GradientLevels(x).levels[0] for x in (1.04 * steps - 0.02, steps))
    np.testing.assert_array_equal(over, clipped)
