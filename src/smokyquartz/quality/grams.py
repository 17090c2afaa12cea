"""A text as the set of its hashed units and pairs of units, and sums over those sets.

Here a mark and the end of a line are units too. Other white space and blank lines are not:
they tell only how a text was extracted.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.text.characters import SPACE, character_table, decode, traits
from smokyquartz.text.kernel import MULTIPLIER, Bytes, Offsets, Texts, Words, kernel
from smokyquartz.text.pieces import openings
from smokyquartz.text.units import read_unit

BITS = 20
BUCKETS = 1 << BITS
_LINE_FEED = ord("\n")

Weights = NDArray[np.float32]  # [BUCKETS, 2]: side by side, so that one cache line holds both


class Grams(NamedTuple):
    """Text `i` has the buckets from `offsets[i]` to `offsets[i + 1]`, each once."""

    buckets: Words
    offsets: Offsets


class Hashed(NamedTuple):
    """A row for each unit and mark. Those of text `i` are from `offsets[i]` to `offsets[i + 1]`."""

    buckets: Words  # [rows, 2]: its own, and that of the pair which it ends
    ends: Words  # the byte after it, within its text
    offsets: Offsets


def hash_grams(texts: Texts) -> Hashed:
    # Pages past the last row are never touched.
    buckets, ends = np.empty((len(texts.data), 2), np.uint32), np.empty(len(texts.data), np.uint32)
    offsets = _hash(*texts, character_table(), buckets, ends)
    return Hashed(buckets[: offsets[-1]], ends[: offsets[-1]], offsets)


def distinct_grams(texts: Texts) -> Grams:
    hashed = hash_grams(openings(texts))
    buckets = hashed.buckets.ravel()
    offsets = _keep_distinct(buckets, 2 * hashed.offsets)
    return Grams(buckets[: offsets[-1]], offsets)


@kernel
def _hash(data: Bytes, text_offsets: Offsets, table: Words, buckets: Words, ends: Words) -> Offsets:
    offsets = np.zeros(len(text_offsets), np.int64)
    count, shift = np.uint64(0), np.uint64(64 - BITS)
    for text in range(len(offsets) - 1):
        at, end = text_offsets[text], text_offsets[text + 1]
        last = _LINE_FEED
        while at < end:
            start = at
            unit, length, at = read_unit(data, at, end, table)
            if not length:
                unit = decode(data, start)[0]  # unfolded: the width of a comma tells much
                if traits(table, unit) & SPACE and (unit != _LINE_FEED or last == unit):
                    continue
            own, before = np.uint64(unit) * MULTIPLIER, np.uint64(last) * MULTIPLIER
            buckets[count, 0] = own >> shift
            buckets[count, 1] = (before ^ own >> np.uint64(32)) * MULTIPLIER >> shift
            ends[count], last = at - text_offsets[text], unit
            count += np.uint64(1)
        offsets[text + 1] = count
    return offsets


@kernel
def _keep_distinct(buckets: Words, text_offsets: Offsets) -> Offsets:
    """In place, and with no branch: whether a bucket came before is too hard to predict."""
    offsets = np.zeros_like(text_offsets)
    seen = np.zeros(BUCKETS // 8, np.uint8)
    count = np.uint64(0)
    for text in range(len(offsets) - 1):
        for at in range(np.uint64(text_offsets[text]), np.uint64(text_offsets[text + 1])):
            bucket = buckets[count] = buckets[at]
            place, bit = bucket >> np.uint32(3), np.uint8(1 << (bucket & 7))
            count += np.uint64(seen[place] & bit == 0)
            seen[place] |= bit
        for at in range(np.uint64(offsets[text]), count):
            seen[buckets[at] >> np.uint32(3)] = 0
        offsets[text + 1] = count
    return offsets


@kernel
def add_up(
    buckets: Words, offsets: Offsets, rows: Offsets, weights: Weights
) -> NDArray[np.float64]:
    """[2, rows]: each column of `weights`, summed over the buckets of these texts."""
    sums = np.empty((2, len(rows)))
    for number, row in enumerate(rows):
        first = second = 0.0
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            first += weights[buckets[at], 0]
            second += weights[buckets[at], 1]
        sums[0, number], sums[1, number] = first, second
    return sums
