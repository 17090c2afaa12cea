"""The text that one step took from each document."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.corpus import CorpusShard
from smokyquartz.dedup.segments import cut
from smokyquartz.lineage.exposure import Document, Exposure
from smokyquartz.lineage.hiding import Cut, character_start, passages
from smokyquartz.lineage.placing import Placing
from smokyquartz.lineage.results import Slice
from smokyquartz.schema import TRAIN
from smokyquartz.store.files import Json
from smokyquartz.store.tables import naming_damage
from smokyquartz.text.kernel import Bytes
from smokyquartz.tokens.shards import Piece

_THREADS = 8  # a large batch draws on thousands of row groups, each of which must be unpacked


def slices_of(
    pieces: Sequence[Piece], shards: Sequence[CorpusShard], exposure: Exposure, raw: bool
) -> list[Slice]:
    by_shard = defaultdict[int, dict[int, list[Piece]]](dict)
    for piece in pieces:
        by_shard[piece.shard.number].setdefault(piece.document, []).append(piece)

    def slice_shard(number: int) -> dict[Piece, Slice]:
        wanted, found = by_shard[number], list[tuple[Piece, Json, Cut]]()
        for place, row in _training_rows(shards[number], sorted(wanted)):
            text = np.frombuffer(row.pop("text").encode(), np.uint8)
            placing = exposure.placing(Document(number, place, text))
            for piece in wanted[place]:
                own = Cut(text, row["language"], *_bounds(piece, text, placing))
                found.append((piece, row, own))
        texts = _texts([own for _, _, own in found], raw)  # at once: each call has a large set-up
        return {
            piece: Slice(row["id"], row["source"], *own.in_characters(), piece.length, shown)
            for (piece, row, own), shown in zip(found, texts, strict=True)
        }

    made: dict[Piece, Slice] = {}
    with ThreadPoolExecutor(_THREADS) as pool:
        for slices in pool.map(slice_shard, by_shard):
            made |= slices
    return [made[piece] for piece in pieces]


def _bounds(piece: Piece, text: Bytes, placing: Placing | None) -> tuple[int, int]:
    """Its bytes, widened to whole characters."""
    if not placing:
        return 0, len(text)
    end = placing.byte_of(piece.start + piece.length)
    while character_start(text, end) != end:
        end += 1
    return character_start(text, placing.byte_of(piece.start)), end


def _texts(cuts: Sequence[Cut], raw: bool) -> list[str]:
    if raw:
        return [str(each.text[each.start : each.end].data, "utf-8") for each in cuts]
    return [shown for _, shown, _ in passages(cuts, 0)]


def _training_rows(shard: CorpusShard, numbers: list[int]) -> Iterator[tuple[int, Json]]:
    """Only row groups that hold one are read."""
    with naming_damage(shard.path), pq.ParquetFile(shard.path) as file:
        rows = np.flatnonzero(pc.equal(file.read(["split"])["split"], TRAIN))[numbers]
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        columns, places = ["id", "source", "language", "text"], iter(numbers)
        for group, own in cut(rows, np.cumsum([0, *sizes])):
            table: pa.Table = file.read_row_group(group, columns, use_threads=False)
            yield from ((next(places), row) for row in table.take(own).to_pylist())
