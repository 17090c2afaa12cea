"""A text as the set of its hashed n-grams of one and two units, and sums over those sets."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.text.kernel import MULTIPLIER, Offsets, Texts, Words, kernel
from smokyquartz.text.pieces import openings
from smokyquartz.text.units import Units, split_units

BITS = 20
BUCKETS = 1 << BITS

Weights = NDArray[np.float32]  # [BUCKETS, 2]: side by side, so that one cache line holds both


class Grams(NamedTuple):
    """Text `i` has the buckets from `offsets[i]` to `offsets[i + 1]`, each once."""

    buckets: Words
    offsets: Offsets


def hash_grams(units: Units) -> Words:
    """[units, 2]: the bucket of each unit, and that of the pair which it ends."""
    buckets = np.empty((len(units.ids), 2), np.uint32)
    _hash(units.ids, units.offsets, buckets)
    return buckets


def distinct_grams(texts: Texts) -> Grams:
    units = split_units(openings(texts))
    buckets = hash_grams(units).ravel()
    offsets = _keep_distinct(buckets, 2 * units.offsets)
    return Grams(buckets[: offsets[-1]], offsets)


@kernel
def _hash(ids: Words, offsets: Offsets, buckets: Words) -> None:
    shift = np.uint64(64 - BITS)
    for text in range(len(offsets) - 1):
        before = MULTIPLIER  # a text's first pair is its start and its first unit
        for at in range(np.uint64(offsets[text]), np.uint64(offsets[text + 1])):
            unit = np.uint64(ids[at]) * MULTIPLIER
            buckets[at, 0] = unit >> shift
            buckets[at, 1] = (before ^ unit >> np.uint64(32)) * MULTIPLIER >> shift
            before = unit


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
