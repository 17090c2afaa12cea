"""Look through documents for seeds, a probe's rarer grams, and judge the text around each."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.overlap.grams import Keys, gram_key, keys_at, sift, steps
from smokyquartz.overlap.judging import BUCKETS, Thresholds, judge
from smokyquartz.overlap.probes import FEW_SHARERS, GRAM, Grams, Probes
from smokyquartz.text.kernel import Bytes, Offsets, Words, kernel
from smokyquartz.text.units import Units

PAIR = 2  # the length of the one seed of a probe that has no part as long as a gram
MARGIN = 32  # units around a copy for its number, its labels and the like


class Seeds(NamedTuple):
    length: int
    keys: Keys  # in order
    owners: Words
    directory: Words  # where the keys start that have each value of `key >> shift`
    shift: np.uint64
    sieve: Bytes  # for each such value, a bit for each value of the next three bits that is there


class Finds(NamedTuple):
    rows: Offsets
    targets: Offsets  # probes or contexts, by number
    shares: NDArray[np.float64]


def choose_seeds(probes: Probes, grams: Grams, wanted: NDArray[np.bool_]) -> list[Seeds]:
    """For each wanted probe, its grams that few others have, or else those that fewest have.

    A copy of a long part has many grams in a row, so only every second to fourth is taken.
    """
    count, sizes = len(wanted), np.diff(probes.parts)
    part_owners = np.repeat(np.arange(count, dtype=np.uint32), np.diff(probes.questions))
    strides = np.clip(sizes // GRAM, 1, GRAM - 1)
    counts = np.where((sizes >= GRAM) & wanted[part_owners], (sizes - GRAM) // strides + 1, 0)
    places = np.repeat(probes.parts[:-1], counts) + np.repeat(strides, counts) * steps(counts)
    owners, sharers = np.repeat(part_owners, counts), grams.sharers[places]
    fewest = np.full(count, count + 1, np.uint32)
    np.minimum.at(fewest, owners, sharers)
    rare = sharers <= np.maximum(fewest, FEW_SHARERS)[owners]

    short = np.flatnonzero((sizes >= PAIR) & (wanted & (fewest > count))[part_owners])
    pair_owners, firsts = np.unique(part_owners[short], return_index=True)
    pairs = keys_at(probes.ids, probes.parts[short[firsts]], PAIR)
    tables = [(GRAM, grams.keys[places[rare]], owners[rare]), (PAIR, pairs, pair_owners)]
    return [_seeds(length, keys, owners) for length, keys, owners in tables if len(keys)]


def _seeds(length: int, keys: Keys, owners: Words) -> Seeds:
    order, bits = np.argsort(keys), max(len(keys).bit_length(), 14)
    keys, shift = keys[order], np.uint64(64 - bits)
    sizes = np.bincount((keys >> shift).astype(np.int64) + 1, minlength=2**bits + 1)
    marked = np.zeros(2 ** (bits + 3), bool)
    marked[keys >> shift - np.uint64(3)] = True
    sieve = np.packbits(marked, bitorder="little")
    return Seeds(length, keys, owners[order], sizes.cumsum(dtype=np.uint32), shift, sieve)


def search(probes: Probes, seeds: Seeds, units: Units, least: Thresholds) -> Finds:
    """Each pair of a text and a probe that it holds, once."""
    places = sift(units.ids, seeds.length, seeds.sieve, seeds.shift)
    found = np.array(_search(probes, seeds, units.ids, units.offsets, places, least))
    rows, numbers, shares = found.reshape(-1, 3).T
    return Finds(rows.astype(np.int64), numbers.astype(np.int64), shares)


@kernel
def _search(
    probes: Probes, seeds: Seeds, ids: Words, offsets: Offsets, places: Offsets, least: Thresholds
) -> list[tuple[float, float, float]]:
    length, keys, owners, directory, shift, _ = seeds
    parts, questions = probes.parts, probes.questions
    links, used = np.empty(BUCKETS + len(ids), np.int32), np.empty(len(ids), np.int32)
    judged_until = np.zeros(len(questions), np.int64)
    found, text = [], 0
    for at in places:
        while offsets[text + 1] <= at:
            text += 1
        start, end, key = offsets[text], offsets[text + 1], gram_key(ids, at, length)
        for seed in range(directory[key >> shift], directory[(key >> shift) + np.uint64(1)]):
            probe = int(np.int64(owners[seed]))
            if keys[seed] != key or at < judged_until[probe] or at + length > end:
                continue
            size = parts[questions[probe + 1]] - parts[questions[probe]]
            reach = size + size // 4 + MARGIN
            # The window has room for a copy around any of the next `size` places too.
            window = ids[max(at - reach, start) : min(at + size + reach, end)]
            share = judge(probes, probe, window, least, links, used)
            judged_until[probe] = end if share else min(at + size, end)
            if share:
                found.append((float(text), float(probe), share))
    return found
