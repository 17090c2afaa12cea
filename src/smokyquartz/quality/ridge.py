"""Ridge regression on TF-IDF vectors of length one. Labels and graded scores are fitted alike."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.quality.grams import BUCKETS, Grams, Weights, add_up
from smokyquartz.shuffle import shuffled
from smokyquartz.text.kernel import Offsets, Words, kernel

Values = NDArray[np.float64]

_PENALTY = 0.1
_PASSES = 6


class Linear(NamedTuple):
    """A bucket's first weight is its coefficient times its IDF, and its second is IDF squared."""

    weights: Weights
    centre: float

    def predict(self, grams: Grams, rows: Offsets) -> Values:
        total, squares = add_up(*grams, rows, self.weights)
        predicted: Values = self.centre + total / np.sqrt(squares.clip(1))
        return predicted


def squared_idf(grams: Grams) -> Values:
    holders = np.bincount(grams.buckets, minlength=BUCKETS)
    return np.asarray((1 + np.log(len(grams.offsets) / (1 + holders))) ** 2)


def fit(grams: Grams, idf: Values, targets: Values, importance: Values, rows: Offsets) -> Linear:
    """Minimise the squared errors of these rows, each times its importance, and the penalty."""
    weights = np.zeros((BUCKETS, 2), np.float32)
    weights[:, 1] = idf
    centre = float(np.average(targets[rows], weights=importance[rows]))
    duals = np.zeros(len(targets))
    for number in range(_PASSES):
        order = rows[shuffled(len(rows), "ridge", number)]
        _descend(*grams, order, targets - centre, _PENALTY / importance, duals, weights)
    return Linear(weights, centre)


@kernel
def _descend(
    buckets: Words,
    offsets: Offsets,
    order: Offsets,
    targets: Values,
    penalties: Values,
    duals: Values,
    weights: Weights,
) -> None:
    """Coordinate descent on the dual problem, which needs no learning rate."""
    for row in order:
        own = buckets[offsets[row] : offsets[row + 1]]
        total = squares = 0.0
        for bucket in own:
            total += weights[bucket, 0]
            squares += weights[bucket, 1]
        length = np.sqrt(max(squares, 1.0))
        step = (targets[row] - total / length - penalties[row] * duals[row]) / (1 + penalties[row])
        duals[row] += step
        for bucket in own:
            weights[bucket, 0] += step / length * weights[bucket, 1]
