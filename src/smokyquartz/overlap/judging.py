"""Whether a window of a document holds a probe."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.overlap.probes import GRAM, Probes
from smokyquartz.text.kernel import Words, inline, kernel

BUCKETS = 1 << 9

Links = NDArray[np.int32]  # each bucket's first place in the window, then each place's next


class Thresholds(NamedTuple):
    """`benchmarks/overlap_quality.py --tune` compares these with their neighbours."""

    share: float = 0.7  # of what sets the question, or the item, apart from the task's others
    evidence: float = 10.0  # in weight: ten Han characters, or about seven words


@kernel
def judge(
    probes: Probes, probe: int, window: Words, least: Thresholds, links: Links, used: Links
) -> float:
    """The share of the probe's weight that the window has, or 0 if that is no copy of it.

    Each part is followed through the window on its own, so neither the order of the options nor
    their labels matter. `links` and `used` are room to work in.
    """
    ids, weights, sharers, parts, questions = probes
    question, stop = questions[probe], questions[probe + 1]
    _link(window, links, used)
    found = total = apart_found = apart_total = evidence = asked = question_share = 0.0
    for part in range(question, stop):
        start, end = parts[part], parts[part + 1]
        length, first, place = min(GRAM, end - start), start, -1
        while place < 0 < length and first + length <= end:
            place, first = _find(window, links, ids, first, length), first + 1
        present, shift = place >= 0, place - first + 1
        for at in range(start, end):
            same = present and 0 <= at + shift < len(window) and window[at + shift] == ids[at]
            if present and not same:
                first = min(at, end - length)
                place = _find(window, links, ids, first, length)
                if place >= 0:
                    same, shift = True, place - first
            weight, rarity = float(weights[at]), 1 / sharers[at]
            apart = weight * rarity**4  # so steep that a shared passage cannot outweigh a question
            total, apart_total = total + weight, apart_total + apart
            if same:
                found, apart_found = found + weight, apart_found + apart
                # A term that every option repeats is no more evidence than it is once.
                evidence += 0 if used[at + shift] else weight * rarity
                used[at + shift] = 1
        if part == question:
            if not found:
                return 0.0
            asked, question_share = found / total, apart_found / apart_total
    share = max(question_share, apart_found / apart_total)
    if share >= least.share and evidence * asked >= least.evidence:
        return found / total
    # An item of common phrases, or from a template, counts only if each part is there unbroken.
    for part in range(question, stop):
        size = parts[part + 1] - parts[part]
        if size and _find(window, links, ids, parts[part], size) < 0:
            return 0.0
    return 1.0


@inline
def _link(window: Words, links: Links, used: Links) -> None:
    for bucket in range(BUCKETS):
        links[bucket] = -1
    for at in range(len(window) - 1, -1, -1):
        bucket = window[at] & BUCKETS - 1
        links[BUCKETS + at], links[bucket], used[at] = links[bucket], at, 0


@inline
def _find(window: Words, links: Links, ids: Words, start: int, length: int) -> int:
    """The first place in the window that has these units, or -1."""
    at = np.int64(links[ids[start] & BUCKETS - 1])
    while at >= 0:
        same = 0
        while same < length and at + same < len(window) and window[at + same] == ids[start + same]:
            same += 1
        if same == length:
            break
        at = np.int64(links[BUCKETS + at])
    return int(at)
