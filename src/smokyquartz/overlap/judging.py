"""Whether a window of a document holds a probe."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.overlap.probes import GRAM, Probes
from smokyquartz.text.kernel import Words, inline, kernel
from smokyquartz.text.units import RUN

BUCKETS = 1 << 9
# One slip can leave a short question no five words in a row. Three say as much as five Han do.
FEW_WORDS = 3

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

    `links` and `used` are room to work in.
    """
    ids, _, _, parts, questions = probes
    question, stop = questions[probe], questions[probe + 1]
    _link(window, links)
    words, units = 0, ids[parts[question] : parts[stop]]
    for unit in units:
        words += unit >= RUN
    for run in (GRAM, FEW_WORDS):
        share, of_question, of_item, evidence = _follow(probes, probe, window, run, links, used)
        # Short runs are also what near twins have in common, so there the options must agree too.
        apart = max(of_question, of_item) if run == GRAM else of_item
        if apart >= least.share and evidence >= least.evidence:
            return share
        if 2 * words <= len(units):
            break
    # An item of common phrases, or from a template, counts only if each part is there unbroken.
    for part in range(question, stop):
        size = parts[part + 1] - parts[part]
        if size and _find(window, links, ids, parts[part], size) < 0:
            return 0.0
    return 1.0


@inline
def _follow(
    probes: Probes, probe: int, window: Words, run: int, links: Links, used: Links
) -> tuple[float, float, float, float]:
    """Follow each part through the window on its own, from any `run` units in a row.

    So neither the order of the options nor their labels matter. Gives the shares that are found: of
    the weight, of what sets the question apart, and of what sets the item apart; and the evidence.
    """
    ids, weights, sharers, parts, questions = probes
    question = questions[probe]
    for at in range(len(window)):
        used[at] = 0
    found = total = apart_found = apart_total = evidence = asked = question_share = 0.0
    for part in range(question, questions[probe + 1]):
        start, end = parts[part], parts[part + 1]
        length, first, place = min(run, end - start), start, -1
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
                return 0.0, 0.0, 0.0, 0.0
            asked, question_share = found / total, apart_found / apart_total
    return found / total, question_share, apart_found / apart_total, evidence * asked


@inline
def _link(window: Words, links: Links) -> None:
    for bucket in range(BUCKETS):
        links[bucket] = -1
    for at in range(len(window) - 1, -1, -1):
        bucket = window[at] & BUCKETS - 1
        links[BUCKETS + at], links[bucket] = links[bucket], at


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
