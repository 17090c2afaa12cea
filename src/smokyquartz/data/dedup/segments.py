"""Segments and blocks: the units in which deduplication stores hashes and divides its work.

A segment is a range of row groups of one cleaned shard, with a stored file of each document's
SHA-256, URL hash and MinHash signature. A block is as many segments of one source as one task can
hold in memory.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import pairwise
from pathlib import Path
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from smokyquartz.core.schema import AUDIT_FILE, REMOVED
from smokyquartz.core.store.artifacts import Artifact
from smokyquartz.core.store.tables import (
    partition_rows,
    read_row_groups,
    read_rows,
    read_table,
    row_group_metadata,
    write_table,
)
from smokyquartz.core.text.kernel import Offsets, view_strings
from smokyquartz.core.workers import report_progress
from smokyquartz.data.dedup.line_cuts import apply_cuts, find_rows
from smokyquartz.data.dedup.minhash import NUM_HASHES, Signatures, minhash_signatures
from smokyquartz.data.dedup.urls import normalise_url

# These limits are fixed, so that no stored file depends on the memory setting.
_MAX_SEGMENT_BYTES, _MAX_SEGMENT_DOCUMENTS = 32 * 2**20, 2**17


HASH_BYTES = {"sha256": 32, "url": 16, "signature": 2 * NUM_HASHES}
REMOVALS_SCHEMA = pa.schema(
    [REMOVED.field(name) for name in ("row", "rule", "value", "duplicate_of")]
)


class _SegmentFacts(TypedDict):
    groups: list[int]  # the start and stop of its row groups
    documents: int
    bytes: int


class HashFacts(TypedDict):
    """The facts of the artifact that holds one shard's hashes."""

    segments: list[_SegmentFacts]


@dataclass(frozen=True)
class DedupSegment:
    """Consecutive documents of one cleaned shard, with the files of their hashes and decisions."""

    file_name: str  # the name of its removals and splits tables, unique within its run
    source: str
    documents: int
    size: int  # bytes of text
    text_file: Path
    groups: range  # its row groups in that file
    hash_file: Path
    fold_scripts: bool = True  # whether its signatures do, as all that it is compared with must
    removed_files: tuple[Path, ...] = ()  # tables of removed rows, added as each step finishes
    splits_file: Path | None = None  # the table of rows that are kept, but not for training
    cuts_file: Path | None = None  # the table of the boilerplate to cut, if there is any
    after_cuts: bool = False  # whether its texts and signatures are read as they are once cut

    @property
    def audit_file(self) -> Path:
        return self.text_file.parents[1] / AUDIT_FILE

    def removals(self) -> pa.Table:
        """Read all removed rows into one table, sorted by row, each with its first reason."""
        tables = (read_table(file).cast(REMOVALS_SCHEMA) for file in self.removed_files)
        table = pa.concat_tables([REMOVALS_SCHEMA.empty_table(), *tables])
        return table.take(np.unique(table["row"].to_numpy(), return_index=True)[1])

    def texts(self, rows: Offsets) -> Iterator[pa.Array]:
        """Read the texts of these ascending rows, from only the row groups that hold one."""
        cuts = self.applied_cuts()
        for table in read_rows(self.text_file, rows, ["text"], self.groups):
            for strings in table["text"].chunks:
                part, rows = np.split(rows, [len(strings)])
                yield apply_cuts(cuts, part, strings).strings if cuts else strings

    def applied_cuts(self) -> pa.Table | None:
        """Read the table of cuts, if it has one and is read `after_cuts`."""
        return read_table(self.cuts_file) if self.after_cuts and self.cuts_file else None


