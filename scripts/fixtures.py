"""Save a model of each kind, from the demo's images, as the tests' fixtures of this file format.

Run `python -m scripts.fixtures` once for each new format. Earlier folders stay as they are.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import cmodel_jax as cm
from cmodel_jax.storage import VERSION
from tests.pictures import directions

FOLDER = Path(__file__).parents[1] / f"tests/models/format-{VERSION}"
IMAGES = 24


def main() -> None:
    if FOLDER.exists():
        sys.exit(f"{FOLDER} exists already")
    train, test = cm.datasets.faces_in_clutter()

    def learn(**options: Any) -> Any:
        return cm.learn(train.images[:IMAGES], train.background[:IMAGES], **options)

    few = {"parts": 8, "components": 1, "steps": 20}
    weber = {"method": "weber", "parts": 3, "patch_sizes": (11,)}
    regions = {"parts": 4, "steps": 20, "dimensions": 12}
    models = {
        "dense": learn(**few),
        "own-features": learn(features=directions, **few),
        "dinov2": learn(features="dinov2", **few),
        "weber": learn(**weber),
        "soft": learn(approach="A1", **weber),
        "scale-invariant": learn(method="scale-invariant", **regions),
        "star": learn(method="star", detectors="harris", **regions),
    }
    models["merged"] = cm.merge([models["dense"], models["weber"]])

    detector, one = models["weber"].detector, models["weber"].model
    scenes = cm.Scenes.concatenate([*map(detector, train.images)])
    tables = {"presence": "joint", "clutter": "overdispersed", "covariance": "star", "n_init": 4}
    models["constellation"] = one
    models["star-on-points"] = cm.fit(scenes, [0, 1, 2], **tables).model
    models["mixture"] = cm.fit(scenes, init=one, share="learn").model
    models["motifs"] = cm.Motifs([replace(one, attributes=None)], 1.0, train.images[0].size, 4)
    models["posterior"] = cm.bayes.svi(scenes, init=one, steps=100, draws=8)

    images = [*test.images[:2], test.background[0]]
    seen = [*cm.Scenes.concatenate([*map(detector, images)])]
    asked = {name: [getattr(own, name).tolist() for own in seen] for name in seen[0]._fields}
    asked["extent"] = images[0].shape
    answers = {
        name: model.score(images)
        if isinstance(model, cm.Recognizer)
        else model.log_ratio(cm.Scenes.from_points(**asked))
        for name, model in models.items()
    }
    FOLDER.mkdir(parents=True)
    for name, model in models.items():
        model.save(FOLDER / f"{name}.npz")
    scores = {name: np.asarray(own, float).round(4).tolist() for name, own in answers.items()}
    (FOLDER / "answers.json").write_text(json.dumps({"scenes": asked, "scores": scores}) + "\n")


if __name__ == "__main__":
    main()
