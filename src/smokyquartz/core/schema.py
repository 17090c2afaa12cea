"""The Arrow schemas of the tables that pass between stages, and their Parquet settings."""

from pathlib import Path
from typing import Final

import pyarrow as pa
import pyarrow.parquet as pq

# Where a record came from. `id` is `source/file:row`.
_ORIGIN = [("id", pa.string()), ("source", pa.string()), ("file", pa.string()), ("row", pa.int64())]

# Readers to cleaning: one row for every input record, readable or not.
RECORDS = pa.schema(
    [
        *_ORIGIN,
        ("text", pa.string()),  # valid UTF-8, never null
        ("url", pa.string()),
        ("meta", pa.string()),  # the record's other fields, as a JSON object
        ("kind", pa.string()),  # the source's, or else what the layout or file type shows
        ("likes", pa.int64()),  # null where the record has no count
        ("fault", pa.string()),  # null, or the rule under which the reader gave up on the record
        # For a web page, the [start, end] bytes of `text` that are not its main text. Else null.
        ("cuts", pa.list_(pa.list_(pa.int32()))),
    ]
)

_DOCUMENT = [*_ORIGIN, ("text", pa.string()), ("url", pa.string()), ("language", pa.string())]

# Cleaning to deduplication.
CLEANED = pa.schema([*_DOCUMENT, ("meta", pa.string())])

# A run's public tables.
CORPUS = pa.schema([*_DOCUMENT, ("split", pa.string()), ("meta", pa.string())])
REMOVED = pa.schema(
    [*_ORIGIN, ("rule", pa.string()), ("value", pa.float64()), ("duplicate_of", pa.string())]
)

# The files of one shard of the clean stage, and of the dedup stage.
CLEANED_FILE = "cleaned/part.parquet"
AUDIT_FILE = "audit/clean.parquet"
CLEAN_REMOVED_FILE = "removed/clean.parquet"
CORPUS_FILE = "corpus/part.parquet"
DEDUP_REMOVED_FILE = "removed/dedup.parquet"

# The values of `split`. A near copy of a held-out document that stays in the corpus is withheld:
# neither trained nor measured on.
TRAIN: Final = "train"
VALIDATION: Final = "validation"
WITHHELD: Final = "withheld"

_LOW_CARDINALITY = {"source", "file", "language", "split", "rule", "kind"}


def parquet_writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """Open a zstd Parquet file for writing, creating its folder. Each batch becomes a row group."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Dictionaries and statistics cost time on long, distinct strings and buy nothing there.
    labels = [name for name in schema.names if name in _LOW_CARDINALITY]
    return pq.ParquetWriter(
        path,
        schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=labels,
        write_statistics=labels,
    )
