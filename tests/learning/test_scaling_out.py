"""Streams, checkpoints, devices and processes all give the model of one plain fit."""

import os
import socket
import subprocess
import sys
import weakref
from dataclasses import replace

import jax
import numpy as np
import pytest

import cmodel_jax as cm
from cmodel_jax.learning import fitting, runs

pytestmark = pytest.mark.xdist_group("scaling out")


def problem():
    truth = cm.Constellation.create(
        [0, 1, 0], [[0, 0], [3, 1], [1, 4]], [0.1] * 6, [0.8] * 3, [2, 2]
    )
    attributes = cm.GaussianAttributes(np.ones((3, 1)), np.ones((3, 1)), [[0], [0]], [[1], [1]])
    truth = replace(truth, attributes=attributes)
    start = replace(truth, shape=cm.GaussianShape(truth.shape.mean + 0.3, np.eye(6)))
    return start, truth.sample(jax.random.key(0), 101, (20, 20))[0]


def assert_same(a, b, atol=2e-3):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(x, y, atol=atol)


class Batches:
    """Makes its batches on demand, and counts how many are alive at once."""

    def __init__(self, scenes, size):
        self.scenes, self.size, self.alive, self.most = scenes, size, weakref.WeakSet(), 0

    def __iter__(self):
        for first in range(0, len(self.scenes), self.size):
            self.alive.add(batch := self.scenes[first : first + self.size])
            self.most = max(self.most, len(self.alive))
            yield batch


@pytest.fixture(scope="module")
def plain():
    return cm.fit(problem()[1], [0, 1, 0], n_init=4, tol=1e-6).model


def test_a_stream_gives_the_same_model_and_is_not_kept(plain, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLE_SCENES", 30)
    start, scenes = problem()
    batches = Batches(scenes, 10)
    np.testing.assert_allclose(plain.log_prob(iter(batches)), plain.log_prob(scenes), atol=1e-3)
    streamed = cm.fit(batches, [0, 1, 0], n_init=4, tol=1e-6).model
    np.testing.assert_allclose(streamed.log_ratio(scenes), plain.log_ratio(scenes), atol=0.1)
    assert batches.most <= 5
    with pytest.raises(cm.InputError, match="only once"):
        cm.fit(iter(batches), init=start)


class LogitPresence(cm.Presence):
    logits: jax.Array

    def log_table(self):
        return cm.IndependentPresence(jax.nn.sigmoid(self.logits)).log_table()


def test_a_component_without_an_m_step_streams_too(plain):
    start = replace(plain, presence=LogitPresence(np.zeros(3, "f4")))
    fitted = cm.fit(Batches(problem()[1], 51), init=start, tol=1e-3).model
    np.testing.assert_allclose(fitted.presence.marginals(), plain.presence.probs, atol=0.02)


@pytest.mark.parametrize("streamed", [False, True])
def test_an_interrupted_fit_resumes(streamed, tmp_path, monkeypatch):
    start, scenes = problem()
    data, path = Batches(scenes, 10) if streamed else scenes, tmp_path / "progress.npz"
    options = {"init": start} if streamed else {"part_types": [0, 1, 0], "n_init": 4}
    name = "_step_on_host" if streamed else "_iterate_all"
    step, calls, limit = getattr(runs, name), [], [np.inf]

    def counted(*arguments):
        calls.append(1)
        if len(calls) > limit[0]:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(runs, name, counted)
    monkeypatch.setattr("cmodel_jax.learning.checkpoint._WRITING_SHARE", 1)
    whole = cm.fit(data, **options)
    total, limit[0] = len(calls), len(calls) - 1
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        cm.fit(data, checkpoint=path, **options)
    calls.clear()
    resumed = cm.fit(data, checkpoint=path, **options)
    assert len(calls) == 1 < total
    assert_same(resumed, whole, atol=0)

    saved = path.read_bytes()
    with pytest.raises(cm.InputError, match="other scenes or settings"):
        cm.fit(scenes[1:], checkpoint=path, **options)
    assert path.read_bytes() == saved
    path.write_text("notes")
    with pytest.raises(cm.InputError, match="not a checkpoint"):
        cm.fit(data, checkpoint=path, **options)
    assert path.read_text() == "notes"


WORKER = """
import runpy, sys
import jax, numpy as np
test_file, folder, address, processes, number = sys.argv[1:]
if int(processes) > 1:
    jax.distributed.initialize(
        address, int(processes), int(number),
        coordinator_bind_address=address, cluster_detection_method="deactivate",
    )
import cmodel_jax as cm
scenes = runpy.run_path(test_file)["problem"]()[1].shard()
model = cm.fit(scenes, [0, 1, 0], n_init=4, tol=1e-6, checkpoint=f"{folder}/progress.npz").model
model.save(f"{folder}/{number}.npz")
devices = len(model.plan(scenes).batches[0].points.sharding.device_set)
np.savez(
    f"{folder}/scores{number}.npz",
    devices=devices, exact=model.log_ratio(scenes), pruned=model.log_ratio(scenes[:2], "pruned"),
)
"""


@pytest.mark.parametrize(("processes", "devices"), [(1, 3), (2, 1)])
def test_devices_and_processes_give_the_single_model(processes, devices, plain, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, "-c", WORKER, __file__, tmp_path, address, str(processes)]
    workers = [subprocess.Popen([*command, str(i)], env=environment) for i in range(processes)]
    try:
        assert [worker.wait(300) for worker in workers] == [0] * processes
    finally:
        for worker in workers:
            worker.kill()
    expected = plain.log_ratio(problem()[1])
    for i in range(processes):
        scores = np.load(tmp_path / f"scores{i}.npz")
        assert scores["devices"] == processes * devices
        np.testing.assert_allclose(scores["exact"], expected, atol=0.02)
        np.testing.assert_allclose(scores["pruned"], expected[:2], atol=0.02)
        assert_same(cm.load(tmp_path / f"{i}.npz"), plain)


def test_a_checkpoint_knows_the_batches_after_its_sample(tmp_path, monkeypatch):
    start, scenes = problem()
    monkeypatch.setattr(fitting, "_SAMPLE_SCENES", 50)
    cm.fit([scenes[:50], scenes[50:]], init=start, checkpoint=tmp_path / "progress")
    with pytest.raises(cm.InputError, match="of other scenes"):
        cm.fit([scenes[:50], scenes[60:]], init=start, checkpoint=tmp_path / "progress")


def test_fit_forgets_compiled_code_only_near_the_limit_on_mappings(monkeypatch):
    (start, scenes), cleared = problem(), []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for share, expected in (1.0, []), (0.0, [True]):
        monkeypatch.setattr("cmodel_jax.inference.xla._MAPPINGS", share)
        cm.fit(scenes, init=start)
        assert cleared == expected
