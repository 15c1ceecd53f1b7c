import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from oracle import random_problem

import cmodel_jax as cm
from cmodel_jax import storage


@pytest.fixture
def saved(tmp_path):
    cm.Constellation.create(**random_problem(0, [0, 1])[0]).save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


def rewrite(path, **changes):
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays | changes)


@pytest.mark.parametrize("joint", [False, True])
def test_round_trip(tmp_path, joint):
    arguments, scenes = random_problem(0, [0, 1], joint=joint)
    extra = {"part_types": ["é", "$b"], "cov": np.ones(4), "area": None} if joint else {}
    model = cm.Constellation.create(**arguments | extra)
    model.save(tmp_path / "no-ending")
    loaded = cm.load(tmp_path / "no-ending")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    np.testing.assert_array_equal(loaded.log_prob(scenes), model.log_prob(scenes))


class OwnPresence(cm.Presence):
    logits: jax.Array

    def log_table(self):
        return jax.nn.log_softmax(self.logits)


def test_own_components_load_only_when_passed(saved):
    replace(cm.load(saved), presence=OwnPresence(np.arange(4.0))).save(saved)
    with pytest.raises(cm.InputError, match="uses the class OwnPresence"):
        cm.load(saved)
    assert cm.load(saved, components=(OwnPresence,)).presence.logits.tolist() == [0, 1, 2, 3]


def test_a_newer_file_is_refused(saved):
    rewrite(saved, header=json.dumps({"format": "cmodel_jax", "version": storage.VERSION + 1}))
    with pytest.raises(cm.InputError, match=r"model\.npz: saved in the newer format"):
        cm.load(saved)


def test_bad_parameters_in_a_file_are_refused(saved):
    rewrite(saved, **{"model.shape.cov": -np.eye(4)})
    with pytest.raises(cm.InputError, match=r"model\.npz: the covariance is not positive"):
        cm.load(saved)


def test_pickles_are_refused(saved):
    rewrite(saved, **{"model.shape.cov": np.array([{}], object)})
    with pytest.raises(cm.InputError, match="damaged"):
        cm.load(saved)


def test_damage_is_noticed(saved):
    whole = saved.read_bytes()
    flipped = whole[:100] + bytes([whole[100] ^ 0xFF]) + whole[101:]
    for content in (b"", b"text", whole[: len(whole) // 2], flipped):
        saved.write_bytes(content)
        with pytest.raises(cm.InputError, match=r"model\.npz: damaged"):
            cm.load(saved)


def test_a_failed_write_leaves_the_old_file(saved):
    before = saved.read_bytes()

    def fill_disk(file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match=r"No space.*model\.npz"):
        storage.write_atomically(saved, fill_disk)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]
