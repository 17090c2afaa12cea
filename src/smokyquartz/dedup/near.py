"""The third step: in each cluster, remove the documents that are close to an earlier survivor."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.dedup.clusters import bucket_firsts, members
from smokyquartz.dedup.desk import Desk
from smokyquartz.dedup.exchange import Mail, Parcel, exchange
from smokyquartz.dedup.grouping import partition_of
from smokyquartz.dedup.shingles import (
    Lists,
    as_sets,
    item,
    shingles,
    similarity,
    with_marks,
)
from smokyquartz.text.kernel import Offsets, Texts, Words, inline, kernel
from smokyquartz.text.slices import in_slices
from smokyquartz.text.units import split_units
from smokyquartz.workers import Workers

# So that a bucket of a million pages from one template costs each page a fixed amount of work.
SURVIVORS_IN_BUCKET = 16
# Prose has about half as many.
MARKS_PER_UNIT = 1 / 3

_LABEL = "near copies"
_SCATTER = 0x5851F42D4C957F2D  # makes hashes of numbers that count up


class _Shelf(NamedTuple):
    """A partition's survivors so far. Here its documents are numbered from 0."""

    shingles: Words  # for each survivor its set of units, then its set with marks
    ends: Offsets  # two for each document, after a 0; the sets of a removed one are empty
    following: NDArray[np.int32]  # by document and band: the bucket's next survivor, or 0
    compared: NDArray[np.int32]  # the last document that each was compared with


def judge_clusters(desk: Desk, workers: Workers, size: float, least: float, untouched: int) -> Mail:
    """Bring each cluster's texts together, and measure how alike they really are.

    Each block gets its documents to remove, their survivors, and their similarities to those.
    """
    partitions = desk.partitions(2 * size)  # about what the survivors' sets of shingles take
    blocks = len(desk.blocks)
    sent = exchange(desk, workers, _LABEL, partial(_candidates, partitions), blocks, partitions)
    judge = partial(_judge_partition, sent, least, untouched)
    close = exchange(desk, workers, _LABEL, judge, partitions, blocks)
    sent.discard(desk)
    return close


def _candidates(partitions: int, desk: Desk, number: int) -> Iterator[Parcel]:
    rows, roots = members(desk, number)
    firsts, texts = bucket_firsts(desk, number, rows), desk.blocks[number].texts(rows)
    yield partition_of(roots * _SCATTER, partitions), desk.starts[number] + rows, firsts, texts


def _judge_partition(
    sent: Mail, least: float, untouched: int, desk: Desk, partition: int
) -> Iterator[Parcel]:
    parcels = sent.read(desk, partition)
    numbers, bands = zip(*((own, firsts.shape[1]) for own, firsts, _ in parcels), strict=True)
    documents = np.concatenate(numbers)
    count, removable = len(documents), int(np.searchsorted(documents, untouched))
    shelf = _Shelf(
        np.empty(0, np.uint32),
        desk.zeros((2 * count + 1,), np.int64),
        desk.zeros((count, bands[0]), np.int32),
        desk.zeros((count,), np.int32),
    )
    for own, first_documents, strings in sent.read(desk, partition):
        places, firsts = _places(documents, own), _places(documents, first_documents)
        survivors, values, done = places.copy(), np.zeros(len(places)), 0
        for texts in in_slices(strings):
            plain, marked, marks_matter = _sets(texts)
            shelf = _with_room(desk, shelf, places[done], len(plain.values) + len(marked.values))
            verdicts = survivors[done:], values[done:]
            _judge(plain, marked, marks_matter, firsts[done:], removable, least, shelf, *verdicts)
            done += len(marks_matter)
        gone = survivors < places
        yield desk.homes(own[gone]), own[gone], documents[survivors[gone]], values[gone]


def _places(documents: Offsets, among_them: Offsets) -> Offsets:
    return np.searchsorted(documents, among_them)


def _with_room(desk: Desk, shelf: _Shelf, document: int, more: int) -> _Shelf:
    used = int(shelf.ends[2 * document])
    if used + more <= len(shelf.shingles):
        return shelf
    larger = desk.zeros((2 * (used + more),), np.uint32)
    larger[:used] = shelf.shingles[:used]
    return shelf._replace(shingles=larger)


def _sets(texts: Texts) -> tuple[Lists, Lists, NDArray[np.bool_]]:
    """Shingles of units, shingles with marks too, and whether a text's marks carry its meaning.

    They do in code, formulas and tables, whatever source these come from: `a < b` is no `a > b`.
    """
    units = split_units(texts)
    marked = with_marks(texts, units)
    unit_counts = np.diff(units.offsets)
    marks_matter = np.diff(marked.offsets) - unit_counts >= MARKS_PER_UNIT * unit_counts
    return as_sets(shingles(texts, units)), as_sets(shingles(texts, marked)), marks_matter


@kernel
def _judge(
    plain: Lists,
    marked: Lists,
    marks_matter: NDArray[np.bool_],
    firsts: NDArray[np.int64],
    removable: int,
    least: float,
    shelf: _Shelf,
    survivors: Offsets,
    values: NDArray[np.float64],
) -> None:
    """Each document comes as its own survivor, and gets the earliest that is close enough."""
    stored, ends, following, compared = shelf
    for i in range(len(marks_matter)):
        document = survivors[i]
        own, own_marked = item(plain, i), item(marked, i)
        for band in range(firsts.shape[1] if document >= removable else 0):
            other = firsts[i, band]
            while other < survivors[i]:
                start, middle, stop = ends[2 * other], ends[2 * other + 1], ends[2 * other + 2]
                if start < stop and compared[other] != document:
                    compared[other] = document
                    value = similarity(own, stored[start:middle], least)
                    if value and (
                        not marks_matter[i] or similarity(own_marked, stored[middle:stop], least)
                    ):
                        survivors[i], values[i] = other, value
                other = following[other, band] or document
        kept = survivors[i] == document
        _shelve(own, kept, stored, ends, 2 * document)
        _shelve(own_marked, kept, stored, ends, 2 * document + 1)
        for band in range(firsts.shape[1] if kept else 0):
            _join_bucket(following, firsts[i, band], band, document)


@inline
def _shelve(values: Words, kept: bool, stored: Words, ends: Offsets, place: int) -> None:
    start, size = ends[place], len(values) if kept else 0
    for i in range(size):
        stored[start + i] = values[i]
    ends[place + 1] = start + size


@inline
def _join_bucket(following: NDArray[np.int32], last: int, band: int, document: int) -> None:
    for _ in range(SURVIVORS_IN_BUCKET if last != document else 0):
        if not following[last, band]:
            following[last, band] = document
            break
        last = following[last, band]
