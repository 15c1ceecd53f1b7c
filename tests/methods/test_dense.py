"""The dense method's options. tests/test_recognizer.py covers its defaults."""

import functools

import numpy as np
import numpyro.distributions as dist
import pytest
from pictures import OTHER, scenes
from skimage.measure import block_reduce

import cmodel_jax as cm
from cmodel_jax.methods.calibration import hold_out, log_odds_line

pytestmark = [pytest.mark.xdist_group("recognizer"), pytest.mark.optimised]


def brightness(image):
    return np.stack([block_reduce(image, 8, f) for f in (np.mean, np.std)], 2)


def test_two_views_are_found_without_a_background_set():
    rng = np.random.default_rng(0)
    recognizer = cm.learn(scenes(rng, 20) + scenes(rng, 20, OTHER), parts=20, steps=20)
    records = recognizer.detect(scenes(rng, 4) + scenes(rng, 4, OTHER))
    components = [record["objects"][0]["component"] for record in records]
    assert components in ([0] * 4 + [1] * 4, [1] * 4 + [0] * 4)
    assert len(records[0]["objects"][0]["parts"]) == 20
    assert (recognizer.score(scenes(rng, 8, None)) < 0).all()


def test_against_a_dull_background_another_bold_thing_is_not_the_object():
    rng = np.random.default_rng(0)
    dull = functools.partial(scenes, rng, dull=True)
    recognizer = cm.learn(dull(24), dull(24, None))
    assert recognizer.report.learned
    assert (recognizer.score(dull(10)) > 0).all()
    assert (recognizer.score(dull(10, OTHER)) < 0).all()


def test_own_features_and_priors(tmp_path):
    rng = np.random.default_rng(1)
    priors = cm.bayes.Priors(presence=0.7, std=dist.LogNormal(np.log(15), 0.02))
    options = {"features": brightness, "priors": priors, "components": 1, "steps": 20}
    recognizer = cm.learn(scenes(rng, 12), scenes(rng, 12, None), **options)
    assert recognizer.score(scenes(rng, 6)).min() > recognizer.score(scenes(rng, 6, None)).max()
    (view,) = recognizer.views
    np.testing.assert_allclose(view.presence.probs, 0.7)
    pixels = np.sqrt(view.shape.variance[1:]) * 8 / recognizer.top_zoom
    np.testing.assert_allclose(pixels, 15, rtol=0.2)

    recognizer.save(tmp_path / "own.npz")
    with pytest.raises(cm.InputError, match="uses the function brightness"):
        cm.load(tmp_path / "own.npz")
    image = scenes(rng, 1)
    assert cm.load(tmp_path / "own.npz", (brightness,)).detect(image) == recognizer.detect(image)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"features": lambda image: image}, "not .rows, columns, channels."),
        ({"features": lambda image: np.ones((14, 14, 3))}, "it must give"),
        ({"priors": cm.bayes.Priors(clutter=2.0)}, "prior on clutter"),
        ({"components": 3}, "at least 9 images"),
        ({"patch_sizes": (11,)}, "no option 'patch_sizes'"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(cm.InputError, match=cause):
        cm.learn(scenes(np.random.default_rng(2), 4), **options)


def test_whole_groups_are_held_out():
    groups = np.repeat(np.arange(30), np.arange(30) % 5 + 1)
    held = hold_out(groups, np.random.default_rng(3))
    assert 0.2 <= held.mean() <= 0.3
    assert not set(groups[held]) & set(groups[~held])


def test_probabilities_are_calibrated():
    rng = np.random.default_rng(4)
    slope, intercept = log_odds_line(rng.normal(130, 20, 2000), rng.normal(90, 20, 500))
    np.testing.assert_allclose([slope, -intercept / slope], [40 / 20**2, 110], rtol=0.1)


def test_a_wide_gap_is_split_near_the_clutter():
    rng = np.random.default_rng(5)
    negative = rng.normal(0, 30, 50)
    slope, intercept = log_odds_line(rng.normal(350, 30, 50), negative)
    assert negative.max() <= -intercept / slope < 140
