"""`quartz why`: tell what became of a record.

All is read from the run's own tables, so the raw files need not be there.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.core.corpus import corpus_shards
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.schema import AUDIT_FILE, CLEANED_FILE, TRAIN
from smokyquartz.core.store.artifacts import (
    Artifact,
    CleanArtifact,
    CleanShardArtifact,
    CorpusArtifact,
)
from smokyquartz.core.store.erasures import ERASED_RULE, ErasureRecord
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.tables import read_rows_by_id
from smokyquartz.data.cleaning.pii import mask_json, mask_strings
from smokyquartz.data.cleaning.policy import MOSTLY_CHINESE, RULE_FORMAT, ThresholdRule
from smokyquartz.lineage.exposure import Exposure, TrainingDocument
from smokyquartz.lineage.lookup import RecordLocation, parse_record_id
from smokyquartz.lineage.redaction import Excerpt, default_masks, redact_excerpts, replay_edits
from smokyquartz.lineage.results import (
    EditInContext,
    PassageTrace,
    RecordTrace,
    RuleCheck,
    TrainingStep,
)


def trace_record(
    records: Sequence[RecordLocation],
    cleaned: CleanArtifact,
    corpus: CorpusArtifact,
    exposure: Exposure | None,
    erasures: Sequence[ErasureRecord],
    raw: bool,
) -> RecordTrace:
    """Tell what became of the first of the records. The others are listed as sharing its URL."""
    number, record = records[0]
    clean_shard, dedup_shard = (
        cleaned.parts_with(CLEANED_FILE)[number],
        corpus.parts_with("corpus/")[number],
    )
    shard = corpus_shards(corpus)[number]
    # A shard from which dedup cut boilerplate has an audit of its own, with those edits too.
    audited = dedup_shard if AUDIT_FILE in dedup_shard.files else clean_shard
    audit = _read_row(audited.folder / AUDIT_FILE, record) or {}
    kept = _read_row(shard.path, record) or {}
    removal = {} if kept else _read_removal([clean_shard, dedup_shard], record)
    latest_row = kept or _read_row(clean_shard.folder / CLEANED_FILE, record) or audit
    text, url, meta = (
        latest_row[name] if audit[name] is None else audit[name] for name in ("text", "url", "meta")
    )
    if not raw:
        masks = default_masks(audit["language"])
        url = mask_strings(pa.array([url], pa.string()), masks)[0].as_py()
        meta = mask_json(pa.array([meta], pa.string()), masks)[0].as_py()
    left_out = _left_out(clean_shard, record, removal.get("rule"), erasures)
    edits = [] if left_out else audit["edits"]
    history = replay_edits(text, edits, audit["language"], redact=not raw)
    if left_out:
        history.changes.extend(EditInContext(e["name"], "", "", "", "") for e in audit["edits"])
    steps = record_steps(records[0], clean_shard, corpus, exposure, erasures)
    document = training_document(records[0], corpus) if exposure else None
    # The signals are stored as 32-bit floats, whose further digits are noise.
    signals = {name: float(f"{v:.7g}") for name, v in audit.items() if isinstance(v, float)}
    return RecordTrace(
        record,
        *parse_record_id(record),
        url=url,
        meta=json.loads(meta or "{}"),
        kind=audit["kind"],
        language=audit["language"],
        raw=history.raw,
        edits=history.changes,
        text=history.final,
        signals=signals,
        checks=list(_rule_checks(clean_shard.folder / AUDIT_FILE, audit, signals)),
        rule=removal.get("rule"),
        value=removal.get("value"),
        duplicate_of=removal.get("duplicate_of"),
        split=kept.get("split"),
        trained=bool(exposure and exposure.last_step),
        steps=steps,
        same_url=[other.id for other in records[1:]],
        left_out=left_out,
        erased=record in clean_shard.facts.get("erased", ()) or removal.get("rule") == ERASED_RULE,
        excluded=exposure.excluding_phases(document) if exposure and document else [],
    )


def record_steps(
    location: RecordLocation,
    clean_shard: CleanShardArtifact,
    corpus: CorpusArtifact,
    exposure: Exposure | None,
    erasures: Sequence[ErasureRecord],
) -> list[TrainingStep]:
    """List the steps that trained on a record. For an erased one, those before its erasure."""
    if not (exposure and exposure.last_step and (document := training_document(location, corpus))):
        return []
    steps = exposure.steps(document, exposure.last_step)
    number = clean_shard.facts.get("erased", {}).get(location.id, len(erasures))
    if number >= len(erasures):
        return steps
    trained = erasures[number]["steps"]
    return [s for s in steps if s.step <= trained.get(exposure.plan.key_at(s.phase, s.step), 0)]


def trace_passage(
    location: RecordLocation,
    start: int,
    end: int,
    corpus: CorpusArtifact,
    exposure: Exposure | None,
) -> PassageTrace:
    """Find the steps that trained on some characters of a record's text in `corpus/`."""
    if not (row := _read_row(corpus_shards(corpus)[location.shard].path, location.id)):
        raise QuartzError(f"{location.id} is not in the corpus.")
    text = row["text"]
    if not 0 <= start < end <= len(text):
        raise QuartzError(f"{location.id} has the characters 0 to {len(text):,}.")
    span = len(text[:start].encode()), len(text[:end].encode())
    encoded, steps = np.frombuffer(text.encode(), np.uint8), []
    if exposure and exposure.last_step and (document := training_document(location, corpus)):
        steps = exposure.steps(document._replace(text=encoded), exposure.last_step, span)
    ((_, passage, _),) = redact_excerpts([Excerpt(encoded, row["language"], *span)], 0)
    return PassageTrace(passage, steps)


