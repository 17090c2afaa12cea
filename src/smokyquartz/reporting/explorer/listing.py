"""Filter, sort and sample a source's records for the Corpus page, and read a page of them.

A listing is an array of row numbers into the source's audit, whose columns are kept in memory. So
that these stay small, a large source is browsed in parts, each a run of consecutive shards.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, NonNegativeInt

from smokyquartz.core.corpus import corpus_shards
from smokyquartz.core.errors import QuartzError, suggestion
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.tables import partition_rows, read_rows
from smokyquartz.data.cleaning.patterns import builtin_table
from smokyquartz.lineage.results import PassagePart
from smokyquartz.reporting.offending_passages import offending_passages
from smokyquartz.reporting.outputs import RunOutputs
from smokyquartz.reporting.rule_evidence import RunEvidence
from smokyquartz.reporting.source_audit import Mask, SourceAudit, has_label
from smokyquartz.tokens.streams import IntArray

PART_RECORDS = 2_000_000
_THREADS = 8  # Each record of a page may be in another row group, which has to be decompressed.


class Listing(BaseModel):
    """Which of a source's records to list, and in what order. The fields are a URL's query."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    source: str
    part: NonNegativeInt = 0
    show: Literal["kept", "removed", "all"] = "kept"
    rule: str | None = None  # the reason for their removal, which overrides `show`
    language: str | None = None
    edit: str | None = None
    signal: str = "characters"  # what `low`, `high` and `order` are about
    low: float | None = None
    high: float | None = None
    order: Literal["file", "highest", "lowest", "random"] = "file"
    seed: NonNegativeInt = 0

    def query(self, **changes: object) -> Json:
        """Return the fields that are not defaults, with some changed."""
        return self.model_dump(exclude_defaults=True) | changes


class ListedRecord(NamedTuple):
    """A record on a page of a listing."""

    id: str
    language: str | None
    split: str | None  # None unless it is in the corpus
    rule: str | None  # why it was removed
    value: float  # of the listing's signal, or NaN
    passage: list[PassagePart]


class SourcePart:
    """Consecutive shards of one source.

    For a user who may not read the audit, its rows are those of the corpus, and have no signals.
    """

    def __init__(self, outputs: RunOutputs, audit: SourceAudit, shards: range) -> None:
        self.audit = audit
        corpus = corpus_shards(outputs.stages["dedup"]) if "dedup" in outputs.stages else []
        numbers = [n for n, shard in enumerate(corpus) if shard.source == audit.source]
        self._paths = {n: corpus[n].path for n in numbers[shards.start : shards.stop]}
        kept = outputs.shards["dedup"][audit.source][shards.start : shards.stop]
        self._corpus_starts = np.cumsum([0, *(shard.facts["documents"] for shard in kept)])

    @cached_property
    def kept(self) -> Mask:
        if not len(self.audit):
            return np.ones(self._corpus_starts[-1], bool)
        return np.asarray(self.audit.labels("reason").is_null())

    @cached_property
    def signals(self) -> list[str]:
        """The names of the signals that the audit has."""
        return [name for name in builtin_table("rules")["signals"] if name in self.audit.columns]

    def labels(self, column: str) -> dict[str, int]:
        """Count the records of each `language` or `reason`, the commonest first."""
        labels = self.audit.labels(column)
        counts = np.bincount(labels.indices.drop_null().to_numpy()).tolist()
        pairs = zip(labels.dictionary.to_pylist(), counts, strict=False)
        return dict(sorted(pairs, key=lambda pair: -pair[1]))

    def matching(self, listing: Listing) -> Mask:
        """Return which records pass a listing's filters."""
        audit = self.audit
        if not len(audit):
            unfiltered = listing.query().keys() <= {"source", "part", "order", "seed"}
            if not unfiltered or listing.order not in ("file", "random"):
                raise QuartzError("Filters and signals need audit/, which only the owner can read.")
            return self.kept
        if listing.signal not in self.signals:
            hint = suggestion(listing.signal, self.signals)
            raise QuartzError(f"There is no signal '{listing.signal}'. {hint}")
        if listing.rule:
            matches = has_label(audit.labels("reason"), [listing.rule])
        else:
            matches = (self.kept == (listing.show == "kept")) | (listing.show == "all")
        if listing.language:
            matches &= has_label(audit.labels("language"), [listing.language])
        if listing.edit:
            matches &= audit.edited(listing.edit)
        with np.errstate(over="ignore"):  # A bound that is beyond a 32-bit float is infinite.
            if listing.low is not None:
                matches &= audit.signal(listing.signal) >= np.float32(listing.low)
            if listing.high is not None:
                matches &= audit.signal(listing.signal) <= np.float32(listing.high)
        return matches

    def select(self, listing: Listing) -> IntArray:
        """List the rows of a listing in its order. Those that lack its signal are sorted last."""
        rows = np.flatnonzero(self.matching(listing))
        if listing.order == "random":
            return np.random.default_rng(listing.seed).permutation(rows)
        if listing.order == "file":
            return rows
        values = self.audit.signal(listing.signal)[rows]
        return _sorted_rows(rows, -values if listing.order == "highest" else values)

    def by_corpus_shard(self, matches: Mask) -> dict[int, Mask]:
        """Split a mask of the records into a mask of each corpus shard's rows, by its number."""
        parts = np.split(matches[self.kept], self._corpus_starts[1:])
        return dict(zip(self._paths, parts, strict=False))

    def read(self, rows: IntArray, signal: str) -> list[ListedRecord]:
        """Read records in the order given: a kept one's prefix, or the offending passage."""
        audit = self.audit
        records = self._read_corpus(np.sort(rows[self.kept[rows]])) if self._paths else {}
        others = [row for row in rows.tolist() if row not in records]
        for row, record in zip(others, audit.records(others), strict=True):
            records[row] = record._asdict() | {"rule": audit.labels("reason")[row].as_py()}
        page = [records[row] for row in rows.tolist()]
        rules, languages = ([record.get(name) for record in page] for name in ("rule", "language"))
        passages = offending_passages(rules, [record["text"] for record in page], languages)
        values = audit.signal(signal)[rows].tolist() if len(audit) else [np.nan] * len(rows)
        return [
            ListedRecord(r["id"], r["language"], r.get("split"), r.get("rule"), value, passage)
            for r, value, passage in zip(page, values, passages, strict=True)
        ]

    @cached_property
    def _kept_rows(self) -> IntArray:
        return np.flatnonzero(self.kept)

    def _read_corpus(self, rows: IntArray) -> dict[int, Json]:
        """Read kept records, at ascending rows, as they are in the corpus."""
        paths = [*self._paths.values()]

        def read_shard(task: tuple[int, IntArray]) -> list[pa.Table]:
            return [*read_rows(paths[task[0]], task[1], ["id", "language", "split", "text"])]

        tasks = partition_rows(np.searchsorted(self._kept_rows, rows), self._corpus_starts)
        with ThreadPoolExecutor(_THREADS) as pool:
            tables = [table for tables in pool.map(read_shard, tasks) for table in tables]
        records = (record for table in tables for record in table.to_pylist())
        return dict(zip(rows.tolist(), records, strict=True))


