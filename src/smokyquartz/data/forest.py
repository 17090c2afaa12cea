"""Evaluate gradient-boosted trees that are stored as plain arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.core.text.kernel import inline_loop, kernel

Floats = NDArray[np.float32]
_Splits = tuple[int, float, int, float, int, float]

_SHALLOW_LEAVES = 16  # those of a tree of depth 4
_BLOCK_ROWS = 128


class Forest(NamedTuple):
    """Complete binary trees of one depth. Node `i` has the children `2i + 1` and `2i + 2`."""

    columns: NDArray[np.uint8]  # [trees, nodes]
    thresholds: Floats  # [trees, nodes]; a greater value goes right
    leaves: Floats  # [trees, nodes + 1]

    def logits(self, features: Floats) -> Floats:
        """Sum the trees' leaves for each row of features."""
        shallow = self.leaves.shape[1] == _SHALLOW_LEAVES
        return (_sum_shallow_leaves if shallow else _sum_leaves)(features, *self)

    def to_arrays(self, name: str) -> dict[str, Any]:
        """Return the arrays to save, with `name` before each key."""
        return {f"{name}_{field}": array for field, array in self._asdict().items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any], name: str) -> "Forest":
        """Read what `to_arrays` gave."""
        return cls(*(arrays[f"{name}_{field}"] for field in cls._fields))


@kernel
def _sum_leaves(
    features: Floats, columns: NDArray[np.uint8], thresholds: Floats, leaves: Floats
) -> Floats:
    """Step a run of rows through each tree together, so that no load waits for the one before."""
    rows, inner = len(features), columns.shape[1]
    logits, nodes = np.zeros(rows, np.float32), np.empty(32, np.uint64)
    one = np.uint64(1)
    for start in range(0, rows, len(nodes)):
        run = features[start : start + len(nodes)]
        for tree in range(len(columns)):
            for i in range(len(run)):
                nodes[i] = one + np.uint64(run[i, columns[tree, 0]] > thresholds[tree, 0])
            reached = 1
            while reached < inner:
                for i in range(len(run)):
                    node = nodes[i]
                    right = run[i, columns[tree, node]] > thresholds[tree, node]
                    nodes[i] = node + node + one + np.uint64(right)
                reached = 2 * reached + 1
            for i in range(len(run)):
                logits[start + i] += leaves[tree, nodes[i] - np.uint64(inner)]
    return logits


@kernel
def _sum_shallow_leaves(
    features: Floats, columns: NDArray[np.uint8], thresholds: Floats, leaves: Floats
) -> Floats:
    """Test all 15 nodes of each tree of depth 4, which with SIMD beats following a path."""
    logits = np.empty(len(features), np.float32)
    block = np.zeros((features.shape[1], _BLOCK_ROWS), np.float32)  # [feature, row]
    for start in range(0, len(features), _BLOCK_ROWS):
        rows, sums = min(_BLOCK_ROWS, len(features) - start), np.zeros(_BLOCK_ROWS, np.float32)
        for i in range(rows):
            for column in range(len(block)):
                block[column, i] = features[start + i, column]
        for tree in range(len(columns)):
            # The tree is read into registers first, or the loop over rows is not vectorized.
            splits, v = (columns[tree], thresholds[tree]), leaves[tree]
            top = _splits_from(splits, 0)
            a, a_leaves = _splits_from(splits, 3), (v[0], v[1], v[2], v[3])
            b, b_leaves = _splits_from(splits, 4), (v[4], v[5], v[6], v[7])
            c, c_leaves = _splits_from(splits, 5), (v[8], v[9], v[10], v[11])
            d, d_leaves = _splits_from(splits, 6), (v[12], v[13], v[14], v[15])
            for i in range(_BLOCK_ROWS):
                left = _choose(block, i, a, a_leaves), _choose(block, i, b, b_leaves)
                right = _choose(block, i, c, c_leaves), _choose(block, i, d, d_leaves)
                sums[i] += _choose(block, i, top, (left[0], left[1], right[0], right[1]))
        for i in range(rows):
            logits[start + i] = sums[i]
    return logits


@inline_loop
def _splits_from(tree: tuple[NDArray[np.uint8], Floats], node: int) -> _Splits:
    """Return the column and threshold of a node, and those of its two children."""
    (columns, limits), left, right = tree, 2 * node + 1, 2 * node + 2
    return columns[node], limits[node], columns[left], limits[left], columns[right], limits[right]


@inline_loop
def _choose(block: Floats, row: int, splits: _Splits, values: tuple[float, ...]) -> float:
    """Choose among the values of a node's four grandchildren."""
    column, limit, left_column, left_limit, right_column, right_limit = splits
    left = values[1] if block[left_column, row] > left_limit else values[0]
    right = values[3] if block[right_column, row] > right_limit else values[2]
    return right if block[column, row] > limit else left
