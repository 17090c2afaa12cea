"""Apply dedup's decisions to a cleaned shard: write its `corpus/` and `removed/`, and count."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.core.schema import (
    AUDIT_FILE,
    CORPUS,
    CORPUS_FILE,
    DEDUP_REMOVED_FILE,
    REMOVED,
    TRAIN,
    VALIDATION,
    WITHHELD,
    parquet_writer,
)
from smokyquartz.core.store.facts import (
    DedupCounts,
    DedupShardFacts,
    DedupSourceFacts,
    DocumentCounts,
)
from smokyquartz.core.store.tables import read_row_groups, read_table
from smokyquartz.core.workers import report_progress
from smokyquartz.data.cleaning.edit_buffer import EDIT_TYPE
from smokyquartz.data.dedup.line_cuts import apply_cuts, write_audit
from smokyquartz.data.dedup.segments import DedupSegment


@dataclass(frozen=True)
class OutputShard:
    """The segments of one cleaned shard, with their decisions attached."""

    source: str
    kind: str
    segments: Sequence[DedupSegment]


def write_shard(shard: OutputShard, folder: Path) -> DedupShardFacts:
    """Write one shard of `corpus/` and of `removed/`, and count their documents.

    If boilerplate is cut from it, the shard also gets its own version of the audit.
    """
    edits = []
    facts: DedupShardFacts = {"source": shard.source, **zero_counts(shard.kind)}
    with (
        parquet_writer(folder / CORPUS_FILE, CORPUS) as corpus_writer,
        parquet_writer(folder / DEDUP_REMOVED_FILE, REMOVED) as removed_writer,
    ):
        for kept, removed, group_edits in _split_row_groups(shard.segments):
            edits.append(group_edits)
            for writer, table in ((corpus_writer, kept), (removed_writer, removed)):
                if len(table):
                    writer.write_table(table.select(writer.schema.names).cast(writer.schema))
            add_counts(facts, _count_rows(kept, removed))
    if any(segment.cuts_file for segment in shard.segments):
        by_row = pa.chunked_array(edits)
        write_audit(shard.segments[0].audit_file, folder / AUDIT_FILE, by_row)
        facts["edits"] = _count_edits(pc.list_flatten(by_row))
    return facts


def zero_counts(kind: str) -> DedupSourceFacts:
    return DedupSourceFacts(
        kind=kind, documents=0, bytes=0, held_out=0, withheld=0, languages={}, removed={}
    )


def add_counts(total: DedupCounts, counts: DedupCounts) -> None:
    for key in ("documents", "bytes", "held_out", "withheld"):
        total[key] += counts[key]
    for table in ("languages", "removed"):
        for name, size in counts[table].items():
            summed = total[table].setdefault(name, {"documents": 0, "bytes": 0})
            summed["documents"] += size["documents"]
            summed["bytes"] += size["bytes"]
    for name, edit in counts.get("edits", {}).items():
        before = total.setdefault("edits", {}).get(name, {})
        total["edits"][name] = {key: before.get(key, 0) + edit[key] for key in edit}


def _split_row_groups(
    segments: Sequence[DedupSegment],
) -> Iterator[tuple[pa.Table, pa.Table, pa.Array]]:
    """Yield each row group of the cleaned shard: its kept rows, removed rows, and new edits."""
    for segment in segments:
        splits, removals, start = _split_column(segment), segment.removals(), 0
        removed_rows = np.array(removals["row"], np.int64)
        cuts = read_table(segment.cuts_file) if segment.cuts_file else None
        tables = read_row_groups(segment.text_file, groups=segment.groups)
        for group, table in zip(segment.groups, tables, strict=True):
            table = table.append_column("split", splits[start : start + len(table)])
            edits = pa.nulls(len(table), pa.list_(EDIT_TYPE))
            if cuts:
                cut = apply_cuts(
                    cuts, start + np.arange(len(table)), table["text"].combine_chunks()
                )
                table = table.set_column(table.column_names.index("text"), "text", cut.strings)
                edits = cut.edits()
            first, last = np.searchsorted(removed_rows, [start, start + len(table)])
            rows = removed_rows[first:last] - start
            removed = table.take(rows)
            for name in ("rule", "value", "duplicate_of"):
                removed = removed.append_column(name, removals[name][first:last])
            keep = np.ones(len(table), bool)
            keep[rows] = False
            yield table.filter(keep) if len(rows) else table, removed, edits
            start += len(table)
            report_progress((group + 1) / segments[-1].groups.stop)


def _split_column(segment: DedupSegment) -> pa.Array:
    """Build the `split` column for all rows of a segment."""
    assert segment.splits_file
    assigned, codes = read_table(segment.splits_file), np.zeros(segment.documents, np.int8)
    names = pa.array([TRAIN, VALIDATION, WITHHELD])
    codes[np.array(assigned["row"], np.int64)] = pc.index_in(assigned["split"], names)
    return names.take(codes)


def _count_rows(kept: pa.Table, removed: pa.Table) -> DedupCounts:
    splits = Counter(kept["split"].filter(pc.not_equal(kept["split"], TRAIN)).to_pylist())
    size = _document_counts(pc.binary_length(kept["text"]))
    return {
        "documents": size["documents"],
        "bytes": size["bytes"],
        "held_out": splits[VALIDATION],
        "withheld": splits[WITHHELD],
        "languages": _counts_by(kept, "language"),
        "removed": _counts_by(removed, "rule"),
    }


def _count_edits(edits: pa.ChunkedArray) -> dict[str, dict[str, int]]:
    cut = pa.table({"name": pc.struct_field(edits, "name"), "text": pc.struct_field(edits, "old")})
    counts = _counts_by(cut, "name").items()
    return {name: {"edits": count["documents"], "bytes": count["bytes"]} for name, count in counts}


def _counts_by(table: pa.Table, column: str) -> dict[str, DocumentCounts]:
    labels, sizes = table[column].cast(pa.string()), pc.binary_length(table["text"])
    return {
        label.as_py(): _document_counts(sizes.filter(pc.equal(labels, label)))
        for label in labels.unique()
    }


def _document_counts(sizes: pa.ChunkedArray) -> DocumentCounts:
    return {"documents": len(sizes), "bytes": pc.sum(sizes, min_count=0).as_py()}
