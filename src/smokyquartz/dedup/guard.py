"""Find every training document that is a near copy of a held-out one, whatever was removed.

Deduplication may miss one pair in ten at its threshold. Held-out documents are few, so here all
others are looked up among them in bands that miss next to none, and each find is then measured.
"""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from smokyquartz.dedup.desk import Desk
from smokyquartz.dedup.minhash import HASHES, Signatures, band_count, bucket_keys
from smokyquartz.dedup.shingles import Lists, as_sets, item, shingles, similarity
from smokyquartz.schema import VALIDATION, WITHHELD
from smokyquartz.text.kernel import Offsets, Texts, kernel
from smokyquartz.text.slices import in_slices
from smokyquartz.text.units import split_units
from smokyquartz.workers import Workers

RECALL = 1 - 1e-6
_DEVIATIONS = 5.5  # by which a pair's signatures may understate its similarity

_INDEX_BYTES = 8000  # of memory for each held-out document, with room for all else
_LABEL = "held-out copies"
_NONE = np.empty(0, np.int64)


class Found(NamedTuple):
    """Documents by their numbers, in order."""

    copies: Offsets
    originals: Offsets  # the held-out ones that have a copy


class _Index(NamedTuple):
    """Signatures, by the keys of their buckets."""

    signatures: Signatures
    keys: Offsets  # in order
    owners: Offsets  # the signature that each key is from
    directory: Offsets  # where the keys start that have each value of `key >> shift`
    shift: int


def find_copies(
    desk: Desk, workers: Workers, held: Offsets, among: Sequence[int], least: float
) -> Found:
    """The copies of `held` that the blocks `among` have for training."""
    if not (len(held) and among):
        return Found(_NONE, _NONE)
    desk.post("held", 0, [held])
    parts = np.array_split(held, ceil(len(held) * _INDEX_BYTES / desk.memory))
    return _join([_find(desk, workers, part, among, least) for part in parts])


def _find(desk: Desk, workers: Workers, held: Offsets, among: Sequence[int], least: float) -> Found:
    # First by signatures alone, so that text is read only where something may be found.
    desk.post("index", 0, [(held, _index(desk, held, least))])
    suspected = desk.map_blocks(workers, partial(_suspect, least), _LABEL, among)
    originals = _join(suspected).originals
    desk.post("originals", 0, [originals])
    desk.map_blocks(workers, _post_sets, _LABEL, [n for n, _, _ in desk.by_block(originals)])
    numbers = [n for n, found in zip(among, suspected, strict=True) if len(found.copies)]
    return _join(desk.map_blocks(workers, partial(_measure, least), _LABEL, numbers))


def _join(found: Sequence[Found]) -> Found:
    columns = zip(Found(_NONE, _NONE), *found, strict=True)
    return Found(*(np.unique(np.concatenate(column)) for column in columns))


def _index(desk: Desk, documents: Offsets, least: float) -> _Index:
    signatures = np.empty((len(documents), HASHES), np.uint16)
    for number, places, rows in desk.by_block(documents):
        signatures[places] = desk.blocks[number].signatures(rows)
    bands = band_count(least, RECALL)
    keys = bucket_keys(signatures, bands).ravel()
    order, bits = np.argsort(keys), len(keys).bit_length() + 1
    directory = np.cumsum(np.bincount((keys >> 63 - bits) + 1, minlength=2**bits + 1))
    return _Index(signatures, keys[order], order // bands, directory, 63 - bits)


def _suspect(least: float, desk: Desk, number: int) -> Found:
    block, start = desk.blocks[number], desk.starts[number]
    own_held = desk.rows_among(number, desk.fetch("held", 0))
    rows = block.kept_rows(block.held_rows(VALIDATION, WITHHELD), own_held)
    held, index = desk.fetch("index", 0)
    no_sets = Lists(np.empty(0, np.uint32), _NONE)
    copies, originals = _look_up(block.signatures(rows), no_sets, index, no_sets, least)
    found = Found(start + rows[copies], held[originals])
    desk.post("suspects", number, [found])
    return found


def _post_sets(desk: Desk, number: int) -> None:
    texts = desk.blocks[number].texts(desk.rows_among(number, desk.fetch("originals", 0)))
    sets = (_sets(part) for part in in_slices(texts))
    desk.post("sets", number, (one for s in sets for one in np.split(s.values, s.offsets[1:-1])))


def _measure(least: float, desk: Desk, number: int) -> Found:
    suspects, held = desk.fetch("suspects", number)
    posted = desk.fetch("originals", 0)
    homes = desk.homes(held)
    places = np.searchsorted(posted, held) - np.searchsorted(posted, desk.starts[homes])
    sets = [desk.fetch("sets", home, place) for home, place in zip(homes, places, strict=True)]
    held_sets = Lists(np.concatenate(sets), np.cumsum([0, *map(len, sets)]))
    block, index = desk.blocks[number], _index(desk, held, least)
    rows, found = suspects - desk.starts[number], []
    for texts in in_slices(block.texts(rows)):
        part, rows = np.split(rows, [len(texts.offsets) - 1])
        copies, originals = _look_up(block.signatures(part), _sets(texts), index, held_sets, least)
        found.append(Found(desk.starts[number] + part[copies], held[originals]))
    return _join(found)


def _sets(texts: Texts) -> Lists:
    return as_sets(shingles(texts, split_units(texts)))


def _look_up(
    signatures: Signatures, sets: Lists, index: _Index, held: Lists, least: float
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which of the signatures, and which of those in the index, are in a close pair.

    With no sets of shingles to go by, these are the pairs that may be close.
    """
    keys = bucket_keys(signatures, band_count(least, RECALL))
    agreeing = int(HASHES * least - _DEVIATIONS * (HASHES * least * (1 - least)) ** 0.5)
    copies, originals = np.zeros(len(keys), bool), np.zeros(len(index.signatures), bool)
    _mark_pairs(signatures, keys, sets, index, held, agreeing, least, copies, originals)
    return copies, originals


@kernel
def _mark_pairs(
    signatures: Signatures,
    keys: NDArray[np.int64],
    sets: Lists,
    index: _Index,
    held: Lists,
    least_agreeing: int,
    least: float,
    copies: NDArray[np.bool_],
    originals: NDArray[np.bool_],
) -> None:
    held_signatures, held_keys, owners, directory, shift = index
    compared = np.zeros(len(originals), np.int64)
    for i in range(len(keys)):
        for band in range(keys.shape[1]):
            key = keys[i, band]
            for at in range(directory[key >> shift], directory[(key >> shift) + 1]):
                other = owners[at]
                if held_keys[at] != key or compared[other] > i or (copies[i] and originals[other]):
                    continue
                compared[other], agreeing = i + 1, 0
                for k in range(HASHES):
                    agreeing += signatures[i, k] == held_signatures[other, k]
                if agreeing >= least_agreeing and (
                    not len(sets.values) or similarity(item(sets, i), item(held, other), least)
                ):
                    copies[i] = originals[other] = True
