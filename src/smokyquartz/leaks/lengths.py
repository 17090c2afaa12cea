"""How much of a difference in loss comes of the texts' lengths alone.

A text's first tokens cost most, so short items have a higher mean loss, and CMMLU's dev items are
little over half as long as its test items. That would look like a leak in any model.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from smokyquartz.leaks.bootstrap import DRAWS, Estimate, Floats


def length_effect(
    losses: Sequence[Floats],
    texts: Iterable[Sequence[str]],
    others: Iterable[Sequence[str]],
    random: np.random.Generator,
) -> Estimate:
    """By how much the `losses` of `texts` are higher than at the lengths of the `others`.

    All three are by subject. Within subjects, loss is taken to be linear in the log of the length.
    """
    own, theirs = ([np.log([*map(len, subject)]) for subject in of] for of in (texts, others))
    x, y = (np.concatenate([values - values.mean() for values in of]) for of in (own, losses))
    if np.allclose(x, 0):
        return Estimate(0, np.zeros(DRAWS))
    slope = x @ y / (x @ x)
    error = np.linalg.norm(x * (y - slope * x)) / (x @ x)
    gap = np.mean([each.mean() for each in own]) - np.mean([each.mean() for each in theirs])
    return Estimate(float(slope * gap), random.normal(slope, error, DRAWS) * gap)