@dataclass(frozen=True)
class DedupBlock:
    """Segments of one source that one task reads and writes together.

    Rows are numbered consecutively across the segments. Rows passed to a method must be ascending.
    """

    segments: Sequence[DedupSegment]

    @property
    def source(self) -> str:
        return self.segments[0].source

    @property
    def fold_scripts(self) -> bool:
        return self.segments[0].fold_scripts

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.segments)

    @property
    def documents(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _starts(self) -> Offsets:
        return np.cumsum([0, *(segment.documents for segment in self.segments)])

    def hashes(self, column: str, rows: Offsets) -> NDArray[np.int64]:
        """Read the `sha256` or `url` hash of each row as 64-bit words. A missing URL is zeros."""
        return self._matrix(column, rows).view(np.int64)

    def signatures(self, rows: Offsets) -> Signatures:
        return self._matrix("signature", rows).view(np.uint16)

    def _matrix(self, column: str, rows: Offsets) -> NDArray[np.uint8]:
        matrices = [np.empty((0, HASH_BYTES[column]), np.uint8)]
        for segment, local_rows in self._by_segment(rows):
            data = read_table(segment.hash_file)[column].chunk(0).buffers()[1]
            matrices.append(
                np.frombuffer(data, np.uint8).reshape(segment.documents, -1)[local_rows]
            )
            if column == "signature" and (cuts := segment.applied_cuts()):
                positions, cuts = find_rows(cuts, local_rows)
                data = cuts[column].combine_chunks().buffers()[1] or b""
                values = np.frombuffer(data, np.uint8, len(positions) * HASH_BYTES[column])
                matrices[-1][positions] = values.reshape(-1, HASH_BYTES[column])
        return np.concatenate(matrices)

    def ids(self) -> pa.Array:
        return _concat_strings(
            read_table(segment.hash_file)["id"].chunk(0) for segment in self.segments
        )

    def texts(self, rows: Offsets) -> pa.Array:
        return _concat_strings(
            texts
            for segment, local_rows in self._by_segment(rows)
            for texts in segment.texts(local_rows)
        )

    def _by_segment(self, rows: Offsets) -> Iterator[tuple[DedupSegment, Offsets]]:
        return (
            (self.segments[index], local_rows)
            for index, local_rows in partition_rows(rows, self._starts)
        )

    def kept_rows(self, *excluded: Offsets) -> Offsets:
        """Return the rows that no finished step has removed, except those in `excluded`."""
        keep = np.ones(self.documents, bool)
        for segment, start in zip(self.segments, self._starts, strict=False):
            for file in segment.removed_files:
                keep[start + read_table(file)["row"].to_numpy()] = False
        for rows in excluded:
            keep[rows] = False
        return np.flatnonzero(keep)

    def rows_in_splits(self, *splits: str) -> Offsets:
        """Return the rows that the block's own run has assigned to one of these splits."""
        rows = [np.empty(0, np.int64)]
        for segment, start in zip(self.segments, self._starts, strict=False):
            if segment.splits_file:
                table = read_table(segment.splits_file).filter(pc.field("split").isin(splits))
                rows.append(start + table["row"].to_numpy())
        return np.concatenate(rows)

    def segment_tables(
        self, rows: Offsets, columns: dict[str, pa.Array]
    ) -> Iterator[tuple[str, pa.Table]]:
        """Split columns about these rows by segment, and yield each file name and table."""
        bounds = np.searchsorted(rows, self._starts)
        for index, segment in enumerate(self.segments):
            positions = np.arange(bounds[index], bounds[index + 1])
            taken = {name: column.take(positions) for name, column in columns.items()}
            yield (
                segment.file_name,
                pa.table({"row": rows[positions] - self._starts[index]} | taken),
            )


def load_segments(
    name: str, source: str, text_file: Path, hashed: Artifact[HashFacts]
) -> list[DedupSegment]:
    """List a shard's segments, from the artifact that `hash_shard` wrote."""
    return [
        DedupSegment(
            f"{name}-{index}.arrow",
            source,
            segment["documents"],
            segment["bytes"],
            text_file,
            range(*segment["groups"]),
            hashed.folder / f"{index}.arrow",
            folds_scripts(hashed),
            # The rows whose text `copy` or `erase` left out stay removed.
            tuple(
                hashed.folder / file for file in {f"{index}-removed.arrow"} & hashed.files.keys()
            ),
        )
        for index, segment in enumerate(hashed.facts["segments"])
    ]


def folds_scripts(hashed: Artifact[HashFacts]) -> bool:
    """Whether these stored signatures fold scripts. Those of the first release do not."""
    return bool(hashed.cache_key.settings.get("fold_scripts"))


def hash_shard(text_file: Path, folder: Path, fold_scripts: bool = True) -> HashFacts:
    """Cut a shard into segments and write each one's hashes."""
    segments: list[_SegmentFacts] = []
    for groups, size, hashes in _hash_segments(text_file, fold_scripts):
        write_table(folder / f"{len(segments)}.arrow", hashes)
        segments.append({"groups": groups, "documents": len(hashes), "bytes": size})
    return {"segments": segments}


def refold_hashes(text_file: Path, hashed: Artifact[HashFacts], folder: Path) -> HashFacts:
    """Copy a shard's hashes, with signatures that fold scripts if theirs do not, and the reverse.

    Hashing anew would lose what is stored of the rows whose text `copy` or `erase` left out.
    """
    for segment in load_segments("", "", text_file, hashed):
        rows, batches = np.arange(segment.documents), []
        for texts in segment.texts(rows):
            part, rows = np.split(rows, [len(texts)])
            signatures = minhash_signatures(texts, not segment.fold_scripts)
            blank = np.diff(view_strings(texts).offsets) == 0
            signatures[blank] = DedupBlock([segment]).signatures(part[blank])
            batches.append(signatures)
        table = read_table(segment.hash_file).drop_columns("signature")
        column = _hash_column("signature", np.concatenate(batches), len(table))
        write_table(folder / segment.hash_file.name, table.append_column("signature", column))
        for file in segment.removed_files:
            shutil.copy(file, folder)
    return hashed.facts


def _hash_segments(
    text_file: Path, fold_scripts: bool
) -> Iterator[tuple[list[int], int, pa.Table]]:
    """Yield each segment's range of row groups, its bytes of text and its table of hashes."""
    batches: list[pa.RecordBatch] = []
    first = size = documents = 0
    group_count = len(row_group_metadata(text_file))
    for done, table in enumerate(read_row_groups(text_file, ["id", "text", "url"]), 1):
        batches += [_hash_batch(batch, fold_scripts) for batch in table.to_batches()]
        size, documents = size + table["text"].nbytes, documents + len(table)
        is_full = size >= _MAX_SEGMENT_BYTES or documents >= _MAX_SEGMENT_DOCUMENTS
        if documents and (is_full or done == group_count):
            yield [first, done], size, pa.Table.from_batches(batches)
            batches, first, size, documents = [], done, 0, 0
        report_progress(done / group_count)


def _hash_batch(batch: pa.RecordBatch, fold_scripts: bool) -> pa.RecordBatch:
    texts = view_strings(batch["text"])
    data = texts.data.data
    digests = [
        sha256(data[start:stop]).digest() for start, stop in pairwise(texts.offsets.tolist())
    ]
    hashes = {
        "sha256": b"".join(digests),
        "url": b"".join(map(_url_key, batch["url"].to_pylist())),
        "signature": minhash_signatures(batch["text"], fold_scripts),
    }
    columns = {name: _hash_column(name, values, len(batch)) for name, values in hashes.items()}
    return pa.record_batch({"id": batch["id"]} | columns)


def _hash_column(name: str, hashes: object, rows: int) -> pa.Array:
    return pa.Array.from_buffers(pa.binary(HASH_BYTES[name]), rows, [None, pa.py_buffer(hashes)])


def _url_key(url: str | None) -> bytes:
    page, size = url and normalise_url(url), HASH_BYTES["url"]
    return sha256(page.encode()).digest()[:size] if page else bytes(size)


def _concat_strings(strings: Iterable[pa.Array]) -> pa.Array:
    return pa.concat_arrays([pa.array([], pa.string()), *strings])
