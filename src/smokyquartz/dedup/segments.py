"""Segments: runs of a cleaned shard's documents, each with a stored file of their hashes."""

from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from smokyquartz.dedup.minhash import HASHES, signatures
from smokyquartz.dedup.urls import normalise
from smokyquartz.schema import REMOVED
from smokyquartz.store.entries import Entry
from smokyquartz.store.files import Json
from smokyquartz.text.kernel import Offsets, view_texts
from smokyquartz.workers import report_share

# Fixed, so that no stored file depends on the memory setting.
_MOST_BYTES, _MOST_DOCUMENTS = 32 * 2**20, 2**17

HASH_BYTES = {"sha256": 32, "url": 16, "signature": 2 * HASHES}
REMOVED_ROWS = pa.schema([REMOVED.field(name) for name in ("row", "rule", "value", "duplicate_of")])


@dataclass(frozen=True)
class Segment:
    file_name: str  # of the tables that say what becomes of its rows; unique within its run
    source: str
    documents: int
    size: int  # bytes of text
    text_file: Path
    groups: range  # its row groups in that file
    hash_file: Path
    removed_files: tuple[Path, ...] = ()  # as they become known: tables of the removed rows
    held_file: Path | None = None  # and one of those that are kept, but not for training

    def removals(self) -> pa.Table:
        tables = (read_table(file).cast(REMOVED_ROWS) for file in self.removed_files)
        return pa.concat_tables([REMOVED_ROWS.empty_table(), *tables]).sort_by("row")

    def texts(self, rows: Offsets) -> Iterator[pa.Array]:
        """The texts of these rows, which ascend. Only row groups that hold one are read."""
        with pq.ParquetFile(self.text_file) as file:
            sizes = [file.metadata.row_group(group).num_rows for group in self.groups]
            for number, own in cut(rows, np.cumsum([0, *sizes])):
                texts = file.read_row_group(self.groups[number], ["text"], use_threads=False)
                yield from texts["text"].take(own).chunks


def cut(rows: Offsets, starts: Offsets) -> Iterator[tuple[int, Offsets]]:
    """For each run from one start to the next that has any of these ascending rows: its own."""
    places = np.searchsorted(rows, starts)
    for number in np.flatnonzero(np.diff(places)).tolist():
        yield number, rows[places[number] : places[number + 1]] - starts[number]


def read_table(path: Path) -> pa.Table:
    """Map an Arrow file: only what is looked at is read."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def write_table(path: Path, table: pa.Table) -> None:
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table.combine_chunks())


def segments_of(name: str, source: str, text_file: Path, hashed: Entry) -> list[Segment]:
    """The segments of a shard, from the entry that `hash_shard` filled."""
    return [
        Segment(
            f"{name}-{number}.arrow",
            source,
            segment["documents"],
            segment["bytes"],
            text_file,
            range(*segment["groups"]),
            hashed.folder / f"{number}.arrow",
        )
        for number, segment in enumerate(hashed.facts["segments"])
    ]


def hash_shard(text_file: Path, folder: Path) -> Json:
    """Cut a shard into segments, and write each one's hashes. No setting affects them."""
    segments: list[Json] = []
    for groups, size, hashes in _hashed_segments(text_file):
        write_table(folder / f"{len(segments)}.arrow", hashes)
        segments.append({"groups": groups, "documents": len(hashes), "bytes": size})
    return {"segments": segments}


def _hashed_segments(text_file: Path) -> Iterator[tuple[list[int], int, pa.Table]]:
    batches: list[pa.RecordBatch] = []
    first = size = documents = 0
    with pq.ParquetFile(text_file) as file:
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, ["id", "text", "url"], use_threads=False)
            batches += map(_hash_batch, table.to_batches())
            size, documents = size + table["text"].nbytes, documents + len(table)
            full = size >= _MOST_BYTES or documents >= _MOST_DOCUMENTS
            if documents and (full or group + 1 == file.num_row_groups):
                yield [first, group + 1], size, pa.Table.from_batches(batches)
                batches, first, size, documents = [], group + 1, 0, 0
            report_share((group + 1) / file.num_row_groups)


def _hash_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    texts = view_texts(batch["text"])
    data = texts.data.data
    digests = [
        sha256(data[start:stop]).digest() for start, stop in pairwise(texts.offsets.tolist())
    ]
    hashes = {
        "sha256": b"".join(digests),
        "url": b"".join(map(_url_key, batch["url"].to_pylist())),
        "signature": signatures(batch["text"]),
    }
    columns = {
        name: pa.Array.from_buffers(pa.binary(size), len(batch), [None, pa.py_buffer(hashes[name])])
        for name, size in HASH_BYTES.items()
    }
    return pa.record_batch({"id": batch["id"]} | columns)


def _url_key(url: str | None) -> bytes:
    page, size = url and normalise(url), HASH_BYTES["url"]
    return sha256(page.encode()).digest()[:size] if page else bytes(size)
