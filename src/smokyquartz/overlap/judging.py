"""Whether a stretch of a document holds a probe."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.overlap.probes import GRAM, Probes
from smokyquartz.text.kernel import Words, inline, kernel

BUCKETS = 1 << 10


class Thresholds(NamedTuple):
    """`benchmarks/overlap_quality.py` compares these with their neighbours."""

    share: float = 0.7  # of what sets the question apart from the task's others
    evidence: float = 12  # in weight that is the item's own
    whole: float = 0.9  # of the item's weight, for its shared phrases to count as evidence too


def can_be_found(probes: Probes, least: Thresholds) -> NDArray[np.bool_]:
    """Which probes have a question, and weigh enough that a whole copy would be evidence."""
    before = np.append(0, probes.weights.cumsum(dtype=np.int64))[probes.parts]
    asks = np.diff(before)[probes.questions[:-1]] > 0
    return np.asarray(asks & (np.diff(before[probes.questions]) >= least.evidence))


@kernel
def judge(
    probes: Probes, probe: int, window: Words, least: Thresholds, links: NDArray[np.int32]
) -> float:
    """The share of the probe's weight that the window has, or 0 if that is no copy of it.

    A unit is found if the window has, anywhere, one of the grams that it is in. So neither the
    order of the options nor their labels matter.
    """
    ids, weights, sharers, parts, questions = probes
    _link(window, links)
    found = total = apart_found = apart_total = evidence = 0.0
    for part in range(questions[probe], questions[probe + 1]):
        start, end = parts[part], parts[part + 1]
        length, covered = min(GRAM, end - start), start
        for at in range(start, end):
            if at + length <= end and _has(window, links, ids, at, length):
                covered = at + length
            weight, rarity = float(weights[at]), 1 / sharers[at]
            apart = weight * rarity**4  # so steep that a shared passage cannot outweigh a question
            total, apart_total = total + weight, apart_total + apart
            if at < covered:
                found, apart_found = found + weight, apart_found + apart
                evidence += weight * rarity
        if part == questions[probe] and apart_found < least.share * apart_total:
            return 0.0
    if found >= least.whole * total and apart_found >= least.share * apart_total:
        evidence = found
    return found / total if evidence >= least.evidence else 0.0


@inline
def _link(window: Words, links: NDArray[np.int32]) -> None:
    """Chain the window's places by their units. Each bucket's head comes first in `links`."""
    for bucket in range(BUCKETS):
        links[bucket] = -1
    for at in range(len(window)):
        bucket = window[at] & BUCKETS - 1
        links[BUCKETS + at], links[bucket] = links[bucket], at


@inline
def _has(window: Words, links: NDArray[np.int32], ids: Words, start: int, length: int) -> bool:
    at, same = links[ids[start] & BUCKETS - 1], 0
    while at >= 0 and same < length:
        same = 0
        while same < length and at + same < len(window) and window[at + same] == ids[start + same]:
            same += 1
        at = links[BUCKETS + at]
    return same == length
