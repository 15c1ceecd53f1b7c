"""Images without labels: kinds, an unknown share, categories, outlines and merged models."""

import functools
import json
import sys

import numpy as np
import pictures
import pytest
from pictures import OBJECT, OTHER, SIDE
from PIL import Image

import cmodel_jax as cm
from cmodel_jax import cli
from cmodel_jax.methods.membership import BACKGROUND, TWINS, object_probabilities, p_value, report
from cmodel_jax.recognizers.outline import Outline
from cmodel_jax.recognizers.records import found_object
from cmodel_jax.vision.images import read_image

pytestmark = [pytest.mark.xdist_group("discovery"), pytest.mark.optimised]
# Without labels, the gravel must not tell which images hold an object.
scene, scenes = (functools.partial(f, dull=True) for f in (pictures.scene, pictures.scenes))


def written(images, folder):
    folder.mkdir()
    for i, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{i:03}.png")
    return folder


@pytest.fixture
def cmodel(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cmodel", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        return printed.err if stop.value.code else printed.out

    return run


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """36 images of each object and 24 of neither, and what `cmodel discover` makes of them."""
    home, rng = tmp_path_factory.mktemp("discovery"), np.random.default_rng(0)
    written(scenes(rng, 36) + scenes(rng, 36, OTHER) + scenes(rng, 24, None), home / "all")
    cli.discover(home / "all", home / "found")
    return home


@pytest.fixture(scope="module")
def models(home):
    """The files of the models of OBJECT and of OTHER."""
    found = json.loads((home / "found/categories.json").read_text())
    return [each["model"] for each in sorted(found["categories"], key=lambda c: min(c["images"]))]


def test_each_category_has_its_images_model_and_sheet(home):
    found = json.loads((home / "found/categories.json").read_text())
    numbers = [sorted(int(file[-7:-4]) for file in c["images"]) for c in found["categories"]]
    assert sorted(numbers) == [list(range(36)), list(range(36, 72))]
    assert len(found["left_out"]) == 24
    for category in found["categories"]:
        assert category["p_value"] < 0.01
        assert Image.open(category["sheet"]).width > 500
        assert len(cm.load(category["model"]).report.members) == 36


def test_clutter_alone_has_no_category(tmp_path, cmodel):
    folder = written(scenes(np.random.default_rng(1), 45, None), tmp_path / "clutter")
    assert cmodel("discover", folder, "-o", tmp_path / "found").startswith("Nothing was learned")
    assert [file.name for file in (tmp_path / "found").iterdir()] == ["categories.json"]


def test_discovery_replaces_nothing_and_needs_enough_images(home, cmodel):
    assert "not a new or empty folder" in cmodel("discover", home / "all", "-o", home / "found")
    with pytest.raises(cm.InputError, match="at least 21 images"):
        cm.discover(scenes(np.random.default_rng(2), 20))


def test_merged_models_tell_and_count_their_objects(models, tmp_path, cmodel):
    cmodel("merge", *models, "-o", tmp_path / "both.npz")
    both, rng = cm.load(tmp_path / "both.npz"), np.random.default_rng(3)
    images = [*scenes(rng, 1), *scenes(rng, 1, OTHER), scene(rng)]
    own = np.array([cm.load(model).score(images) for model in models])
    np.testing.assert_allclose(both.score(images), np.logaddexp(*own) - np.log(2), atol=1e-4)
    assigned = both.assign(images)
    assert assigned.component[:2].tolist() == [0, 1]
    assert (assigned.probability > 0.5).tolist() == [True, True, False]

    wide = np.hstack(images)
    left, right = sorted(both.detect(wide)[0]["objects"], key=lambda found: found["box"][1])
    assert (left["component"], right["component"]) == (0, 1)
    folder = written([wide], tmp_path / "wide")
    (folder / "broken.png").write_text("no image")
    assert cmodel("detect", tmp_path / "both.npz", folder).count("error") == 1
    assert "2 objects" in cmodel("detect", tmp_path / "both.npz", folder / "000.png")
    assert "Saved" not in cmodel("show", tmp_path / "both.npz", "-o", tmp_path / "both.png")
    assert Image.open(tmp_path / "both.png").width > 1000


def test_equal_components_leave_an_image_undecided(models):
    twice = cm.merge([cm.load(models[0])] * 2)
    image = scenes(np.random.default_rng(4), 1)
    (record,) = twice.iter_detect(image, responsibilities=True)
    assert (record["component"], len(record["objects"])) == (None, 1)
    np.testing.assert_allclose(record["responsibilities"], 0.5)


def test_masks_lie_on_the_objects(models, tmp_path, cmodel):
    rng, corners = np.random.default_rng(5), [(10, 15), (60, 130)]
    folder = written([scene(rng, *corners, shape=(120, 200)), scene(rng)], tmp_path / "images")
    lines = cmodel("detect", models[0], folder, "--masks", tmp_path / "masks", "--json")
    files = [json.loads(line)["mask"] for line in lines.splitlines()]
    assert files == [str(tmp_path / f"masks/00{i}.png") for i in range(2)]
    truth = np.zeros((120, 200), bool)
    for row, column in corners:
        truth[row : row + SIDE, column : column + SIDE] = True
    mask, empty = (np.asarray(Image.open(file)) > 0 for file in files)
    assert truth[mask].mean() > 0.9
    assert mask[truth].mean() > 0.4
    assert not empty.any()
    assert np.unique(cm.load(models[0]).mask(folder / "000.png")).tolist() == [0, 1, 2]


def test_an_outline_learns_a_shape_that_its_box_does_not_give():
    rng, shape = np.random.default_rng(6), (80, 110)

    def sighting(corner):
        letter = np.zeros(shape, bool)
        letter[corner[0] :, corner[1] :][:40, :12] = True
        letter[corner[0] :, corner[1] :][28:40, :40] = True
        image = np.where(letter, rng.choice([10, 245]), scene(rng)).astype(np.uint8)
        parts = corner + np.array([[2.0, 6], [34, 6], [34, 36]])
        box = np.array([corner, corner + 40]) - 0.5
        return read_image(image), found_object(shape, 1, box, parts, np.ones(3, bool)), letter

    *seen, (image, found, letter) = map(sighting, rng.integers(10, 30, (21, 2)))
    mask = Outline.learn([each[:2] for each in seen]).mask(image, found) > 0.5
    assert (mask & letter).sum() / (mask | letter).sum() > 0.85


def test_learn_says_which_images_hold_the_object(tmp_path, cmodel):
    rng = np.random.default_rng(7)
    folder = written(scenes(rng, 24) + scenes(rng, 24, None), tmp_path / "images")
    background = written(scenes(rng, 40, None), tmp_path / "background")
    told = json.loads(
        cmodel("learn", folder, "--background", background, "-o", tmp_path / "m.npz", "--json")
    )
    assert told["learned"]
    assert told["share"] == pytest.approx(0.5, abs=0.02)
    assert [each["probability"] > 0.5 for each in told["images"]] == [True] * 24 + [False] * 24


def test_learn_says_when_nothing_was_learned():
    rng = np.random.default_rng(8)
    with pytest.warns(cm.NothingLearnedWarning, match="Nothing was learned"):
        recognizer = cm.learn(scenes(rng, 50, None), scenes(rng, 50, None), steps=20)
    assert recognizer.report.learned is False
    assert not len(recognizer.report.members)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dense", "steps": 20},
        {"method": "weber", "parts": 3, "patch_sizes": (11,)},
        {"method": "star", "parts": 10, "detectors": "harris", "steps": 60},
    ],
    ids=lambda options: options["method"],
)
def test_components_take_a_kind_each(options):
    rng = np.random.default_rng(9)
    images = scenes(rng, 16) + scenes(rng, 16, OTHER)
    recognizer = cm.learn(images, scenes(rng, 30, None), components=2, **options)
    assert recognizer.report.learned
    found = recognizer.assign(scenes(rng, 4) + scenes(rng, 4, OTHER)).responsibilities.argmax(1)
    assert found.tolist() in ([0] * 4 + [1] * 4, [1] * 4 + [0] * 4)


