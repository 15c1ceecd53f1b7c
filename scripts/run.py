"""Set up .venv on first use, then run the demo, tests, examples or linters in it.

usage: python scripts/run.py demo|test|examples|lint [ARGUMENT...]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TASKS = {
    "demo": [["cmodel_jax", "demo"]],
    "test": [["pytest", "-n", "2", "--dist", "loadgroup"]],
    "examples": [["scripts.examples"]],
    "lint": [["ruff", "check", "."], ["ruff", "format", "--check", "."], ["mypy"]],
}


def run(*arguments: str) -> None:
    if status := subprocess.call([str(PYTHON), "-m", *arguments], cwd=ROOT):
        sys.exit(status)


def set_up() -> None:
    wanted, installed = (ROOT / "pyproject.toml").read_bytes(), ENVIRONMENT / "installed.toml"
    if not (installed.exists() and installed.read_bytes() == wanted):
        print("Installing into .venv ...", flush=True)
        venv.create(ENVIRONMENT, with_pip=True)
        run("pip", "install", "--quiet", "--disable-pip-version-check", "--editable", ".[dev]")
        installed.write_bytes(wanted)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit("cmodel_jax needs Python 3.14 or later")
    set_up()
    for command in TASKS[sys.argv[1]]:
        run(*command, *sys.argv[2:])
