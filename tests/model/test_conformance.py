"""Values from an independent float64 brute force."""

import json
from pathlib import Path

import numpy as np
import pytest

import cmodel_jax as cm

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
@pytest.mark.optimised
def test_case(case):
    rows = case["scenes"]
    model = cm.Constellation.create(**case["model"])
    scenes = cm.Scenes.from_points(
        [row["points"] for row in rows], [row["types"] for row in rows], case["extent"]
    )
    posterior = model.infer(scenes)
    for name, values in [
        ("log_ratio", model.log_ratio(scenes)),
        ("log_ratio", posterior.log_ratio),
        ("log_prob", model.log_prob(scenes)),
    ]:
        assert values.dtype == np.float32
        np.testing.assert_allclose(values, [row[name] for row in rows], atol=2e-3, rtol=1e-5)
    for row, marginals, best in zip(rows, posterior.marginals, posterior.best, strict=True):
        np.testing.assert_allclose(marginals, row["marginals"], atol=1e-3)
        assert best.tolist() in row["best"]