def test_one_view_is_split_into_kinds_that_differ_in_a_detail():
    rng, changed = np.random.default_rng(10), OBJECT.copy()
    changed[SIDE // 2 :, SIDE // 2 :] = OTHER[: SIDE // 2, : SIDE // 2]
    images = scenes(rng, 16) + scenes(rng, 16, changed)
    recognizer = cm.learn(images, scenes(rng, 30, None), components=2, steps=60)
    found = recognizer.assign(scenes(rng, 4) + scenes(rng, 4, changed)).responsibilities.argmax(1)
    assert found.tolist() in ([0] * 4 + [1] * 4, [1] * 4 + [0] * 4)


@pytest.mark.filterwarnings("ignore:too few distinct")
def test_tight_crops_are_the_box():
    rng = np.random.default_rng(11)
    crops = [scene(rng, (6, 0), shape=(SIDE + 6, SIDE)) for _ in range(12)]
    recognizer = cm.learn(crops, scenes(rng, 12, None), steps=20)
    (found,) = recognizer.detect(scene(rng, (30, 40)), top=1)[0]["objects"]
    np.testing.assert_allclose(found["box"], [24, 40, 30 + SIDE, 40 + SIDE], atol=6)


@pytest.mark.parametrize(("present", "absent"), [(60, 140), (120, 80), (195, 5), (200, 0)])
def test_the_share_is_read_from_the_scores(present, absent):
    rng = np.random.default_rng(12)
    scores = np.append(rng.normal(9, 1.3, present), rng.gumbel(size=absent))
    probabilities = object_probabilities(scores, rng.gumbel(size=45))
    assert probabilities.mean() == pytest.approx(present / 200, abs=0.02)


def test_chance_passes_the_test_as_seldom_as_it_should():
    rng = np.random.default_rng(13)
    values = np.array([p_value(*rng.gumbel(size=(2, 12))) for _ in range(300)])
    assert 0.05 < np.mean(values <= 0.1) < 0.15
    assert p_value(np.arange(12) + 12.0, np.arange(12)) < 0.001
    assert p_value(np.ones(12), np.ones(12)) == 1


def test_few_images_leave_the_answer_open():
    def learned(scores, clutter, against=BACKGROUND):
        return report(scores, np.arange(len(scores)), clutter, against).learned

    assert learned(np.array([5.0, 6]), np.arange(3.0)) is None
    assert learned(np.arange(4.0) + 9, np.arange(8.0)) is True
    assert learned(np.arange(12.0), np.arange(12.0)) is False
    assert learned(np.arange(40.0) + 12, np.arange(40.0)) is True
    assert learned(np.arange(40.0) + 12, np.arange(40.0), TWINS) is False
