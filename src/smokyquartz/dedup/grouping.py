"""Among more records than memory holds, find for each the first that has the same key.

A record is a row of words: its key, then its own number. Each block sends its records by the hash
of their keys. Each partition reads its share, which comes in order, and answers to their blocks.
It holds one record for each distinct key, so a key that is very common costs it no memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
from numpy.typing import NDArray

from smokyquartz.dedup.desk import Desk
from smokyquartz.dedup.exchange import Mail, Parcel, exchange
from smokyquartz.text.kernel import Offsets, kernel
from smokyquartz.text.prefetch import prefetch
from smokyquartz.workers import Workers

Records = NDArray[np.int64]


class FirstSeen:
    """A hash table that keeps the first record of each key. The keys are hashes already."""

    def __init__(self, most_keys: int, width: int) -> None:
        self._table = np.zeros((1 << int(1.5 * most_keys + 1).bit_length(), width), np.int64)

    def enter(self, records: Records) -> Offsets:
        """For each record, the number of the first with its key: its own, if the key is new."""
        return _enter(self._table, np.ascontiguousarray(records))


@dataclass(frozen=True)
class Share:
    """The records of one partition."""

    desk: Desk
    mail: Mail
    partition: int

    @property
    def most_keys(self) -> int:
        """Hashes spread distinct keys evenly: none is ten standard deviations above the mean."""
        mean = self.mail.rows / self.mail.readers
        return int(mean + 10 * mean**0.5) + 100

    def __iter__(self) -> Iterator[Records]:
        return (records for (records,) in self.mail.read(self.desk, self.partition))


Finder = Callable[[Share, int], Iterator[tuple[Records, Offsets]]]


def firsts_of(share: Share, width: int) -> Iterator[tuple[Records, Offsets]]:
    table = FirstSeen(share.most_keys, width)
    return ((records, table.enter(records)) for records in share)


def group(
    desk: Desk,
    workers: Workers,
    label: str,
    records: Callable[[Desk, int], Records],
    shape: tuple[int, int],
    find: Finder = firsts_of,
) -> Mail:
    """Group the `records` of all blocks, of which a document has at most an array of `shape`.

    Each block gets the numbers of those that are not the first with their key, and of the firsts.
    """
    blocks, partitions = len(desk.blocks), desk.partitions(int(desk.starts[-1]) * prod(shape) * 8)
    sent = exchange(desk, workers, label, partial(_send, records, partitions), blocks, partitions)
    found = exchange(desk, workers, label, partial(_answer, sent, find, shape), partitions, blocks)
    sent.discard(desk)
    return found


def partition_of(keys: Offsets, partitions: int) -> Offsets:
    """By the bits of a hash that `FirstSeen` does not go by."""
    return (keys >> 32 & 2**31 - 1) * partitions >> 31


def _send(
    make: Callable[[Desk, int], Records], partitions: int, desk: Desk, block: int
) -> Iterator[Parcel]:
    records = make(desk, block)
    yield partition_of(records[:, 0], partitions), records


def _answer(
    sent: Mail, find: Finder, shape: tuple[int, int], desk: Desk, partition: int
) -> Iterator[Parcel]:
    each, width = shape
    for records, firsts in find(Share(desk, sent, partition), width):
        later = np.flatnonzero(firsts < records[:, -1])
        numbers = records[later, -1]
        yield desk.homes(numbers // each), numbers, firsts[later]


@kernel
def _enter(table: Records, records: Records) -> Offsets:
    last, mask = records.shape[1] - 1, len(table) - 1
    firsts = np.empty(len(records), np.int64)
    for i in range(len(records)):
        prefetch(table, (records[min(i + 16, len(records) - 1), 0] & mask) * (last + 1))
        slot = records[i, 0] & mask
        while table[slot, last]:  # which holds the number plus one, so that 0 is empty
            word = 0
            while word < last and table[slot, word] == records[i, word]:
                word += 1
            if word == last:
                break
            slot = (slot + 1) & mask
        if not table[slot, last]:
            for word in range(last):
                table[slot, word] = records[i, word]
            table[slot, last] = records[i, last] + 1
        firsts[i] = table[slot, last] - 1
    return firsts
