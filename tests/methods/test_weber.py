"""Weber's extensions: several levels (9.4), and soft detection (9.7)."""

from dataclasses import replace

import numpy as np
import pytest
from pictures import OBJECT, inside, scene, scenes

import cmodel_jax as cm
from cmodel_jax.methods.shape_space import fisher_weight, in_shape_space
from cmodel_jax.vision.correlation import correlate
from cmodel_jax.vision.detector import TemplateDetector, at_level
from cmodel_jax.vision.images import read_image

pytestmark = pytest.mark.xdist_group("weber")

RNG = np.random.default_rng(0)
SIDES = [[read_image(each).pixels for each in scenes(RNG, 20, thing)] for thing in (OBJECT, None)]
OPTIONS = {"method": "weber", "parts": 3, "patch_sizes": (11,)}


@pytest.fixture(scope="module")
def extended():
    return cm.learn(*SIDES, levels=2, matching="orientation", **OPTIONS)


def finds_the_object(recognizer):
    rng = np.random.default_rng(1)
    found, empty, blank = recognizer.detect([scene(rng, (30, 60)), scene(rng), np.zeros((40, 40))])
    assert found["score"] > 0 > max(empty["score"], blank["score"])
    return inside(recognizer, found["objects"][0]["parts"], (30, 60))


@pytest.mark.parametrize("by_orientation", [False, True])
def test_a_template_of_a_coarse_level_is_found_in_the_images_own_pixels(by_orientation):
    image = scene(np.random.default_rng(0), (20, 40), shape=(80, 110)) / 255
    templates = image[31:42, 51:62], at_level(image, 2)[15:26, 25:36]
    detector = TemplateDetector(
        templates, np.zeros(2), (0, 1), 2, None, (0, 2), by_orientation, True
    )
    expected = [[36, 56], [41, 61]]
    np.testing.assert_allclose(detector.peaks(image).points[:, 0], expected, atol=1)
    peaks = [np.unravel_index(own.argmax(), own.shape) for own in detector.maps(image)]
    np.testing.assert_allclose(peaks, expected, atol=1)
    np.testing.assert_allclose(detector.widths, [11, 22])


def test_orientation_ignores_which_side_is_brighter():
    template = OBJECT[None, 12:25, 12:25]
    plain, inverted = (
        correlate(image, template, by_orientation=True) for image in (OBJECT, 1 - OBJECT)
    )
    np.testing.assert_allclose(inverted, plain, atol=1e-4)
    assert plain.max() == plain[12, 12, 0] and 0.5 < plain.max() <= 1


def test_learning_with_levels_and_orientations(extended):
    assert set(extended.detector.levels) == {0, 1}
    assert finds_the_object(extended)


def test_hard_detection_keeps_no_response():
    hard = cm.learn(*SIDES, soft=False, **OPTIONS)
    assert hard.model.attributes is None
    assert finds_the_object(hard)


@pytest.mark.parametrize("approach", ["A1", "A2", "A3"])
def test_each_approach_finds_the_object(extended, approach, tmp_path):
    in_shape_space(extended, approach, *SIDES).save(tmp_path / "soft.npz")
    soft = cm.load(tmp_path / "soft.npz")
    assert finds_the_object(soft)
    (two,) = soft.detect(scene(np.random.default_rng(2), (5, 5), (35, 65)), top=2)
    for corner in (5, 5), (35, 65):
        assert any(inside(soft, found["parts"], corner) for found in two["objects"])
    assert cm.plot.summary(soft).axes


def test_a2_has_the_mean_shape_and_a3_gains_on_a1(extended):
    soft = in_shape_space(extended, "A1", *SIDES)
    gains = []
    for image in SIDES[0][:3] + SIDES[1][:3]:
        first, rigid, climbed = (replace(soft, approach=a).match(image) for a in ("A1", "A2", "A3"))
        assert rigid.shape == pytest.approx(
            float(soft.shape.log_shape_ratio(soft.shape.mean)), abs=0.01
        )
        gains.append(soft.goodness(climbed) - soft.goodness(first))
    assert min(gains) > -1e-4 and max(gains) > 0.01


def test_fishers_weight_is_that_of_the_best_line():
    noise = np.random.default_rng(0).normal(0, [1, 4], (2, 20_000, 2))
    assert fisher_weight(noise[0] + [2, 8], noise[1]) == pytest.approx((8 / 16) / 2, rel=0.05)
