"""Texts as shingles, each the hash of five units in a row, and how alike two sets of them are."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.sources.conversations import OPENING
from smokyquartz.text.characters import (
    FOLDED,
    PUNCTUATION,
    SYMBOL,
    character_table,
    decode,
    traits,
)
from smokyquartz.text.kernel import (
    MULTIPLIER,
    Bytes,
    Offsets,
    Texts,
    Words,
    inline,
    kernel,
)
from smokyquartz.text.spans import as_strings
from smokyquartz.text.units import Units

SHINGLE = 5

_WEIGHTS = (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1)


class Lists(NamedTuple):
    """A list for each text: list `i` is `values[offsets[i]:offsets[i + 1]]`."""

    values: Words
    offsets: Offsets


@inline
def item(lists: Lists, i: int) -> Words:
    return lists.values[lists.offsets[i] : lists.offsets[i + 1]]


def shingles(texts: Texts, tokens: Units | Lists) -> Lists:
    """In the order of the text, repeats included.

    A text too short for two shingles has two hashes of its bytes instead, so it is like no text
    but its exact copies: `C++` and `C#` have the same units. So has a conversation, since many
    share a long prompt and differ only in the few words that they are there to teach.
    """
    counts = np.diff(tokens.offsets) - SHINGLE + 1
    whole = (counts < 2) | pc.match_substring_regex(as_strings(*texts), OPENING).to_numpy(False)
    counts[whole] = 2
    offsets = np.concatenate([[0], np.cumsum(counts)])
    result = Lists(np.empty(offsets[-1], np.uint32), offsets)
    _shingle(*texts, tokens[0], tokens.offsets, whole, *result)
    return result


def with_marks(texts: Texts, units: Units) -> Lists:
    """The units, with each punctuation mark and symbol in its place among them."""
    tokens = np.empty(len(texts.data), np.uint32)
    table = character_table()
    offsets = _add_marks(*texts, table, units.ids, units.starts, units.offsets, tokens)
    return Lists(tokens[: offsets[-1]], offsets)


def as_sets(lists: Lists) -> Lists:
    """Each list of hashes sorted, and without repeats."""
    values, offsets = np.empty_like(lists.values), np.zeros_like(lists.offsets)
    bins = np.empty(2 * np.diff(lists.offsets).max() + 1, np.uint32)
    _sort_distinct(*lists, bins, values, offsets)
    return Lists(values[: offsets[-1]], offsets)


@kernel
def similarity(a: Words, b: Words, least: float) -> float:
    """The Jaccard similarity of two sorted sets, or 0 if it is under `least`."""
    size_a, size_b = np.uint64(len(a)), np.uint64(len(b))
    most_unshared = np.uint64((len(a) + len(b)) * (1 - least) / (1 + least) + 1)
    i = j = shared = np.uint64(0)
    while i < size_a and j < size_b and i + j - shared - shared <= most_unshared:
        x, y = a[i], b[j]  # with no branch on these, which the processor could not predict
        shared += np.uint64(x == y)
        i += np.uint64(x <= y)
        j += np.uint64(y <= x)
    found = float(shared / (size_a + size_b - shared))
    return found if found >= least else 0.0


@inline
def _scramble(word: np.uint32) -> np.uint32:
    word = np.uint32((word ^ word >> np.uint32(16)) * np.uint32(0x7FEB352D))
    return np.uint32(word ^ word >> np.uint32(15))


@kernel
def _shingle(
    data: Bytes,
    text_offsets: Offsets,
    ids: Words,
    id_offsets: Offsets,
    whole: NDArray[np.bool_],
    out: Words,
    ends: Offsets,
) -> None:
    for text in range(len(text_offsets) - 1):
        tokens = ids[id_offsets[text] : id_offsets[text + 1]]
        hashes = out[ends[text] : ends[text + 1]]
        if not whole[text]:
            for i in range(len(hashes)):
                total = np.uint32(0)
                for k in range(SHINGLE):
                    total = np.uint32(total + tokens[np.uint64(i + k)] * np.uint32(_WEIGHTS[k]))
                hashes[i] = _scramble(total)
        else:
            state = MULTIPLIER
            for at in range(text_offsets[text], text_offsets[text + 1]):
                state = (state ^ np.uint64(data[at])) * MULTIPLIER
                state ^= state >> np.uint64(32)
            hashes[0], hashes[1] = np.uint32(state), np.uint32(state >> np.uint64(32))


@kernel
def _sort_distinct(values: Words, offsets: Offsets, bins: Words, out: Words, ends: Offsets) -> None:
    """Hashes are spread evenly, so counting them into bins leaves insertion little to do."""
    one, top = np.uint64(1), np.uint64(32)
    for text in range(len(offsets) - 1):
        hashes, result = values[offsets[text] : offsets[text + 1]], out[ends[text] :]
        count = np.uint64(2 * len(hashes))
        for i in range(count + one):
            bins[i] = 0
        for i in range(len(hashes)):
            bins[(hashes[i] * count >> top) + one] += 1
        total = np.uint32(0)
        for i in range(count):
            total = bins[i] = np.uint32(total + bins[i])
        for i in range(len(hashes)):
            own = hashes[i] * count >> top
            result[bins[own]] = hashes[i]
            bins[own] += 1
        size = np.uint64(0)
        for i in range(len(hashes)):
            value, at = result[i], size
            while at and result[at - one] > value:
                at -= one
            if not at or result[at - one] != value:
                for j in range(size - at):
                    result[size - j] = result[size - j - one]
                result[at], size = value, size + one
        ends[text + 1] = ends[text] + size


@kernel
def _add_marks(
    data: Bytes,
    text_offsets: Offsets,
    table: Words,
    ids: Words,
    starts: Words,
    unit_offsets: Offsets,
    tokens: Words,
) -> Offsets:
    offsets = np.zeros(len(text_offsets), np.int64)
    count = 0
    for text in range(len(text_offsets) - 1):
        at, unit = text_offsets[text], unit_offsets[text]
        while at < text_offsets[text + 1]:
            if unit < unit_offsets[text + 1] and at == text_offsets[text] + starts[unit]:
                tokens[count] = ids[unit]
                count, unit = count + 1, unit + 1
            point, at = decode(data, at)
            entry = traits(table, point)
            if entry & (PUNCTUATION | SYMBOL):
                tokens[count] = entry & FOLDED
                count += 1
        offsets[text + 1] = count
    return offsets
