"""Run each notebook's cells in a fresh process. Their assertions are the check."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def main() -> None:
    notebooks = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
    for path in map(Path, sys.argv[1:] or notebooks):
        cells = json.loads(path.read_text())["cells"]
        code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
        start, environment = time.perf_counter(), os.environ | {"MPLBACKEND": "agg"}
        if subprocess.run([sys.executable, "-c", code], env=environment).returncode:
            sys.exit(f"{path.name} failed")
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
