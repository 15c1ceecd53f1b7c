import numpy as np
from scipy.stats import norm

from cmodel_jax.inference.scale_space import Level, Star, best_cells, landmark_maps

STEP = np.log(2) / 3
STAR = Star(
    np.array([[0, 0, 0], [2.0, -1.5, 0.3], [-1.0, 3.0, -0.2]]),
    np.array([[0, 0, 0], [0.5, 0.8, 0.03], [1.0, 0.4, 0.02]]),
    np.array([1, 0.7, 0.9]),
    STEP,
)


def pyramid(draw):
    scales = 2 * np.exp(STEP * np.arange(8))
    return [Level(draw((3, int(90 / s), int(120 / s))), np.array([s, s]), s) for s in scales]


def test_the_maps_are_the_sum_over_every_cell():
    levels = pyramid(lambda shape: np.random.default_rng(shape).normal(0, 1.5, shape))
    own, cell = levels[2], (9, 14)
    landmark, expected = (np.array(cell) + 1) * own.pitch, own.log_ratios[0][cell]
    for f in 1, 2:
        total = 0
        for other in levels:
            std = np.sqrt(own.scale**2 * STAR.variance[f, :2] + other.scale**2 / 12)
            at = (np.moveaxis(np.indices(other.log_ratios.shape[1:]), 0, 2) + 1) * other.scale
            place = norm.pdf(at, landmark + own.scale * STAR.offset[f, :2], std).prod(2)
            spread = np.sqrt(STAR.variance[f, 2] + STEP**2 / 12)
            size = norm.pdf(np.log(other.scale / own.scale), STAR.offset[f, 2], spread)
            total += (place * size * np.exp(other.log_ratios[f])).sum() * other.scale**2 * STEP
        expected += np.log(1 - STAR.presence[f] + STAR.presence[f] * total)
    np.testing.assert_allclose(landmark_maps(levels, STAR)[2][cell], expected, atol=0.01)


def test_ratios_of_one_give_one_away_from_the_edges():
    np.testing.assert_allclose(landmark_maps(pyramid(np.zeros), STAR)[3][6:-7, 6:-7], 0, atol=0.02)


def test_planted_parts_are_found_and_a_missing_one_is_not():
    levels = pyramid(lambda shape: np.full(shape, -8.0))
    levels[3].log_ratios[0, 9, 14] = levels[4].log_ratios[1, 9, 10] = 10
    maps = landmark_maps(levels, STAR)
    assert maps[3][9, 14] == max(each.max() for each in maps)
    positions, present = best_cells(levels, STAR, levels[3], np.array([40.0, 60.0]))
    assert present.tolist() == [True, True, False]
    np.testing.assert_allclose(positions[1, :2], np.array([10, 11]) * levels[4].scale)
