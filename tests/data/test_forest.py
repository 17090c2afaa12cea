"""Boosted trees, against a walk from each root."""

import numpy as np
import pytest

from smokyquartz.data.forest import Forest


@pytest.mark.parametrize("depth", [3, 4, 6])
@pytest.mark.parametrize("rows", [0, 1, 300])
def test_trees_are_evaluated_as_defined(depth, rows):
    rng, inner = np.random.default_rng(0), 2**depth - 1
    features, thresholds, leaves = (
        rng.random(shape, np.float32) for shape in ((rows, 9), (5, inner), (5, inner + 1))
    )
    forest = Forest(rng.integers(0, 9, (5, inner), np.uint8), thresholds, leaves)

    def leaf(row, tree, node=0):
        while node < inner:
            node = 2 * node + 1 + (row[forest.columns[tree, node]] > thresholds[tree, node])
        return leaves[tree, node - inner]

    expected = [sum(leaf(row, tree) for tree in range(5)) for row in features]
    assert forest.logits(features) == pytest.approx(expected, rel=1e-5)
