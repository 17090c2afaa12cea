"""The three steps in order, and for each segment the table of what they remove."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.dedup.clusters import find_clusters, members
from smokyquartz.dedup.copies import match_texts, match_urls
from smokyquartz.dedup.desk import Desk
from smokyquartz.dedup.exchange import Mail, Parcel, exchange
from smokyquartz.dedup.minhash import band_count
from smokyquartz.dedup.near import judge_clusters
from smokyquartz.recipe.dedup import Dedup
from smokyquartz.store.tables import write_table
from smokyquartz.workers import Workers

RECALL = 0.9  # of pairs whose similarity is just the threshold

# A step's number is its place here, from 1. Each has a second name for copies in an earlier run.
_STEPS = ["same_url", "exact_copy", "near_copy"]
_RULES = ["", *_STEPS, *(f"earlier_{step}" for step in _STEPS)]
_URL, _EXACT, _NEAR = 1, 2, 3

_FATE = np.dtype([("step", np.int8), ("survivor", np.int64), ("similarity", np.float64)])
_LABEL = "survivors"

# Of a block: the documents that a step removes, their survivors, and any similarities.
Removals = Callable[[Desk, int], Parcel]


def match(
    workers: Workers, settings: Dedup, earlier: int, untouched: int, desk: Desk, folder: Path
) -> None:
    """Write each segment's removals in `folder`.

    The first `earlier` blocks are of other runs. Those, and all before `untouched`, lose nothing.
    """
    removable = range(untouched, len(desk.blocks))
    if not removable:
        return
    first = int(desk.starts[untouched])
    copies = {_URL: match_urls(desk, workers, first)} if len(desk.sources) > 1 else {}
    copies[_EXACT] = match_texts(desk, workers, [*copies.values()])
    bands = band_count(settings.similarity, RECALL)
    size = find_clusters(desk, workers, [*copies.values()], bands, first)
    steps: dict[int, Removals] = {step: mail.read_all for step, mail in copies.items()}
    steps[_NEAR] = _all_but_root
    if settings.verify:
        steps[_NEAR] = judge_clusters(desk, workers, size, settings.similarity, first).read_all
    named = _name_survivors(desk, workers, steps, untouched)
    desk.map_blocks(workers, partial(_write, named, earlier, folder), _LABEL, removable)


def _all_but_root(desk: Desk, number: int) -> Parcel:
    """The paper's rule: one shared bucket is enough, so a cluster keeps only its first."""
    rows, roots = members(desk, number)
    documents = desk.starts[number] + rows
    return documents[roots < documents], roots[roots < documents]


def _name_survivors(
    desk: Desk, workers: Workers, steps: dict[int, Removals], untouched: int
) -> Mail:
    """Each block gets its removed documents, their fates, and the ids of their survivors.

    A removal goes to its survivor's block, and on again for each later step, which may have
    removed that survivor. From the last it comes home.
    """
    blocks = len(desk.blocks)
    mail = exchange(desk, workers, _LABEL, partial(_set_out, steps, untouched), blocks, blocks)
    for send in [*[_follow] * (len(steps) - 1), _come_home]:
        mail, before = exchange(desk, workers, _LABEL, partial(send, mail), blocks, blocks), mail
        before.discard(desk)
    return mail


def _set_out(steps: dict[int, Removals], untouched: int, desk: Desk, number: int) -> list[Parcel]:
    fates = np.zeros(desk.blocks[number].documents, _FATE)
    for step, removals in steps.items() if number >= untouched else ():
        documents, survivors, *similarities = removals(desk, number)
        rows = documents - desk.starts[number]
        fates["step"][rows] = step
        fates["survivor"][rows] = survivors
        fates["similarity"][rows] = similarities[0] if similarities else np.nan
    desk.post("fates", number, [fates])
    rows = np.flatnonzero(fates["step"])
    return [_to_survivors(desk, desk.starts[number] + rows, fates[rows])]


def _follow(mail: Mail, desk: Desk, number: int) -> Iterator[Parcel]:
    own = desk.fetch("fates", number)
    for documents, fates in mail.read(desk, number):
        later = own[fates["survivor"] - desk.starts[number]]
        moved = later["step"] > 0
        fates["survivor"][moved] = later["survivor"][moved]
        same = moved & (fates["step"] == _EXACT)  # the exact copy of a near copy is that near copy
        fates[same] = later[same]
        yield _to_survivors(desk, documents, fates)


def _to_survivors(desk: Desk, documents: NDArray[np.int64], fates: NDArray[np.void]) -> Parcel:
    return desk.homes(fates["survivor"]), documents, fates


def _come_home(mail: Mail, desk: Desk, number: int) -> Iterator[Parcel]:
    ids = desk.blocks[number].ids()
    for documents, fates in mail.read(desk, number):
        named = ids.take(fates["survivor"] - desk.starts[number])
        yield desk.homes(documents), documents, fates, named


def _write(named: Mail, earlier: int, folder: Path, desk: Desk, number: int) -> None:
    documents, fates, ids = named.read_all(desk, number)
    order = np.argsort(documents)
    rows, fates = documents[order] - desk.starts[number], fates[order]
    rules = fates["step"] + len(_STEPS) * (fates["survivor"] < desk.starts[earlier])
    columns = {
        "rule": pa.DictionaryArray.from_arrays(rules.astype(np.int8), _RULES),
        "value": pa.array(fates["similarity"].copy(), mask=np.isnan(fates["similarity"])),
        "duplicate_of": ids.take(order),
    }
    for name, table in desk.blocks[number].tables(rows, columns):
        with desk.replacing(folder / name) as path:
            write_table(path, table)
