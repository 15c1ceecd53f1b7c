"""Interruptions, full disks and rival processes cost no model."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from pictures import scenes
from PIL import Image

import cmodel_jax as cm

SAVED = Path(__file__).parent / "models" / "format-1"
INTERRUPTIBLE = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
CRAMPED = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
SAVE_FOR_EVER = """
import sys, cmodel_jax as cm
model = cm.load(sys.argv[1])
model.save(sys.argv[2])
print(flush=True)
while True:
    model.save(sys.argv[2])
"""


@pytest.fixture
def old(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "models").mkdir()
    return Path(shutil.copy(SAVED / "weber.npz", tmp_path / "models" / "old.npz"))


def cmodel(first):
    return sys.executable, "-c", f"{first}; import cmodel_jax.__main__"


def is_untouched(old):
    same = old.read_bytes() == (SAVED / "weber.npz").read_bytes()
    return same and [*old.parent.iterdir()] == [old]


def test_an_interrupted_learn_leaves_the_old_model(old, tmp_path):
    (tmp_path / "train").mkdir()
    for i, image in enumerate(scenes(np.random.default_rng(0), 20)):
        Image.fromarray(image).save(tmp_path / "train" / f"{i}.png")
    with subprocess.Popen(
        [*cmodel(INTERRUPTIBLE), "learn", tmp_path / "train", "-o", old],
        stderr=subprocess.PIPE,
        text=True,
    ) as learner:
        while not any(tmp_path.glob("cache/*")) and learner.poll() is None:
            time.sleep(0.1)
        while learner.poll() is None:  # JAX's hook in the garbage collector can swallow one
            learner.send_signal(signal.SIGINT)
            time.sleep(2)
    assert learner.returncode in (130, -signal.SIGINT)
    assert is_untouched(old)


def test_a_full_disk_is_one_line_and_leaves_the_old_model(old):
    result = subprocess.run(
        [*cmodel(CRAMPED), "merge", SAVED / "dense.npz", SAVED / "star.npz", "-o", old],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (1, f"error: {old}: File too large\n")
    assert is_untouched(old)


def test_rivals_that_are_killed_while_saving_always_leave_a_whole_model(old):
    rivals = [
        subprocess.Popen(
            [sys.executable, "-c", SAVE_FOR_EVER, SAVED / name, old], stdout=subprocess.PIPE
        )
        for name in ("dense.npz", "star.npz")
    ]
    try:
        assert all(rival.stdout.readline() for rival in rivals)
        seen = []
        while len(set(seen)) < 2 or len(seen) < 30:
            assert all(rival.poll() is None for rival in rivals)
            seen.append(cm.load(old).method)
    finally:
        for rival in rivals:
            rival.kill()
            rival.communicate()
    assert {*seen, cm.load(old).method} == {"dense", "star"}
