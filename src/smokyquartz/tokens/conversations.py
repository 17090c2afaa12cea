"""A source's conversations as a stream of rows, each packed with whole ones.

The rows are packed once for a context, and shuffled for each epoch. Conversations do not see each
other, so it does no harm that the same ones always share a row.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from smokyquartz.shuffle import shuffled
from smokyquartz.tokens.shards import CONVERSATIONS, Piece, TokenShard
from smokyquartz.tokens.streams import Numbers, document_table

_CACHED_EPOCHS = 8


def fitting(lengths: Numbers, context: int) -> NDArray[np.bool_]:
    """A conversation takes a place for each token but its first, which is only an input."""
    return (lengths > 1) & (lengths - 1 <= context)


def pack(sizes: Numbers, context: int) -> Numbers:
    """Each one's row, by first fit from the longest down. Equal rows are all made at once."""
    order = np.argsort(sizes, kind="stable")
    distinct, firsts = np.unique(sizes[order], return_index=True)
    waiting = dict(zip(distinct.tolist(), np.split(order, firsts)[1:], strict=True))
    left, rows, row_count = list(waiting), np.empty(len(sizes), np.int64), 0
    while left:
        copies, room, at = {}, context, len(left)
        while (at := bisect_right(left, room, hi=at) - 1) >= 0:
            size = left[at]
            copies[size] = min(room // size, len(waiting[size]))
            room -= size * copies[size]
        repeats = min(len(waiting[size]) // count for size, count in copies.items())
        for size, count in copies.items():
            taken, waiting[size] = np.split(waiting[size], [repeats * count])
            rows[taken] = row_count + np.arange(len(taken)) // count
            if not len(waiting[size]):
                del left[bisect_right(left, size) - 1]
        row_count += repeats
    return rows


class ConversationStream:
    """Its positions count a whole context for each row, however full that is."""

    def __init__(self, shards: Sequence[TokenShard], context: int, seed: str) -> None:
        self._shards = [shard for shard in shards if shard.conversations]
        self._context, self._seed = context, seed
        table = document_table(self._shards, range(len(self._shards)), CONVERSATIONS)
        self._table = table[:, fitting(table[-1], context)]
        mixed = shuffled(self._table.shape[1], seed)  # or neighbours in a file would share rows
        self._rows = pack(self._table[-1, mixed] - 1, context)[np.argsort(mixed)]
        self._members = np.argsort(self._rows, kind="stable")
        self._firsts = np.append(0, np.bincount(self._rows).cumsum())  # of each row's members
        self.tokens = (len(self._firsts) - 1) * context  # in one epoch
        self._turns = lru_cache(_CACHED_EPOCHS)(self._shuffle_rows)

    def pieces(self, position: int, count: int) -> Iterator[Piece]:
        """The rows that take up `count` positions from `position` on."""
        for start in range(position, position + count, self._context):
            epoch, inside = divmod(start, self.tokens)
            row = self._turns(epoch)[0][inside // self._context]
            members = self._members[self._firsts[row] : self._firsts[row + 1]]
            for shard, document, offset, length in self._table[:, members].T.tolist():
                yield Piece(self._shards[shard], document, offset, 1, length - 1)

    def places(self, shard: TokenShard, epoch: int) -> tuple[Numbers, Numbers]:
        """The conversations of one of its shards that fit, in order, and their rows' positions."""
        index = self._shards.index(shard)
        own = slice(*np.searchsorted(self._table[0], [index, index + 1]))
        turns = self._turns(epoch)[1][self._rows[own]]
        return self._table[1, own], epoch * self.tokens + turns * self._context

    def _shuffle_rows(self, epoch: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The row of each turn, and the turn of each row."""
        order = shuffled(self.tokens // self._context, self._seed, epoch)
        return order, np.argsort(order)
