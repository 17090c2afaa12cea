"""Count and page through the records that each rule removed, without scanning the run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.core.amounts import format_value
from smokyquartz.core.schema import AUDIT_FILE, CLEAN_REMOVED_FILE, CLEANED_FILE, DEDUP_REMOVED_FILE
from smokyquartz.core.store.artifacts import Artifact
from smokyquartz.core.store.tables import read_rows_by_id
from smokyquartz.data.cleaning.redaction import public_rule
from smokyquartz.lineage.results import PassagePart
from smokyquartz.reporting.meanings import describe_language
from smokyquartz.reporting.offending_passages import offending_passages
from smokyquartz.reporting.outputs import RunOutputs, readable_audit

MAX_RULES = 100  # A user's function can give a new reason for every record.


class _RemovedRow(TypedDict):
    id: str
    rule: str
    value: float | None
    duplicate_of: str | None


class RuleRemovals(NamedTuple):
    """The totals of what one rule removed."""

    by_source: Counter[str]  # the number of records
    text_bytes: int

    @property
    def sources(self) -> list[str]:
        """The sources, starting with the one that lost the most records."""
        return [source for source, _ in self.by_source.most_common()]


@dataclass(frozen=True)
class RemovedRecord:
    """An excerpt of a removed record, with the reason for its removal."""

    id: str
    reason: str  # what the rule measured, or which copy was kept
    passage: list[PassagePart]  # the offending one; empty if the text is absent or unreadable

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.passage)


def removed_by_rule(outputs: RunOutputs, *, public: bool = True) -> dict[str, RuleRemovals]:
    """Total the removals of cleaning and dedup by rule, in descending order of records.

    If the result is `public`, all the reasons that users' rules gave are counted as one.
    """
    records, sizes = defaultdict[str, Counter[str]](Counter), Counter[str]()
    for source, account in outputs.accounts.items():
        hide = public and outputs.functions(source)
        for loss in account.losses:
            if loss.records:
                rule = public_rule(loss.reason) if hide else loss.reason
                records[rule][source] += loss.records
                sizes[rule] += loss.bytes
    order = sorted(records, key=lambda rule: -records[rule].total())
    return {rule: RuleRemovals(records[rule], sizes[rule]) for rule in order}


def read_removals(
    outputs: RunOutputs, rule: str, sources: Iterable[str], start: int, count: int
) -> list[RemovedRecord]:
    """Read up to `count` of a rule's removed records, skipping the first `start` of them.

    Each shard's facts say how many it has, so only the shards that are needed are opened.
    """
    records: list[RemovedRecord] = []
    for shard, removed_file, text_shard, text_file in _removal_files(outputs, sources):
        in_shard = shard.facts["removed"].get(rule, {"documents": 0})["documents"]
        if start < in_shard:
            rows = islice(
                _removed_rows(shard.folder / removed_file, rule),
                start,
                start + count - len(records),
            )
            reasons = {row["id"]: _describe_removal(row) for row in rows}
            if text_file == AUDIT_FILE and not readable_audit(text_shard):
                records += [RemovedRecord(id, reason, []) for id, reason in reasons.items()]
            else:
                records += _read_excerpts(text_shard.folder / text_file, rule, reasons)
        if len(records) == count:
            break
        start = max(start - in_shard, 0)
    return records


def _removal_files(
    outputs: RunOutputs, sources: Iterable[str]
) -> Iterator[tuple[Artifact[Any], str, Artifact, str]]:
    """Yield each shard and its `removed/` file, with the shard and file that hold the texts."""
    for source in sources:
        cleaned = outputs.shards["clean"][source]
        for shard in cleaned:
            yield shard, CLEAN_REMOVED_FILE, shard, AUDIT_FILE
        for shard, origin in zip(outputs.shards["dedup"][source], cleaned, strict=False):
            yield shard, DEDUP_REMOVED_FILE, origin, CLEANED_FILE


def _removed_rows(path: Path, rule: str) -> Iterator[_RemovedRow]:
    with pq.ParquetFile(path) as file:
        for batch in file.iter_batches(4096, columns=["id", "rule", "value", "duplicate_of"]):
            yield from batch.filter(pc.equal(batch["rule"], rule)).to_pylist()


def _describe_removal(row: _RemovedRow) -> str:
    value = "" if row["value"] is None else f" at {format_value(row['value'])}"
    copy = f", matching {row['duplicate_of']}" if row["duplicate_of"] else ""
    return f"{row['rule']}{value}{copy}"


def _read_excerpts(path: Path, rule: str, reasons: dict[str, str]) -> Iterator[RemovedRecord]:
    """Read the records whose ids are the keys of `reasons`."""
    for records in read_rows_by_id(path, reasons, ["id", "text", "language"]):
        ids, texts, languages = records.to_pydict().values()
        passages = offending_passages([rule] * len(ids), [text or "" for text in texts], languages)
        for id, language, passage in zip(ids, languages, passages, strict=True):
            reason = f"language: {describe_language(language)}" if rule == "language" else None
            yield RemovedRecord(id, reason or reasons[id], passage)
