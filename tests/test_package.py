"""The package's layers, its start, and its manual."""

import ast
import functools
import re
import subprocess
import sys
from pathlib import Path

import cmodel_jax as cm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
# As in docs/architecture.md. A module may import those before it.
LAYERS = (
    "errors ragged parallel progress storage scenes+windows inference model learning bayes metrics"
    " vision recognizers methods datasets plot cli __main__ __init__"
)


def test_imports_point_one_way():
    rank = {name: k for k, layer in enumerate(LAYERS.split()) for name in layer.split("+")}
    for path in ROOT.glob("cmodel_jax/**/*.py"):
        own = Path(path.relative_to(ROOT).parts[1]).stem
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cmodel_jax"):
                for name in node.names:
                    used = f"{node.module}.{name.name}".split(".")[1]
                    assert rank[used] <= rank[own], f"{path} imports {used}"


def test_help_loads_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "cmodel_jax", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "detect" in result.stdout and "typer" in loaded
    assert not loaded & {"jax", "numpy"}


def test_every_public_name_is_in_the_manual():
    listed = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert {*cm.__all__, *cm.bayes.__all__, *cm.plot.__all__} <= listed


def test_the_names_in_the_manual_exist():
    for page in PAGES:
        for name in re.findall(r"`cm\.([\w.]*\w)", page.read_text()):
            assert functools.reduce(getattr, name.split("."), cm) is not None
        for module in re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text()):
            assert any((ROOT / top / module).exists() for top in ("cmodel_jax", "")), module


def test_the_links_in_the_manual_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in slugs, f"{page.name}: {file}#{anchor}"
