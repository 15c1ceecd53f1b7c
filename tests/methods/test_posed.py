"""The scale-invariant and star methods, and exhaustive recognition."""

import json

import numpy as np
import numpyro.distributions as dist
import pytest
from pictures import OBJECT, SIDE, scene, scenes
from PIL import Image
from skimage.transform import rescale

import cmodel_jax as cm
from cmodel_jax import cli
from cmodel_jax.vision.poses import Pose

pytestmark = [pytest.mark.xdist_group("posed"), pytest.mark.optimised]

THING = rescale(OBJECT, 1.5)
SMALL = {"regions": 40, "dimensions": 16, "steps": 30}


def learn(method, **options):
    rng = np.random.default_rng(0)
    return cm.learn(
        scenes(rng, 10, THING), scenes(rng, 10, None), method=method, **SMALL, **options
    )


@pytest.fixture(scope="module")
def star():
    return learn("star", parts=6)


@pytest.fixture(scope="module")
def joint():
    return learn("scale-invariant", parts=3)


@pytest.fixture
def exhaustive(star):
    return star.exhaustive


@pytest.fixture(params=["star", "joint", "exhaustive"])
def recognizer(request):
    return request.getfixturevalue(request.param)


def lies_on(found, centre, side):
    parts = np.array([part for part in found["parts"] if part])
    return (abs(parts - centre) < 0.7 * side).all()


@pytest.mark.parametrize("factor", [1.5, 2.6])
def test_finds_the_object_at_its_own_size_and_another(recognizer, factor):
    rng, thing = np.random.default_rng(1), rescale(OBJECT, factor)
    images = [scene(rng, (15, 70), shape=(130, 190), thing=thing), scene(rng, shape=(130, 190))]
    found, empty = recognizer.detect(images)
    assert found["score"] > 0 > empty["score"] and empty["objects"] == []
    assert lies_on(found["objects"][0], np.add((15, 70), SIDE * factor / 2), SIDE * factor)


def test_two_objects_and_none(recognizer):
    rng = np.random.default_rng(2)
    (two,) = recognizer.detect(scene(rng, (5, 5), (20, 260), shape=(90, 330), thing=THING), top=2)
    for corner in (5, 5), (20, 260):
        assert any(lies_on(f, np.add(corner, len(THING) / 2), len(THING)) for f in two["objects"])
    for record in recognizer.detect([np.zeros((80, 110)), OBJECT[:9, :9], OBJECT[:1, :1]], top=2):
        assert -1000 < record["score"] < 0


def turned_scene():
    image, pose = scene(np.random.default_rng(3), (8, 40), thing=THING), Pose(2 * np.pi / 3)
    centre = pose.forward(np.add([[8, 40]], len(THING) / 2), image.shape)[0]
    return pose.applied(np.float32(image)), centre


def test_the_search_over_angles_finds_a_turned_object_once(recognizer):
    image, centre = turned_scene()
    (record,) = recognizer.detect(image, angles=6)
    assert record["score"] > max(recognizer.score(image)[0], 0)
    (found,) = record["objects"]
    assert lies_on(found, centre, 1.3 * len(THING))


def test_an_oriented_model_needs_no_search():
    oriented, (image, centre) = (
        learn("star", parts=5, detectors="harris", oriented=True),
        turned_scene(),
    )
    assert lies_on(oriented.detect(image)[0]["objects"][0], centre, 1.3 * len(THING))
    assert oriented.exhaustive is None


def test_the_star_keeps_the_best_of_seven_combinations(star):
    kinds, losses = zip(*star.trials, strict=True)
    assert len({frozenset(each) for each in kinds}) == 7
    assert star.detector.kinds == kinds[np.argmin(losses)]


def test_em_raises_the_likelihood(star):
    assert star.history[-1] > star.history[0]


def test_files_and_pictures(recognizer, tmp_path):
    image = scene(np.random.default_rng(4), (8, 40), thing=THING)
    recognizer.save(tmp_path / "model.npz")
    assert cm.load(tmp_path / "model.npz").detect(image) == recognizer.detect(image)
    cli.show(tmp_path / "model.npz", tmp_path / "model.png")
    assert np.asarray(Image.open(tmp_path / "model.png").convert("L")).std() > 10


def test_the_landmarks_map_peaks_on_the_object(exhaustive):
    image = scene(np.random.default_rng(5), (8, 140), shape=(80, 220), thing=THING)
    level = max(exhaustive.ratio_maps(image), key=lambda level: level.log_ratios[0].max())
    assert 130 < level.centres(1)[level.log_ratios[0].max(0).argmax()] < 150 + len(THING)
    drawn = cm.plot.ratio_maps(exhaustive, image).axes[1].images[0].get_array()
    np.testing.assert_array_equal(drawn, exhaustive.ratio_maps(image)[0].log_ratios[0])


def test_the_command_searches_exhaustively(star, joint, tmp_path, capsys):
    Image.fromarray(turned_scene()[0]).convert("L").save(path := tmp_path / "turned.png")
    star.save(model := tmp_path / "model.npz")
    cli.detect(model, [path], True, angles=3, scales=[1, 1.2], exhaustive=True)
    (expected,) = star.exhaustive.detect(path, angles=3, scales=[1, 1.2])
    assert json.loads(capsys.readouterr().out) == expected
    joint.save(model)
    with pytest.raises(cm.InputError, match="needs one model of the method star"):
        cli.detect(model, [path], exhaustive=True)


def test_a_prior_on_presence_holds():
    priors = cm.bayes.Priors(presence=dist.Beta(6e4, 4e4))
    model = learn("star", parts=6, detectors=["harris"], priors=priors).model
    np.testing.assert_allclose(model.presence.probs, 0.6, atol=0.01)


@pytest.mark.parametrize(
    ("images", "options", "cause"),
    [
        ([OBJECT] * 2, {}, "at least 5 images"),
        ([0 * OBJECT] * 5, {}, "blank or tiny"),
        ([OBJECT] * 5, {"background": None}, "needs background"),
        ([OBJECT] * 5, {"parts": 1}, "2 to 48 parts"),
        ([OBJECT] * 5, {"detectors": ["sift"]}, "must be among"),
        ([OBJECT] * 5, {"priors": cm.bayes.Priors(cov=1.0)}, "only one prior"),
    ],
)
def test_refusals(images, options, cause):
    with pytest.raises(cm.InputError, match=cause):
        cm.learn(images, **{"background": [OBJECT], "method": "star", **options})
