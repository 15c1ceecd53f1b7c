import re

from PIL import Image

from cmodel_jax import cli


def test_demo_learns_faces_and_saves_a_picture(tmp_path, capsys):
    cli.demo(tmp_path / "demo.png")
    error = float(re.search(r"equal error rate: ([\d.]+)%", capsys.readouterr().out)[1])
    assert error < 30
    assert Image.open(tmp_path / "demo.png").width > 1000