def training_document(location: RecordLocation, corpus: CorpusArtifact) -> TrainingDocument | None:
    """Find a record in the training split, without its text."""
    number = pc.index(corpus_shards(corpus)[location.shard].ids(TRAIN), location.id).as_py()
    return TrainingDocument(location.shard, number, np.empty(0, np.uint8)) if number >= 0 else None


def _left_out(
    shard: CleanShardArtifact, record: str, rule: str | None, erasures: Sequence[ErasureRecord]
) -> str | None:
    """Say what `erase` or `copy` has taken from a record, if anything."""
    number = shard.facts.get("erased", {}).get(record)
    if number is not None or rule == ERASED_RULE:
        date = "" if number is None or not erasures[number:] else f" on {erasures[number]['date']}"
        return f"Its text, edits, URL and metadata were erased on request{date}."
    if not shard.facts.get("redacted"):
        return None
    lacks = "text, URL and metadata" if rule else "raw text, metadata and what its edits replaced"
    return f"This run is a copy, which leaves out the record's {lacks}."


def _read_row(file: Path, record: str) -> Json | None:
    """Read a record's row from a Parquet file, loading only the row group that holds it."""
    return next((table.to_pylist()[0] for table in read_rows_by_id(file, [record])), None)


def _read_removal(shards: Sequence[Artifact], record: str) -> Json:
    """Read a record's row in `removed/`, from the first of the shards that has one."""
    files = (Path(path) for shard in shards for _, path, _ in shard.named_files("removed/"))
    return next(filter(None, (_read_row(file, record) for file in files)))


def _rule_checks(file: Path, audit: Json, signals: dict[str, float]) -> Iterator[RuleCheck]:
    """Compare a record's signals with the rules' thresholds, as the audit file records them."""
    rules = json.loads(pq.read_schema(file).metadata[b"rules"]).get(audit["kind"], [])
    is_chinese = signals.get("han", 0) >= MOSTLY_CHINESE
    for rule in (ThresholdRule(**RULE_FORMAT.load(stored)) for stored in rules):
        limit = rule.chinese_limit if is_chinese else rule.limit
        failed = rule.name in audit["failed"]
        yield RuleCheck(rule.name, rule.signal, signals.get(rule.signal), rule.above, limit, failed)
    if "score" in signals and not any(rule["signal"] == "score" for rule in rules):
        # The record has a quality score, which no rule uses.
        yield RuleCheck("-", "score", signals["score"], False, None, False)
