"""One source's audit as arrays with a value for each record, read once and then kept in memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from smokyquartz.core.schema import AUDIT_FILE, CLEANED_FILE, DEDUP_REMOVED_FILE, REMOVED
from smokyquartz.core.store.artifacts import Artifact
from smokyquartz.core.store.tables import explaining_corruption, read_row_groups, read_rows_by_id
from smokyquartz.data.cleaning.policy import MOSTLY_CHINESE
from smokyquartz.data.cleaning.redaction import RULE_DESCRIPTIONS
from smokyquartz.data.quality.scorer import rank_scores, score_quantiles
from smokyquartz.reporting.outputs import RunOutputs, readable_audit

_CACHED_SIGNALS, _CACHED_RECORDS = 16, 256

_T = TypeVar("_T")
Mask = NDArray[np.bool_]


class AuditRecord(NamedTuple):
    """A record as cleaning left it."""

    id: str
    language: str | None
    rule: str | None  # None if cleaning kept it
    text: str  # not masked; empty if it was erased, or left out of a copy


def evenly_spaced(items: Sequence[_T], max_count: int) -> Sequence[_T]:
    """Take every n-th item, so that there are at most `max_count`."""
    return items[:: -(-len(items) // max(max_count, 1)) or 1]


def has_label(labels: pa.DictionaryArray, names: Sequence[str]) -> Mask:
    """Return which labels are among `names`. A null one is not."""
    matches = np.append(np.isin(labels.dictionary.to_pylist(), names), False)
    return np.asarray(matches[labels.indices.fill_null(-1).to_numpy()])


class SourceAudit:
    """The audit of a source's shards, given by their numbers within the source.

    It has no rows if only the run's owner may read the audit.
    """

    def __init__(self, outputs: RunOutputs, source: str, shards: Iterable[int]) -> None:
        cleaned, deduplicated = (outputs.shards[stage][source] for stage in ("clean", "dedup"))
        numbers = [n for n in shards if readable_audit(cleaned[n])]
        self._shards = [cleaned[n] for n in numbers]
        self._dedup_shards = [deduplicated[n] for n in numbers if deduplicated]
        self.source = source
        self._is_ranked = any(rule.signal == "score_rank" for rule in outputs.rules[source])
        # Each shard's first row, and then the number of rows.
        self.starts = np.cumsum([0, *(shard.facts["records"] for shard in self._shards)])
        # How many of the source's records each row stands for.
        self.weight: float = outputs.clean_sources[source]["records"] / max(len(self), 1)
        self.signal = lru_cache(_CACHED_SIGNALS)(self._signal)
        self.labels = lru_cache(None)(self._labels)
        self._record = lru_cache(_CACHED_RECORDS)(self._read_record)
        self._footer = lru_cache(None)(pq.read_metadata)  # Parsing it costs more than a column.

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def columns(self) -> list[str]:
        """The names of its columns, which depend on the release that cleaned the source."""
        if not self._shards:
            return []
        with self._open(self._shards[0]) as file:
            return [*file.schema_arrow.names]

    @cached_property
    def ids(self) -> pa.ChunkedArray:
        return self._read("id", pa.string())

    @cached_property
    def dedup_removals(self) -> pa.Table:
        """The `id`, `rule` and `value` of each record that dedup removed."""
        empty = REMOVED.empty_table().select(["id", "rule", "value"])
        files = (shard.folder / DEDUP_REMOVED_FILE for shard in self._dedup_shards)
        tables = (table for file in files for table in read_row_groups(file, empty.column_names))
        return pa.concat_tables([empty, *tables]).combine_chunks()

    @cached_property
    def kept(self) -> Mask:
        """Which records cleaning kept."""
        return np.asarray(self.labels("rule").is_null())

    @cached_property
    def chinese(self) -> Mask:
        """Which records a rule's Chinese threshold applies to."""
        return self.signal("han") >= MOSTLY_CHINESE

    @cached_property
    def judged(self) -> Mask:
        """Which records the rules saw: all but the unreadable and the erased."""
        return ~has_label(self.labels("rule"), [*RULE_DESCRIPTIONS])

    @cached_property
    def failures(self) -> NDArray[np.uint8]:
        """How many built-in rules each record fails."""
        return np.bincount(self._failed[0], minlength=len(self)).astype(np.uint8)

    def fails(self, rule: str) -> Mask:
        """Return which records fail a built-in rule, whatever reason was recorded for them."""
        return self._rows_with(rule, *self._failed)

    def edited(self, edit: str) -> Mask:
        """Return which records an edit changed, in cleaning or in dedup."""
        return self._rows_with(edit, *self._edits)

    def row_of(self, record_id: str) -> int | None:
        row: int = pc.index(self.ids, record_id).as_py()
        return row if row >= 0 else None

    def records(self, rows: Sequence[int]) -> list[AuditRecord]:
        """Read the records at these rows, in the order given."""
        return [self._record(int(row)) for row in rows]

    @cached_property
    def _failed(self) -> tuple[NDArray[np.int64], pa.DictionaryArray]:
        """A row and a rule for each failure."""
        lists = self._read("failed", pa.list_(pa.string())).combine_chunks()
        return pc.list_parent_indices(lists).to_numpy(), lists.flatten().dictionary_encode()

    @cached_property
    def _edits(self) -> tuple[NDArray[np.int64], pa.DictionaryArray]:
        """A row and an edit's name for each change."""
        # A shard from which dedup cut lines has an audit of its own, with those edits too.
        pairs = zip(self._shards, self._dedup_shards, strict=False)
        shards = [later if AUDIT_FILE in later.files else first for first, later in pairs]
        names = pa.list_(pa.struct([("name", pa.string())]))
        lists = self._read("edits.list.element.name", names, shards).combine_chunks()
        rows = pc.list_parent_indices(lists).to_numpy()
        return rows, lists.flatten().field("name").dictionary_encode()

    def _rows_with(self, name: str, rows: NDArray[np.int64], names: pa.DictionaryArray) -> Mask:
        listed = np.zeros(len(self), bool)
        listed[rows[has_label(names, [name])]] = True
        return listed

    def _signal(self, name: str) -> NDArray[np.float32]:
        """Return a signal, with NaN where it was not measured."""
        if name == "score_rank" and not self._is_ranked:
            return self._rank_scores()
        values: NDArray[np.float32] = self._read(name, pa.float32()).to_numpy()
        return values

    def _rank_scores(self) -> NDArray[np.float32]:
        """Compute `score_rank` as cleaning would under the rule `top_share`."""
        scores, languages = self.signal("score"), self.labels("language")
        ranks = np.full(len(scores), np.nan, np.float32)
        # The rows are grouped first, so that each language costs a pass over its own rows only.
        scored = np.flatnonzero(~np.isnan(scores))
        codes = languages.indices.fill_null(-1).to_numpy()[scored].astype(np.int16)
        by_language = scored[np.argsort(codes, kind="stable")]
        for rows in np.split(by_language, np.bincount(codes + 1).cumsum()[:-1]):
            if len(kept := scores[rows[self.kept[rows]]]):
                ranks[rows] = rank_scores(scores[rows], score_quantiles(kept))
        return ranks

    def _labels(self, name: str) -> pa.DictionaryArray:
        """Return `language`, `kind`, `rule`, or `reason`: cleaning's rule, or else dedup's."""
        if name != "reason":
            return self._read(name, pa.string()).combine_chunks().dictionary_encode()
        ids, rules, _ = self.dedup_removals.columns
        reasons = pc.coalesce(
            self.labels("rule").dictionary_decode(), rules.take(pc.index_in(self.ids, ids))
        )
        return reasons.combine_chunks().dictionary_encode()

    @contextmanager
    def _open(self, shard: Artifact[Any]) -> Iterator[pq.ParquetFile]:
        with (
            explaining_corruption(path := shard.folder / AUDIT_FILE),
            pq.ParquetFile(path, metadata=self._footer(path), pre_buffer=False) as file,
        ):
            yield file

    def _read(
        self, column: str, data_type: pa.DataType, shards: Sequence[Artifact[Any]] = ()
    ) -> pa.ChunkedArray:
        """Read a column, or with a dotted path one field of it."""
        if column.partition(".")[0] not in self.columns:
            return pa.chunked_array([pa.nulls(len(self), data_type)])
        chunks = []
        for shard in shards or self._shards:
            with self._open(shard) as file:
                chunks += file.read([column], use_threads=False)[0].cast(data_type).chunks
        return pa.chunked_array(chunks, data_type)

    def _read_record(self, row: int) -> AuditRecord:
        number = int(np.searchsorted(self.starts, row, "right")) - 1
        shard, row, group = self._shards[number], row - int(self.starts[number]), 0
        with self._open(shard) as file:
            while row >= (size := file.metadata.row_group(group).num_rows):
                row, group = row - size, group + 1
            (record,) = file.read_row_group(group, AuditRecord._fields)[row : row + 1].to_pylist()
        if record["rule"] is None:  # The audit does not repeat the text of a kept record.
            for table in read_rows_by_id(
                shard.folder / CLEANED_FILE, [record["id"]], ["id", "text"]
            ):
                record["text"] = table["text"][0].as_py()
        return AuditRecord(**record | {"text": record["text"] or ""})
