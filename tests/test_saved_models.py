"""Files of every format must still open whole, and score as they did. scripts/fixtures.py made
them from the demo's images, whose faces are from Labeled Faces in the Wild."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from pictures import directions

import cmodel_jax as cm
from cmodel_jax import storage

MODELS = Path(__file__).parent / "models"


@pytest.fixture(scope="module")
def images():
    _, test = cm.datasets.faces_in_clutter()
    return [*test.images[:2], test.background[0]]


@pytest.mark.parametrize(
    "path", sorted(MODELS.glob("*/*.npz")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_a_saved_model_opens_whole_and_scores_as_it_did(path, images, tmp_path):
    model = cm.load(path, components=(directions,))
    answers = json.loads(path.with_name("answers.json").read_text())
    if isinstance(model, cm.Recognizer):
        # Another processor may round a detector's weakest point away.
        np.testing.assert_allclose(model.score(images), answers["scores"][path.stem], atol=0.1)
    else:
        found = model.log_ratio(cm.Scenes.from_points(**answers["scenes"]))
        np.testing.assert_allclose(found, answers["scores"][path.stem], atol=2e-3)
    model.save(tmp_path / "again.npz")
    with np.load(path) as old, np.load(tmp_path / "again.npz") as new:
        before, after = (
            {saved[name].astype(float).tobytes() for name in saved if name != "header"}
            for saved in (old, new)
        )
    assert before <= after


def test_every_class_that_files_name_has_a_fixture():
    named = set()
    for path in MODELS.glob(f"format-{storage.VERSION}/*.npz"):
        with np.load(path) as archive:
            named |= set(re.findall(r'"class": "(\w+)"', archive["header"].item()))
    assert named == set(storage._MODULES)
