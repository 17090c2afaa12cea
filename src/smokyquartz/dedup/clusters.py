"""Candidates for the third step: who shares a bucket, and the clusters that buckets link up."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from smokyquartz.dedup.copies import rows_left
from smokyquartz.dedup.desk import Desk
from smokyquartz.dedup.exchange import Mail
from smokyquartz.dedup.grouping import Records, group
from smokyquartz.dedup.minhash import bucket_keys
from smokyquartz.text.kernel import Offsets, inline, kernel
from smokyquartz.workers import Workers

_LABEL = "buckets"


def find_clusters(
    desk: Desk, workers: Workers, before: Sequence[Mail], bands: int, untouched: int
) -> float:
    """Leave on the desk what `members` and `bucket_firsts` read. Gives about their text's size."""
    buckets = group(desk, workers, _LABEL, partial(_bucket_records, before, bands), (bands, 2))
    desk.map_blocks(workers, partial(_post_firsts, buckets, bands), _LABEL)
    buckets.discard(desk)
    return desk.map_partitions(workers, partial(_post_clusters, untouched), "clusters", 1)[0]


def members(desk: Desk, number: int) -> tuple[Offsets, Offsets]:
    """The block's rows that are in a cluster, and the first document of each one's cluster."""
    rows, roots = desk.fetch("clusters", 0, number)
    return rows, roots


def bucket_firsts(desk: Desk, number: int, rows: Offsets) -> NDArray[np.int64]:
    """For these rows, the first document in each of their buckets, which may be their own."""
    linked, firsts = desk.fetch("firsts", number)
    documents = desk.starts[number] + rows
    matrix = np.repeat(documents[:, None], firsts.shape[1], axis=1)
    wanted = np.isin(linked, documents)
    matrix[np.searchsorted(documents, linked[wanted])] = firsts[wanted]
    return matrix


def _bucket_records(before: Sequence[Mail], bands: int, desk: Desk, number: int) -> Records:
    """A document's record for one band has the number `document * bands + band`."""
    rows = rows_left(desk, number, before)
    records = np.empty((len(rows), bands, 2), np.int64)
    records[..., 0] = bucket_keys(desk.blocks[number].signatures(rows), bands)
    records[..., 1] = (desk.starts[number] + rows)[:, None] * bands + np.arange(bands)
    return records.reshape(-1, 2)


def _post_firsts(buckets: Mail, bands: int, desk: Desk, number: int) -> None:
    documents = np.arange(desk.starts[number], desk.starts[number + 1])
    firsts = np.repeat(documents, bands)
    later, first = buckets.read_all(desk, number)
    firsts[later - documents[0] * bands] = first // bands
    matrix = firsts.reshape(-1, bands)
    linked = matrix.min(axis=1) < documents
    desk.post("firsts", number, [(documents[linked], matrix[linked])])


def _post_clusters(untouched: int, desk: Desk, _: int) -> float:
    """Union-find over all documents: the one task that is not cut up, at 9 bytes a document."""
    count, blocks = int(desk.starts[-1]), range(len(desk.blocks))
    steps = desk.zeros((count,), np.int64)  # back to a document's parent; none for a root
    for number in blocks:
        _unite(steps, *desk.fetch("firsts", number))
    # A cluster matters only if it has a document that may be removed.
    matters = desk.zeros((count,), bool)
    for number in blocks:
        linked = desk.fetch("firsts", number)[0]
        matters[_roots(steps, linked[linked >= untouched])] = True

    sizes = []

    def block_members(number: int) -> tuple[Offsets, Offsets]:
        roots = _roots(steps, np.arange(desk.starts[number], desk.starts[number + 1]))
        rows = np.flatnonzero(matters[roots])
        sizes.append(desk.blocks[number].size * len(rows) / len(roots))
        return rows, roots[rows]

    desk.post("clusters", 0, map(block_members, blocks))
    return sum(sizes)


@inline
def _root(steps: Offsets, document: int) -> int:
    while steps[document]:
        steps[document] += steps[document - steps[document]]  # halve the path
        document -= steps[document]
    return document


@kernel
def _roots(steps: Offsets, documents: Offsets) -> Offsets:
    roots = np.empty(len(documents), np.int64)
    for i in range(len(documents)):
        roots[i] = _root(steps, documents[i])
    return roots


@kernel
def _unite(steps: Offsets, documents: Offsets, firsts: Records) -> None:
    for i in range(len(documents)):
        for band in range(firsts.shape[1]):
            a, b = _root(steps, documents[i]), _root(steps, firsts[i, band])
            steps[max(a, b)] = abs(a - b)  # so the root is its cluster's first document
