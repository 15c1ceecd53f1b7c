"""Run the code of each notebook and each page of the manual, in a fresh process and folder."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def code_of(path: Path) -> str:
    if path.suffix == ".md":
        return "\n".join(re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))
    cells = json.loads(path.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def main() -> None:
    everything = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")])
    for path in filter(code_of, map(Path, sys.argv[1:] or everything)):
        start, environment = time.perf_counter(), os.environ | {"MPLBACKEND": "agg"}
        with tempfile.TemporaryDirectory() as folder:
            if subprocess.call([sys.executable, "-c", code_of(path)], env=environment, cwd=folder):
                sys.exit(f"{path.name} failed")
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
