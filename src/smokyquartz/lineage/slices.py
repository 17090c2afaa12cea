"""The text that one step took from each document."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.corpus import CorpusShard
from smokyquartz.dedup.segments import cut
from smokyquartz.lineage.exposure import Document, Exposure
from smokyquartz.lineage.hiding import Cut, character_start, characters, passages
from smokyquartz.lineage.results import Slice
from smokyquartz.schema import TRAIN
from smokyquartz.store.files import Json
from smokyquartz.tokens.shards import Piece

_THREADS = 8  # a large batch draws on thousands of row groups, each of which must be unpacked


def slices_of(
    pieces: Sequence[Piece], shards: Sequence[CorpusShard], exposure: Exposure, raw: bool
) -> list[Slice]:
    by_shard = defaultdict[int, list[Piece]](list)
    for piece in dict.fromkeys(pieces):
        by_shard[piece.shard.number].append(piece)
    with ThreadPoolExecutor(_THREADS) as pool:
        made = pool.map(partial(_slice_shard, shards, exposure, raw), by_shard.values())
        slices = {piece: own for pairs in made for piece, own in pairs}
    return [slices[piece] for piece in pieces]


def _slice_shard(
    shards: Sequence[CorpusShard], exposure: Exposure, raw: bool, pieces: Sequence[Piece]
) -> list[tuple[Piece, Slice]]:
    number, slices = pieces[0].shard.number, []
    for place, row in _training_rows(shards[number], sorted({p.document for p in pieces})):
        text = np.frombuffer(row["text"].encode(), np.uint8)
        placing = exposure.placing(Document(number, place, text))
        for piece in (piece for piece in pieces if piece.document == place):
            start, end = 0, len(text)
            if placing:
                start = character_start(text, placing.byte_of(piece.start))
                end = placing.byte_of(piece.start + piece.length)
                while character_start(text, end) != end:
                    end += 1
            shown = str(text[start:end].data, "utf-8")
            if not raw:
                ((_, shown, _),) = passages([Cut(text, row["language"], start, end)], 0)
            bounds = characters(text[:start]), characters(text[:end])
            slices.append((piece, Slice(row["id"], row["source"], *bounds, piece.length, shown)))
    return slices


def _training_rows(shard: CorpusShard, numbers: list[int]) -> Iterator[tuple[int, Json]]:
    """Only row groups that hold one are read."""
    with pq.ParquetFile(shard.path) as file:
        rows = np.flatnonzero(pc.equal(file.read(["split"])["split"], TRAIN))[numbers]
        sizes = [file.metadata.row_group(n).num_rows for n in range(file.num_row_groups)]
        columns, places = ["id", "source", "language", "text"], iter(numbers)
        for group, own in cut(rows, np.cumsum([0, *sizes])):
            table: pa.Table = file.read_row_group(group, columns, use_threads=False)
            yield from ((next(places), row) for row in table.take(own).to_pylist())
