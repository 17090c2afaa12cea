"""The mean of several subjects' mean losses, and how far it may be off."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

DRAWS = 2000
_PICKS_AT_ONCE = 2**22


class Estimate(NamedTuple):
    value: float
    draws: Floats  # the values that other samples of items might have given

    def minus(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.draws - other.draws)

    @property
    def interval(self) -> tuple[float, float]:
        """Of 95%."""
        low, high = np.quantile(self.draws, [0.025, 0.975])
        return float(low), float(high)


def estimate(subjects: Sequence[Floats], random: np.random.Generator) -> Estimate:
    """Each subject counts alike, and is resampled on its own. It must have two items or more."""
    draws = np.mean([_resampled_means(losses, random) for losses in subjects], axis=0)
    return Estimate(float(np.mean([losses.mean() for losses in subjects])), draws)


def _resampled_means(losses: Floats, random: np.random.Generator) -> Floats:
    # Drawing all n would understate the variance by (n - 1) / n: a fifth, for five dev items.
    size = len(losses) - 1
    rounds = np.array_split(range(DRAWS), min(DRAWS * size // _PICKS_AT_ONCE + 1, DRAWS))
    return np.concatenate([random.choice(losses, (len(r), size)).mean(axis=1) for r in rounds])