class RecordBrowser:
    """Opens the parts of a run's sources, and keeps the latest ones and their latest listings."""

    def __init__(self, outputs: RunOutputs, evidence: RunEvidence) -> None:
        self._outputs, self._evidence = outputs, evidence
        self.part = lru_cache(2)(self._open_part)
        self.rows = lru_cache(2)(self._select)

    def part_shards(self, source: str) -> Sequence[range]:
        """Split a source's shards, by their numbers within it, into parts."""
        self._outputs.check_sources(source)
        shards = range(len(self._outputs.shards["clean"][source]))
        size = max(len(shards) * PART_RECORDS // self._outputs.clean_sources[source]["records"], 1)
        return [shards[first : first + size] for first in shards[::size]]

    def listing_of(self, source: str, shard: int) -> Listing:
        """Return the listing of all records in the part that has one of the run's shards."""
        shard -= [s.facts["source"] for s in self._outputs.stages["clean"].parts].index(source)
        return Listing(source=source, part=shard // len(self.part_shards(source)[0]), show="all")

    def neighbours(self, listing: Listing, record: str) -> tuple[int, list[str | None]] | None:
        """Return a record's position in a listing, and the ids before and after it."""
        audit, rows = self.part(listing.source, listing.part).audit, self.rows(listing)
        if (row := audit.row_of(record)) is None or not len(found := np.flatnonzero(rows == row)):
            return None
        at = int(found[0])
        return at, [
            audit.ids[rows[n]].as_py() if 0 <= n < len(rows) else None for n in (at - 1, at + 1)
        ]

    def _open_part(self, source: str, number: int) -> SourcePart:
        if number >= len(parts := self.part_shards(source)):
            raise QuartzError(f"The source '{source}' has no part {number}.")
        audit = self._evidence.audit(source)  # whose columns the pages of rules have loaded
        if parts[1:] or audit.weight != 1:
            audit = SourceAudit(self._outputs, source, parts[number])
        return SourcePart(self._outputs, audit, parts[number])

    def _select(self, listing: Listing) -> IntArray:
        return self.part(listing.source, listing.part).select(listing)


def _sorted_rows(rows: IntArray, values: NDArray[np.float32]) -> IntArray:
    """Sort rows by value and then by number, as one integer: several times faster than argsort."""
    bits = np.where(np.isnan(values), np.float32("inf"), values).view(np.int32).astype(np.int64)
    ordered = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # A float is a sign and a magnitude.
    return np.sort(ordered << 32 | rows) & 0xFFFFFFFF
