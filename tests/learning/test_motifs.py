"""Motifs in one long recording or one large field."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from scipy.special import logsumexp

import cmodel_jax as cm
from cmodel_jax.datasets import complexes, spike_sequences
from cmodel_jax.inference.local.rotations import as_rotations
from cmodel_jax.metrics import recall_and_precision
from cmodel_jax.model.finding import points_of

pytestmark = pytest.mark.xdist_group("motifs")

SMALL = {"spikes": 8000, "seconds": 400, "neurons": 30, "parts": 5, "instances": 120}
SPIKES = spike_sequences(0, presence=0.85, **SMALL)
MOLECULES = complexes(0, points=6000, instances=120, extent=(900,) * 3, parts=5, presence=0.95)


def true_model(data, variance, presence=0.85):
    clutter = data.scenes.counts(data.scenes.n_types)[0]
    parts = data.part_types, data.mean, [variance] * data.mean.size, [presence] * len(data.mean)
    return cm.Constellation.create(*parts, clutter, area=data.scenes.extent.prod())


@pytest.fixture(scope="module")
def sequence():
    return cm.fit(SPIKES.scenes.windows(0.2), "auto").model


@pytest.fixture(scope="module")
def complex_():
    return cm.fit(MOLECULES.scenes.windows(80), "auto", rotations=500).model


def test_the_neurons_their_order_and_the_share_are_learned(sequence):
    (own,) = sequence.components
    assert sequence.part_types == [SPIKES.part_types.tolist()]
    np.testing.assert_allclose(own.shape.mean, SPIKES.mean, atol=0.001)
    np.testing.assert_allclose(own.presence.probs, 0.85, atol=0.1)
    assert sequence.share == pytest.approx(1 - np.exp(-120 * 0.2 / 400), rel=0.1)


def test_every_instance_is_listed_once_in_a_table_for_pandas(sequence, tmp_path):
    table = sequence.find(SPIKES.scenes)
    frame = pd.DataFrame(table)
    assert min(recall_and_precision(frame, SPIKES.instances)) > 0.93
    points = points_of(frame)
    assert len(set(points[points >= 0])) == (points >= 0).sum()
    assert np.median(np.abs(table["x0"] - SPIKES.centres).min(1)) < 0.001
    sequence.save(tmp_path / "motif.npz")
    again = cm.load(tmp_path / "motif.npz").find(SPIKES.scenes.windows(0.15, 0.05))
    pd.testing.assert_frame_equal(pd.DataFrame(again), frame)


@pytest.mark.parametrize("start", [36_000.0, 1.8e9])
def test_timing_is_as_good_late_in_a_recording(sequence, start):
    early = SPIKES.scenes
    both = replace(
        early,
        points=np.vstack([early.points, early.points + start]),
        types=np.tile(early.types, 2),
        attributes=np.tile(early.attributes, (2, 1)),
        sizes=2 * early.sizes,
        extent=early.extent + start,
    )
    table = pd.DataFrame(sequence.find(both)).sort_values("x0")
    first, last = table[table.x0 < start], table[table.x0 >= start]
    assert len(first) > 100
    np.testing.assert_allclose(last.x0 - start, first.x0, atol=2e-6)
    np.testing.assert_allclose(last.score, first.score, atol=0.01)


def test_a_score_is_the_exact_sum_over_the_points_around_it():
    model = true_model(SPIKES, 0.002**2)
    table = cm.Motifs([model], 120, 400).find(SPIKES.scenes)
    (times, types, _), centres = SPIKES.scenes[0], table["x0"][:40]
    near = [np.abs(times[:, 0] - centre) < 0.08 for centre in centres]
    around = cm.Scenes.from_points([times[n] for n in near], [types[n] for n in near], (0.16,))
    exact = model.log_ratio(around, "exact") + np.log(120 / 400 * 0.16)
    assert np.mean(np.abs(table["score"][:40] - exact) < 0.02) > 0.9


def test_a_plain_model_finds_its_instances_in_a_long_recording():
    table = true_model(SPIKES, 0.002**2).find(SPIKES.scenes)
    assert min(recall_and_precision(table, SPIKES.instances)) > 0.93


def test_rotated_complexes_are_learned_and_found(complex_):
    table = complex_.find(MOLECULES.scenes)
    assert min(recall_and_precision(table, MOLECULES.instances)) > 0.93
    mean = np.asarray(complex_.components[0].shape.mean)
    np.testing.assert_allclose(np.sort(pdist(mean)), np.sort(pdist(MOLECULES.mean)), atol=1.0)
    centres = np.column_stack([table[f"x{d}"] for d in range(3)])
    placed = centres[:, None] + mean @ np.asarray(complex_.rotations)[table["rotation"]].mT
    points = points_of(table)
    assert np.median(np.abs(placed - MOLECULES.scenes.points[points])[points >= 0]) < 2


def test_rotations_are_tied_components():
    turns, mean = as_rotations(4, 2), np.array([[-4.0, -1], [1, 5], [3, -4]])
    each = [
        cm.Constellation.create(
            [0, 1, 2], mean @ turn.T, [0.04] * 6, [0.99] * 3, [1] * 3, area=2500
        )
        for turn in turns
    ]
    mixture = cm.Mixture(each)
    scenes, drawn = mixture.sample(jax.random.key(0), 80, (50, 50))
    tied = cm.Motifs(each[:1], 1, 2500, turns)
    table = tied.find(scenes)
    whole = table["scene"][(points_of(table) >= 0).all(1)]
    exact = logsumexp([own.log_ratio(scenes) for own in each], 0) - np.log(4)
    assert len(whole) > 70
    np.testing.assert_allclose(tied.log_ratio(scenes)[whole] + 1, exact[whole], atol=0.1)
    assert np.mean(table["rotation"] == drawn[table["scene"]]) > 0.95
    fitted = cm.fit(scenes, [2, 0, 1], rotations=turns).model
    assert fitted.part_types == [[2, 0, 1]]
    learned = np.asarray(fitted.components[0].shape.mean) @ turns.mT
    assert np.abs(learned - mean[[2, 0, 1]]).max((1, 2)).min() < 0.15


def test_two_named_motifs_with_attributes_and_a_prior():
    each, rows = [spike_sequences(seed, presence=0.9, **SMALL) for seed in (1, 2)], []
    for data in each:
        (times, types, _), is_part = data.scenes[0], np.zeros(8000, bool)
        is_part[data.instances[data.instances >= 0]] = True
        size = np.random.default_rng(0).normal(2.0 * is_part)
        rows.append(
            pd.DataFrame({"t": times[:, 0], "type": [f"n{t}" for t in types], "size": size})
        )
    scenes = cm.Scenes.from_table(
        pd.concat(rows), coordinates="t", extent=(400,), scene=None, attributes="size"
    )
    priors = cm.bayes.Priors(presence=dist.Beta(7e3, 3e3))
    model = cm.fit(scenes.windows(0.2), "auto", components=2, priors=priors).model
    names = [[f"n{t}" for t in data.part_types] for data in each]
    assert sorted(model.part_types) == sorted(names)
    for own in model.components:
        np.testing.assert_allclose(own.presence.probs, 0.7, atol=0.02)
        np.testing.assert_allclose(own.attributes.part_mean, 2, atol=0.4)
    table, truth = model.find(scenes), each[1].instances
    truth = np.vstack([each[0].instances, np.where(truth < 0, -1, truth + 8000)])
    assert min(recall_and_precision(table, truth)) > 0.93


def test_a_fit_goes_on_from_a_model():
    start = true_model(SPIKES, 0.004**2, presence=0.6)
    (own,) = cm.fit(SPIKES.scenes.windows(0.2), init=start).model.components
    np.testing.assert_allclose(np.sqrt(own.shape.cov.diagonal().mean()), 0.002, rtol=0.1)


def test_clutter_alone_is_warned_of():
    scenes = spike_sequences(3, **SMALL | {"instances": 0}).scenes
    with pytest.warns(cm.NothingLearnedWarning):
        model = cm.fit(scenes.windows(0.2), "auto").model
    assert len(model.find(scenes)["score"]) < 10


@pytest.mark.parametrize(("width", "tick"), [(0.03, 1e-9), (0.003, 1e-9), (0.03, 0.02)])
def test_bursts_and_a_coarse_clock_are_no_motif(width, tick):
    found = 0
    for seed in range(6):
        options = SMALL | {"instances": 0, "bursts": 0.6, "burst_width": width}
        scenes = spike_sequences(seed, **options).scenes
        scenes = replace(scenes, points=scenes.points // tick * tick)
        found += cm.against_chance(scenes.windows(0.2), surrogates=19).found
    assert found <= 1


def with_doublets(scenes):
    (times, types, _), rng = scenes[0], np.random.default_rng(0)
    again = rng.random(len(types)) < 0.5
    later = times[again] + rng.normal(0.006, 0.0005, (again.sum(), 1))
    both = [np.vstack([times, later])], [np.append(types, types[again])]
    return cm.Scenes.from_points(*both, scenes.extent)


def test_doublets_are_no_motif_and_hide_none():
    nulls = (spike_sequences(seed, **SMALL | {"instances": 0}).scenes for seed in range(6))
    found = [cm.against_chance(with_doublets(s).windows(0.2), surrogates=19).found for s in nulls]
    assert sum(found) <= 1
    assert cm.against_chance(with_doublets(SPIKES.scenes).windows(0.2), surrogates=19).found


def test_a_sequence_among_bursts_beats_drawn_and_given_surrogates():
    scenes = spike_sequences(4, bursts=0.6, **SMALL).scenes
    windows, rng = scenes.windows(0.2), np.random.default_rng(0)
    drawn = cm.against_chance(windows, surrogates=39)
    assert (drawn.p_value, drawn.verdict[:7]) == (1 / 40, "A motif")
    assert drawn.gain > 2 * drawn.surrogate_gains.max()
    shuffled = (replace(scenes, types=rng.permutation(scenes.types)) for _ in range(19))
    assert cm.against_chance(windows, surrogates=shuffled).p_value == 1 / 20
    assert not cm.against_chance(windows, surrogates=[scenes] * 19).found
    assert cm.against_chance(windows, surrogates=19, jitter=0.02).against.endswith("by 0.02")


def test_rotated_complexes_beat_chance():
    assert cm.against_chance(MOLECULES.scenes.windows(80), rotations=500, surrogates=19).found


def test_rotations_are_spread_evenly():
    rotations, probes = as_rotations(500, 3), as_rotations(777, 3)[::7] @ as_rotations(5, 3)[3]
    traces = np.einsum("kab,pab->pk", rotations, probes).max(1)
    assert np.degrees(np.arccos((traces - 1) / 2)).max() < 28


def test_pictures_mark_what_was_found(sequence, complex_):
    table = pd.DataFrame(sequence.find(SPIKES.scenes))
    ax = cm.plot.raster(SPIKES.scenes, table.head(3), ax=Figure().subplots())
    points = points_of(table.head(3))
    assert sorted(ax.lines[1].get_xdata()) == sorted(SPIKES.scenes.points[points[points >= 0], 0])
    assert [int(label.get_text()) for label in ax.get_yticklabels()[:5]] == sequence.part_types[0]
    table = complex_.find(MOLECULES.scenes)
    box = [[0, 0, 0], [900, 900, 300]]
    ax = cm.plot.scatter(MOLECULES.scenes, table, box=box, ax=Figure().subplots())
    assert (table["x2"] < 280).sum() <= int(ax.get_title().split()[0]) <= (table["x2"] < 320).sum()
    assert len(cm.plot.summary(complex_).axes) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: cm.fit(w, [0]), "two or more parts"),
        (lambda w: cm.fit(w, [0, 99]), "no scene has a point of type 99"),
        (lambda w: cm.fit(w, "auto", rotations=8), "two or three dimensions"),
        (lambda w: cm.fit(w, "auto", share=0.3), "does not take this share"),
        (lambda w: cm.fit(SPIKES.scenes, "auto"), "only for scenes.windows"),
        (lambda w: cm.fit(MOLECULES.scenes, "auto", rotations=[-np.eye(3)] * 2), "mirrors"),
        (lambda w: cm.fit(MOLECULES.scenes, "auto", rotations=9), "pass scenes.windows"),
        (lambda w: cm.fit([w[:9], w[9:]], [0, 1]), "join batches of windows"),
        (lambda w: cm.against_chance(w[::4]), "leave gaps"),
        (lambda w: cm.against_chance(w, None), "one list of types"),
        (lambda w: cm.against_chance(w, surrogates=5), "19 surrogates"),
        (lambda w: cm.against_chance(SPIKES.scenes), "pass scenes.windows"),
        (lambda w: cm.against_chance(w, surrogates=[MOLECULES.scenes] * 19), "must have the data"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(cm.InputError, match=message):
        call(SPIKES.scenes.windows(0.2))
