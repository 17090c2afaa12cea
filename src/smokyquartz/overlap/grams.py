"""Keys for runs of units, and a sieve that lets through the places of wanted ones."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.text.kernel import MULTIPLIER, Bytes, Offsets, Words, inline, kernel, view_texts
from smokyquartz.text.units import Units, split_units

Keys = NDArray[np.uint64]


def units_of(texts: Sequence[str]) -> Units:
    return split_units(view_texts(pa.array(texts, pa.large_string())))


def steps(counts: Offsets) -> Offsets:
    """`range(count)` for each count, end to end."""
    starts: Offsets = np.repeat(counts.cumsum() - counts, counts)
    return np.arange(len(starts), dtype=np.int64) - starts


@inline
def gram_key(ids: Words, at: int, length: int) -> np.uint64:
    key = np.uint64(length)
    for step in range(length):
        key = (key ^ key >> np.uint64(32) ^ np.uint64(ids[np.uint64(at + step)])) * MULTIPLIER
    return key


@kernel
def keys_at(ids: Words, places: Offsets, length: int) -> Keys:
    keys = np.empty(len(places), np.uint64)
    for i in range(len(places)):
        keys[i] = gram_key(ids, places[i], length)
    return keys


@kernel
def sift(ids: Words, length: int, sieve: Bytes, shift: np.uint64) -> Offsets:
    """The places whose key has its bit set: in the byte `key >> shift`, by its next three bits.

    With no branch in the loop, many look-ups are under way at once.
    """
    places, count = np.empty(len(ids) + 1, np.int64), np.uint64(0)
    for at in range(len(ids) - length + 1):
        key = gram_key(ids, at, length)
        places[count] = at
        count += np.uint64(sieve[key >> shift] >> (key >> shift - np.uint64(3) & np.uint64(7)) & 1)
    return places[:count]
