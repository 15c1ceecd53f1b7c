import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/model.md").read_text(), re.DOTALL)
    names = {"__name__": __name__}
    exec("\n".join(blocks), names)
    assert (names["posterior"].best == names["truth"]).mean() > 0.8


def test_the_notebook_runs(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    cells = json.loads((ROOT / "notebooks/points.ipynb").read_text())["cells"]
    names = {}
    exec("\n".join("".join(c["source"]) for c in cells if c["cell_type"] == "code"), names)
    assert names["curve"].auc > 0.9
