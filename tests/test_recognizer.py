"""From training folders to detections, through the command line and Python."""

import json
import subprocess
import sys

import numpy as np
import numpyro.distributions as dist
import pytest
from pictures import OBJECT, SIDE, inside, scene, scenes
from PIL import Image
from skimage.transform import rescale

import cmodel_jax as cm
from cmodel_jax import cli
from cmodel_jax.vision.images import list_images

pytestmark = pytest.mark.xdist_group("recognizer")  # one worker learns the model, once


def cmodel(*arguments):
    command = [sys.executable, "-m", "cmodel_jax", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Folders of images, and the model that `cmodel learn` makes from the training ones."""
    home, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    for name, count in [("train", 20), ("clutter", 20), ("test", 6), ("test-clutter", 6)]:
        (home / name).mkdir()
        for i, image in enumerate(scenes(rng, count, None if "clutter" in name else OBJECT)):
            Image.fromarray(image).save(home / name / f"{i}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        options = ["--background", home / "clutter", "-o", home / "model.npz"]
        result = cmodel("learn", home / "train", *options)
        assert result.returncode == 0, result.stderr
        yield home


@pytest.fixture(scope="module")
def dense(home):
    return cm.load(home / "model.npz")


@pytest.fixture(scope="module")
def weber(home):
    options = {"method": "weber", "parts": 3, "patch_sizes": (11,)}
    cm.learn(home / "train", home / "clutter", **options).save(home / "weber.npz")
    return cm.load(home / "weber.npz")


@pytest.fixture(params=["dense", "weber"])
def recognizer(request):
    return request.getfixturevalue(request.param)


@pytest.mark.optimised
def test_python_learns_the_same_model_and_the_file_keeps_it(home, dense):
    learned = cm.learn(home / "train", sorted((home / "clutter").iterdir()))
    learned.save(home / "again.npz")
    records = learned.detect(home / "test")
    assert cm.load(home / "again.npz").detect(home / "test") == records
    assert dense.detect(home / "test") == records


def test_learn_leaves_a_contact_sheet_that_is_never_taken_for_a_photograph(home):
    assert np.asarray(Image.open(home / "model.npz.png").convert("L")).std() > 10
    assert home / "model.npz.png" not in list_images(home)


@pytest.mark.parametrize("factor", [0.7, 1.7])
def test_dense_finds_the_object_mirrored_and_at_another_size(dense, factor):
    thing = rescale(OBJECT[:, ::-1], factor, anti_aliasing=factor < 1)
    (record,) = dense.detect(scene(np.random.default_rng(4), (5, 25), thing=thing))
    (found,) = record["objects"]
    corners = np.reshape(found["box"], (2, 2))
    np.testing.assert_allclose(corners.mean(0), np.add((5, 25), len(thing) / 2), atol=6 * factor)
    np.testing.assert_allclose(np.ptp(corners, axis=0), len(thing), rtol=0.5)


def test_finds_the_object_where_it_is(recognizer):
    rng = np.random.default_rng(1)
    images = [scene(rng, (30, 60)), scene(rng)]
    found, empty = recognizer.detect(images)
    assert found["probability"] > 0.5 > empty["probability"]
    assert [found["score"], empty["score"]] == recognizer.score(images).tolist()
    assert empty["objects"] == []
    assert inside(recognizer, found["objects"][0]["parts"], (30, 60))
    top, left, bottom, right = found["objects"][0]["box"]
    assert top < 30 + SIDE / 2 < bottom and left < 60 + SIDE / 2 < right


def test_several_objects_and_weak_ones(recognizer):
    rng = np.random.default_rng(2)
    two, none = recognizer.detect([scene(rng, (5, 5), (35, 65)), scene(rng)], top=2)
    for corner in (5, 5), (35, 65):
        assert any(
            inside(recognizer, found["parts"], corner) and found["score"] > 0
            for found in two["objects"]
        )
    scores = [found["score"] for found in none["objects"]]
    assert len(scores) == 2
    assert 0 > scores[0] >= scores[1]


def test_a_second_object_may_not_draw_on_the_first(dense, monkeypatch):
    monkeypatch.setattr("cmodel_jax.recognizers.dense._OVERLAP", 0.9)
    (record,) = dense.detect(scene(np.random.default_rng(1), (20, 30)))
    assert len(record["objects"]) == 1


def test_tall_images_are_searched_as_wide_ones_are(dense):
    """They are laid on their side. What lies far from the object must not matter."""
    whole = scene(np.random.default_rng(5), (20, 25), shape=(200, 200))
    whole[0, 1] = 255  # so that both span one range
    tall, wide = (dense.detect(each)[0]["objects"][0] for each in (whole[:, :100], whole[:100]))
    np.testing.assert_allclose(tall["box"], wide["box"], atol=5)
    np.testing.assert_allclose(tall["score"], wide["score"], rtol=0.15)


def test_images_of_many_sizes_compile_few_programs(dense, compilations):
    shapes = np.random.default_rng(6).integers(60, 200, (40, 2))
    with compilations() as names:
        dense.score([scene(np.random.default_rng(7), shape=shape) for shape in shapes])
    assert len(set(names)) <= 14


def test_the_search_over_poses_finds_an_object_on_its_side_and_too_large(recognizer):
    upright = Image.fromarray(scene(np.random.default_rng(1), (30, 60)))
    image = np.rot90(upright.resize((220, 160)))
    (record,) = recognizer.detect(image, angles=4, scales=(0.5, 1))
    (found,) = record["objects"]
    parts = [part and (part[1], 219 - part[0]) for part in found["parts"]]
    assert inside(recognizer, parts, (30, 60), scale=2)
    assert record["score"] > max(recognizer.score(image)[0], 0)
    with pytest.raises(cm.InputError, match="angles must be a count"):
        recognizer.score(image, angles=0)


def test_a_twelve_megapixel_image_is_reported_in_its_own_pixels(recognizer):
    small = scene(np.random.default_rng(3), (100, 40), shape=(167, 223))
    (record,) = recognizer.detect(Image.fromarray(small).resize((223 * 18, 167 * 18)))
    assert inside(recognizer, record["objects"][0]["parts"], (100, 40), scale=18)


def test_blank_and_tiny_images_score_low(recognizer):
    images = [
        np.zeros((80, 110)),
        np.full((500, 700, 3), 200, np.uint8),
        OBJECT[:9, :9],
        OBJECT[:1, :1],
    ]
    for record in recognizer.detect(images, top=1):
        assert -100 < record["score"] < 0
        assert all(found["score"] < 0 for found in record["objects"])
        assert recognizer.method == "dense" or record["objects"] == []  # it has no points to list
    assert recognizer.score([]).shape == (0,)


def test_detect_reports_good_images_beside_broken_ones(home, tmp_path):
    original = (home / "test" / "0.png").read_bytes()
    (tmp_path / "é $1$.png").write_bytes(original)
    (tmp_path / "broken.png").write_bytes(original[:200])
    result = cmodel("detect", home / "model.npz", tmp_path, "--json", "--draw", tmp_path)
    assert result.returncode == 1
    (record,) = map(json.loads, result.stdout.splitlines())
    assert list(record) == ["file", "score", "probability", "objects"]
    assert list(record["objects"][0]) == ["score", "box", "component", "parts"]
    (line,) = result.stderr.splitlines()
    assert "broken.png" in line
    assert (tmp_path / "é $1$.png").read_bytes() == original
    assert (tmp_path / "é $1$-2.png").exists()


def test_evaluate(home, tmp_path, capsys):
    cli.evaluate(
        home / "model.npz", home / "test", home / "test-clutter", True, tmp_path / "roc.svg"
    )
    rates = json.loads(capsys.readouterr().out)
    assert rates == {"equal_error_rate": 0, "auc": 1, "detection_rate_at_zero_false_alarms": 1}
    assert "Equal error rate" in (tmp_path / "roc.svg").read_text()


def test_show(recognizer, tmp_path):
    recognizer.save(tmp_path / "model.npz")
    cli.show(tmp_path / "model.npz", tmp_path / "model.png")
    assert np.asarray(Image.open(tmp_path / "model.png").convert("L")).std() > 10


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("learn empty --background ../clutter -o old.npz", "empty: no images"),
        ("learn nowhere --background ../clutter -o old.npz", "nowhere: No such file"),
        ("learn blank --background ../clutter -o old.npz --method weber", "0 recurring patterns"),
        ("learn blank -o old.npz", "are blank"),
        ("learn ../train/0.png -o old.npz", "at least 3 images"),
        ("learn ../train -o old.npz --method weber", "needs background"),
        ("learn ../train -o old.npz --method weber --features dinov2", "no option 'features'"),
        ("learn ../train -o old.npz --features sift", "no features 'sift'"),
        ("learn ../train -o old.npz --features empty", "cannot read DINOv2's weights"),
        ("learn ../train --background ../clutter -o nowhere/new.npz", "folder does not exist"),
        ("learn ../train --background ../clutter -o old.npz --parts 300", "1 to 200 parts"),
        ("learn ../train --background ../clutter -o old.npz --method x", "no method 'x'"),
        ("samples blank", "not a new or empty folder"),
        ("detect old.npz ../test", "old.npz: damaged"),
        ("show ../model.npz -o old.npz", "must end in .png"),
    ],
)
def test_failures_are_one_line_and_overwrite_nothing(home, command, cause, monkeypatch, capsys):
    for name in ("empty", "blank"):
        (home / "bad" / name).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(home / "bad")
    for name in "abc":
        Image.new("L", (50, 50)).save(f"blank/{name}.png")
    (home / "bad" / "old.npz").write_text("old")
    monkeypatch.setattr(sys, "argv", ["cmodel", *command.split()])
    monkeypatch.setattr(cli.os, "environ", dict(cli.os.environ))
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (home / "bad" / "old.npz").read_text() == "old"


@pytest.mark.optimised
def test_priors_reach_webers_model(home):
    priors = cm.bayes.Priors(
        cov=cm.bayes.RoundCovariance(9.0, 1e3, 1e3), presence=0.7, clutter=dist.Gamma(2e4, 1e4)
    )
    folders = home / "train", home / "clutter"
    recognizer = cm.learn(*folders, method="weber", parts=2, patch_sizes=(11,), priors=priors)
    np.testing.assert_allclose(recognizer.model.presence.probs, 0.7)
    np.testing.assert_allclose(recognizer.model.clutter.counts, 2, rtol=0.02)
    np.testing.assert_allclose(np.diag(recognizer.model.shape.cov), 9, rtol=0.15)
    assert recognizer.score(home / "test").min() > recognizer.score(home / "test-clutter").max()
