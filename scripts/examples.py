"""Run each notebook and page of the manual in a fresh folder: its commands, then its Python."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(path: Path, language: str) -> str:
    if path.suffix == ".md":
        return "\n".join(re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL))
    cells = json.loads(path.read_text())["cells"] if language == "python" else []
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def main() -> None:
    everything = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MPLBACKEND": "agg", "PATH": search_path}
    for path in map(Path, sys.argv[1:] or sorted(everything)):
        start = time.perf_counter()
        commands = ["sh", "-ec", blocks(path, "sh")], [sys.executable, "-c", blocks(path, "python")]
        with tempfile.TemporaryDirectory() as folder:
            if any(subprocess.call(each, env=environment, cwd=folder) for each in commands):
                sys.exit(f"{path.name} failed")
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
