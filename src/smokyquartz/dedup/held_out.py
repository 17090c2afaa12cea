"""Choose each source's held-out documents by content hash, and withhold their near copies."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from smokyquartz.dedup.desk import Desk
from smokyquartz.dedup.guard import find_copies
from smokyquartz.recipe.dedup import Validation
from smokyquartz.schema import VALIDATION, WITHHELD
from smokyquartz.store.tables import write_table
from smokyquartz.text.kernel import Offsets
from smokyquartz.workers import Workers

FEWEST_TEXTS = 5  # a source with fewer different texts keeps them all for training


def split(
    workers: Workers, settings: Validation, least: float, own: range, desk: Desk, folder: Path
) -> None:
    """Write in `folder` the kept rows of the blocks `own` that are not for training.

    The blocks before those are of other runs, and those after them are the text to withhold.
    """
    earlier = range(own.start)
    sources: dict[str, list[int]] = {}
    for number in own:
        sources.setdefault(desk.blocks[number].source, []).append(number)
    sizes = [sum(desk.blocks[n].size for n in numbers) for numbers in sources.values()]
    ranked = workers.map(partial(_rank, settings, desk), [*sources.values()], sizes, "held-out")
    # What an earlier run trained on cannot measure a model that goes on from it.
    spares = _in_order([documents for documents, _ in ranked])
    seen = find_copies(desk, workers, spares, earlier, least).originals
    chosen = _in_order([docs[~np.isin(docs, seen)][:count] for docs, count in ranked])
    held_earlier = [desk.starts[n] + desk.blocks[n].held_rows(VALIDATION) for n in earlier]
    given = np.arange(desk.starts[own.stop], desk.starts[-1])
    withheld = find_copies(desk, workers, _in_order([*held_earlier, chosen, given]), own, least)
    for number in own:
        measured = desk.rows_among(number, chosen)
        rows = np.union1d(measured, desk.rows_among(number, withheld.copies))
        splits = pa.array(np.where(np.isin(rows, measured), VALIDATION, WITHHELD), pa.string())
        for name, table in desk.blocks[number].tables(rows, {"split": splits}):
            write_table(folder / name, table)


def _in_order(documents: Sequence[Offsets]) -> Offsets:
    return np.sort(np.concatenate([np.empty(0, np.int64), *documents]))


def _rank(settings: Validation, desk: Desk, numbers: Sequence[int]) -> tuple[Offsets, int]:
    """A source's texts of lowest SHA-256, with some to spare, and how many to hold out.

    Exact copies that are kept leave training with their text, so they count towards the share.
    """
    lowest, documents, total = np.empty(0, np.uint64), np.empty(0, np.int64), 0
    copies: NDArray[np.number] = np.empty(0)
    most = 2 * settings.max_documents + FEWEST_TEXTS
    for number in numbers:
        rows = desk.blocks[number].kept_rows()
        hashes = desk.blocks[number].hashes("sha256", rows).view(">u8")[:, 0]
        low = hashes <= lowest[-1] if len(lowest) == most else slice(None)
        lowest, firsts, places = np.unique(
            np.concatenate([lowest, hashes[low]]), return_index=True, return_inverse=True
        )
        documents = np.concatenate([documents, desk.starts[number] + rows[low]])[firsts[:most]]
        copies = np.bincount(places, np.concatenate([copies, np.ones(len(rows[low]))]))[:most]
        lowest, total = lowest[:most], total + len(rows)
    if not settings.share or len(documents) < FEWEST_TEXTS:
        return documents[:0], 0
    within_share = int(np.sum(np.cumsum(copies) <= round(settings.share * total)))
    count = min(max(within_share, 1), settings.max_documents)
    return documents[: 2 * count + FEWEST_TEXTS], count
