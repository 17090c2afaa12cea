"""Redact stored files, for `copy` and `erase`.

A redacted file keeps its rows, row groups and offsets, and cache keys go on using its original
digest. So the batch schedule and the later stages stay valid, and nothing is retrained.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.core.schema import parquet_writer
from smokyquartz.core.store.artifacts import Artifact
from smokyquartz.core.store.facts import FileInfo
from smokyquartz.core.store.files import describe_file
from smokyquartz.core.store.tables import explaining_corruption, read_row_groups, read_table
from smokyquartz.data.cleaning.erased import BLANK_FIELDS
from smokyquartz.data.dedup.segments import REMOVALS_SCHEMA

CLEAN_SHARDS, CORPUS_SHARDS = "clean-part", "dedup-part"  # names in cache keys
TOKEN_SHARDS, INDEX_SEGMENTS = "encode-part", "index-part"
# The columns of an evaluation's results that hold a task's text or a model's.
RESULT_TEXT_COLUMNS = ["prompt", "prediction", "answer", "references", "output"]

RowMask: TypeAlias = pa.Array | pa.ChunkedArray


def rewrite_parquet(source: Path, target: Path, change: Callable[[pa.Table], pa.Table]) -> None:
    """Write a Parquet file again with `change` applied to each row group."""
    with explaining_corruption(source):
        schema = pq.read_schema(source)
    with parquet_writer(target, schema) as writer:
        for group in read_row_groups(source):
            if len(table := change(group)):
                writer.write_table(table.cast(schema), row_group_size=len(table))


def with_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Replace a column's values, keeping its place and its type."""
    field = table.schema.field(name)
    return table.set_column(table.schema.get_field_index(name), field, values.cast(field.type))


def blank_columns(table: pa.Table, names: Iterable[str], rows: RowMask | None = None) -> pa.Table:
    """Empty these columns, where the table has them, in the marked rows or in all. Nulls stay."""
    for name in filter(table.column_names.__contains__, names):
        column = table[name]
        empty = BLANK_FIELDS.get(name, [] if pa.types.is_list(column.type) else "")
        marked = column.is_valid() if rows is None else pc.and_(rows, column.is_valid())
        table = with_column(table, name, pc.if_else(marked, pa.scalar(empty, column.type), column))
    return table


def has_id(table: pa.Table, ids: Iterable[str], column: str = "id") -> pa.ChunkedArray:
    """Mark the rows whose id is one of these."""
    return pc.is_in(table[column], pa.array([*ids], pa.string()))


def describe_redacted(path: Path, recorded: FileInfo | None) -> FileInfo:
    """Describe a file that takes the place of `recorded`, and note the digest that keys know."""
    file = describe_file(path)
    if recorded and (original := recorded.get("original", recorded["sha256"])) != file["sha256"]:
        file["original"] = original
    return file


def removed_row_tables(hashes: Artifact, removed: Sequence[pa.Table]) -> dict[str, pa.Table]:
    """Make the tables that keep blanked rows removed if dedup runs again, by their file names.

    Without its text, a near duplicate or a benchmark item could not be recognised a second time.
    `removed` has rows of `removed/` for the shard that `hashes` was made from.
    """
    tables = {}
    for file in [name for name in hashes.files if Path(name).stem.isdigit()]:
        name, ids = f"{Path(file).stem}-removed.arrow", read_table(hashes.folder / file)["id"]
        parts = [read_table(hashes.folder / name)] if name in hashes.files else []
        for table in removed:
            rows = with_column(table, "row", pc.index_in(table["id"], ids.combine_chunks()))
            rows = rows.filter(rows["row"].is_valid()).select(REMOVALS_SCHEMA.names)
            parts.append(rows.cast(REMOVALS_SCHEMA))
        if len(merged := pa.concat_tables([REMOVALS_SCHEMA.empty_table(), *parts])):
            tables[name] = merged.take(np.unique(merged["row"].to_numpy(), return_index=True)[1])
    return tables
