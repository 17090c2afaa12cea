"""A stream: one source's documents of about one length, as an endless, seeded run of tokens.

Each epoch shuffles the shards into pools, and then the documents within each pool. A pool's size
is known from the manifests, so finding a position opens one pool, however large the source is.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.shuffle import shuffled
from smokyquartz.tokens.shards import Piece, TokenShard

POOL_SHARDS = 64
_CACHED_TOKENS = 2**27  # a small stream has many epochs, and a look-up visits each

Numbers = NDArray[np.int64]


class _Pool(NamedTuple):
    """Its documents in the order of `shards` and then `documents`, and their shuffled order."""

    shards: Numbers  # as indices into the stream's shards
    documents: Numbers
    offsets: Numbers
    positions: Numbers  # in the stream
    order: NDArray[np.intp]
    starts: Numbers  # the positions in that order, with the pool's end after the last


class Stream:
    def __init__(self, shards: Sequence[TokenShard], number: int, seed: str) -> None:
        self._shards = [shard for shard in shards if shard.streams[number]]
        self._indices = {shard.number: index for index, shard in enumerate(self._shards)}
        self._sizes = np.array([shard.streams[number] for shard in self._shards], np.int64)
        self._number, self._seed = number, seed
        self.tokens = int(self._sizes.sum())  # in one epoch
        kept = max(_CACHED_TOKENS // self.tokens, 2)
        self._pools = lru_cache(kept)(self._deal_pools)
        self._pool = lru_cache(kept)(self._shuffle_pool)

    def pieces(self, position: int, count: int) -> Iterator[Piece]:
        """The `count` tokens from `position` on."""
        end = position + count
        while position < end:
            epoch = position // self.tokens
            pool = self._pool(epoch, _holding(self._pools(epoch)[1], position))
            turn = _holding(pool.starts, position)
            at, length = pool.order[turn], min(int(pool.starts[turn + 1]), end) - position
            shard, start = self._shards[pool.shards[at]], position - int(pool.starts[turn])
            yield Piece(shard, int(pool.documents[at]), int(pool.offsets[at]), start, length)
            position += length

    def places(self, shard: TokenShard, epoch: int) -> tuple[Numbers, Numbers]:
        """The stream's documents in one of its shards, in order, and their positions."""
        index = self._indices[shard.number]
        number = next(n for n, members in enumerate(self._pools(epoch)[0]) if index in members)
        pool = self._pool(epoch, number)
        own = slice(*np.searchsorted(pool.shards, [index, index + 1]))
        return pool.documents[own], pool.positions[own]

    def _deal_pools(self, epoch: int) -> tuple[list[Numbers], Numbers]:
        """Each pool's shards, and the position at which it starts."""
        order = shuffled(len(self._shards), self._seed, epoch)
        pools = np.array_split(order, -(-len(order) // POOL_SHARDS))
        sizes = [self._sizes[members].sum() for members in pools]
        return pools, np.cumsum([epoch * self.tokens, *sizes])

    def _shuffle_pool(self, epoch: int, number: int) -> _Pool:
        pools, starts = self._pools(epoch)
        table = document_table(self._shards, sorted(pools[number]), self._number)
        shards, documents, offsets, lengths = table
        order = shuffled(len(lengths), self._seed, epoch, number)
        ends = np.cumsum(np.append(starts[number], lengths[order]))
        positions = np.empty_like(lengths)
        positions[order] = ends[:-1]
        return _Pool(shards, documents, offsets, positions, order, ends)


def document_table(shards: Sequence[TokenShard], indices: Iterable[int], stream: int) -> Numbers:
    """Four rows, for a stream's documents in some of the shards: shard, number, offset, length."""
    tables = []
    for index in indices:
        offsets = shards[index].offsets()
        own = np.flatnonzero(shards[index].stream_numbers(offsets) == stream)
        tables.append([np.full(len(own), index), own, offsets[own], np.diff(offsets)[own]])
    return np.concatenate(tables, axis=1)


def _holding(starts: Numbers, position: int) -> int:
    return int(np.searchsorted(starts, position, side="right")) - 1
