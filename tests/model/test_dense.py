import itertools

import jax
import numpy as np
from scipy.stats import norm

import cmodel_jax as cm
from cmodel_jax.model.dense import Grid, PatchAppearance, log_terms

terms = jax.jit(log_terms)


def random_view(rng, strength=0.3):
    """Two parts see cells, and one sees 2 x 2 blocks, whose means have a quarter the variance."""
    filters = rng.normal(0, strength, (3, 3, 3, 2)).astype("f")
    bias = -(filters**2).sum((1, 2, 3)) / 2 / np.array([1, 1, 4], "f")
    groups = PatchAppearance(filters[:2], bias[:2], 1), PatchAppearance(filters[2:], bias[2:], 2)
    shape = cm.StarShape([[0, 0], [-4, 1], [3, -5], [2, 6]], rng.uniform(1.5, 3, (4, 2)))
    return cm.DenseConstellation(shape, cm.IndependentPresence([0.9, 0.5, 0.7]), groups, np.ones(2))


def weights(view, grid, landmark):
    """Each part's weight at each of its candidates, and then for being missing."""
    found = []
    for group in view.appearance:
        b = group.block
        blocks = grid.cells.reshape(len(grid.cells) // b, b, -1, b, 2).mean((1, 3))
        padded = np.pad(blocks, ((1, 1), (1, 1), (0, 0)))
        for own, bias in zip(group.filters, group.bias, strict=True):
            mean, variance = (
                np.array(a)[len(found) + 1] for a in (view.shape.mean, view.shape.variance)
            )
            present = float(view.presence.probs[len(found)])
            row = [
                present
                * np.exp((own * padded[r : r + 3, c : c + 3]).sum() + bias)
                * norm.pdf((np.array([r, c]) + 0.5) * b, landmark + mean, variance**0.5).prod()
                * b**2
                for r, c in np.ndindex(blocks.shape[:2])
            ]
            found.append([*row, 1 - present])
    return found


def test_the_sum_and_the_best_cells_are_those_of_every_hypothesis():
    rng = np.random.default_rng(0)
    views, landmark = [random_view(rng), random_view(rng)], np.array([4.0, 3.5])
    grid = Grid(rng.normal(size=(6, 8, 2)), np.ones((6, 8)))
    for view, own in zip(views, terms(views, grid, landmark[:1], landmark[1:]), strict=True):
        table = weights(view, grid, landmark)
        total = sum(a * b * c for a, b, c in itertools.product(*table))
        np.testing.assert_allclose(own.sum(), np.log(total), atol=1e-4)
    positions, present, log_ratio = jax.jit(cm.DenseConstellation.locate)(view, grid, landmark)
    np.testing.assert_allclose(log_ratio, np.log(total), atol=1e-4)
    np.testing.assert_allclose(positions[0] - 0.5, divmod(np.argmax(table[0][:-1]), 8))
    np.testing.assert_allclose(present, [1 - row[-1] / sum(row) for row in table], atol=1e-5)


def test_mean_ratio_on_clutter_is_one():
    rng = np.random.default_rng(1)
    grid = Grid(rng.normal(size=(300, 300, 2)), np.ones((300, 300)))
    inner = np.arange(15.0, 285)
    ratios = np.exp(terms([random_view(rng, 0.2)], grid, inner, inner)[0].sum(0))
    assert ratios.std() > 0.1
    assert abs(ratios.mean() - 1) < 0.03


def test_a_mirrored_view_scores_the_mirrored_grid_alike():
    rng = np.random.default_rng(2)
    view, grid = random_view(rng), Grid(rng.normal(size=(6, 8, 2)), np.ones((6, 8)))
    flipped, row = Grid(grid.cells[:, ::-1, ::-1], grid.inside), np.array([3.0])
    here = terms([view, view], grid, row, np.array([2.0]))[0]
    same, there = terms([view, view.mirrored(np.array([1, 0]))], flipped, row, np.array([6.0]))
    np.testing.assert_allclose(there, here, atol=1e-5)
    assert not np.allclose(same, here, atol=1e-2)
