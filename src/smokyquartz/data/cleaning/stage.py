"""The clean stage: build its cache key, train the scorer if there is one, and clean each shard.

Each shard is a cached task that writes Parquet files of kept, removed and audit rows.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Final, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.core.recipe import Recipe, Source
from smokyquartz.core.recipe.data import CLEANING_FORMAT, SourceCleaningConfig
from smokyquartz.core.schema import (
    AUDIT_FILE,
    CLEAN_REMOVED_FILE,
    CLEANED,
    CLEANED_FILE,
    REMOVED,
    parquet_writer,
)
from smokyquartz.core.store.artifacts import CleanArtifact, CleanShardArtifact, StageOutput
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.core.store.erasures import erased_digests
from smokyquartz.core.store.facts import (
    CleanCounts,
    CleanFacts,
    CleanShardFacts,
    CleanSourceFacts,
    Json,
)
from smokyquartz.core.store.files import digest_json, link_or_copy
from smokyquartz.core.store.stage import Cutter, ShardPiece, ShardTask, Stage, StageContext
from smokyquartz.core.text.kernel import view_strings
from smokyquartz.data.cleaning.cleaner import Cleaner, CleanResult, audit_schema
from smokyquartz.data.cleaning.erased import clean_without_erased
from smokyquartz.data.cleaning.policy import RULE_FORMAT, CleaningPolicy, resolve_policy
from smokyquartz.data.cleaning.scoring import (
    SCORER_METHOD_INPUT,
    find_or_make_scorer,
    refuse_unscored,
    scorer_key,
)
from smokyquartz.data.cleaning.url_filter import require_urls, sum_blocked
from smokyquartz.data.quality.scorer import (
    RANKED_COLUMNS,
    SCORER_FILES,
    SCORER_FOLDER,
    build_ranking,
    load_scorer,
)
from smokyquartz.data.readers.accounting import SkippedFile, read_skipped, write_skipped
from smokyquartz.data.readers.kinds import InferredKinds, planned_kinds
from smokyquartz.data.readers.objects import stream_objects
from smokyquartz.data.readers.shards import (
    SourcePlan,
    SourceShard,
    cut_shard,
    plan_source,
    read_shard,
    skipped_input_name,
)

VERSION = 4

_SHARD_SKIPPED = "reading"  # keeps a shard's list out of the public folder, which has the whole
_BATCH_BYTES = 8 * 2**20
_LINE_BYTES = 32  # added for each line, since measuring short lines takes far more memory
_SUMMED_COUNTS: Final = ("records", "bytes", "kept", "kept_bytes", "kept_scored")


class StoredCleaning(NamedTuple):
    """The parts of an earlier clean artifact to reuse without reading their raw files."""

    artifact: CleanArtifact
    sources: Collection[str]
    scorer: bool  # whether its scorer is reused too


class _CleanShardArgs(NamedTuple):
    """What a worker needs to clean one shard."""

    shard: SourceShard
    cleaner: Cleaner
    erased: frozenset[str]  # digests of texts; in no key, or an erasure would force a retraining
    kinds: InferredKinds


def clean_stage(
    recipe: Recipe, digests: DigestCache, stored: StoredCleaning | None = None
) -> Stage[CleanFacts, CleanShardFacts]:
    """Plan the clean stage. The sources and the scorer that `stored` names are reused from it."""
    plans, settings, inputs = {}, {}, dict[str, str]()
    for name, source in recipe.sources.items():
        if stored and name in stored.sources:
            stored_key = stored.artifact.cache_key
            settings[name] = stored_key.settings["sources"][name]
            inputs |= source_inputs(stored_key, name)
            if stored_key.version != VERSION:
                inputs.setdefault(_version_input(name), str(stored_key.version))
        else:
            plans[name], settings[name], planned_inputs = plan_cleaning(
                name, source, recipe.folder, digests
            )
            inputs |= planned_inputs
    key_settings: Json = {"sources": settings, "order": list(settings)}
    scoring_key = None
    if stored and stored.scorer:
        key_settings = stored.artifact.cache_key.settings | key_settings
        inputs = inputs | scorer_inputs(stored.artifact.cache_key)
    elif recipe.quality:
        scoring_key = scorer_key(recipe, recipe.quality, digests)
        key_settings, inputs = key_settings | scoring_key.settings, inputs | scoring_key.inputs
    key = CacheKey("clean", VERSION, key_settings, inputs)
    return Stage(key, partial(_run, recipe, digests, plans, scoring_key, stored))


def plan_cleaning(
    name: str, source: Source, folder: Path, digests: DigestCache
) -> tuple[SourcePlan, Json, dict[str, str]]:
    """Return a source's shards, and the settings and inputs that it adds to the stage's key."""
    cleaner, plan = Cleaner(name, source, folder), plan_source(name, source, folder, digests)
    return (
        plan,
        plan.settings | cleaner.settings,
        plan.inputs | plan.skipped_inputs | cleaner.inputs(digests),
    )


def source_inputs(key: CacheKey, name: str) -> dict[str, str]:
    """Return the inputs of the stage's key that belong to one source."""
    settings = key.settings["sources"][name]
    names = {f"the reading of {name}", f"the rule table of {name}", _version_input(name)}
    names.add(skipped_input_name(name))
    names |= {*SourceCleaningConfig.model_construct(**CLEANING_FORMAT.load(settings)).files}
    return {
        label: digest
        for label, digest in key.inputs.items()
        if label in names or label.startswith(f"{name}/")
    }


def scorer_inputs(key: CacheKey) -> dict[str, str]:
    """Return the inputs of the stage's key that belong to the scorer."""
    names = {
        SCORER_METHOD_INPUT,
        *(f"quality.{setting}" for setting in ("path", "good", "raw", "labelled")),
    }
    return {name: digest for name, digest in key.inputs.items() if name in names}


def clean_shard(args: _CleanShardArgs, folder: Path) -> CleanShardFacts:
    """Clean one shard into `folder`, and return its statistics. This runs on a worker."""
    shard, cleaner, erased, kinds = args
    # The thresholds go in the Parquet metadata, so that a copy of an audit file explains itself.
    rules = _rules_by_kind(cleaner.policies)
    files = {
        CLEANED_FILE: CLEANED,
        CLEAN_REMOVED_FILE: REMOVED,
        AUDIT_FILE: audit_schema().with_metadata({"rules": json.dumps(rules)}),
    }
    notes: Json = {}
    skipped: list[SkippedFile] = []
    totals, blocked = _sum_stats([]), []
    with ExitStack() as stack:
        writers = [
            stack.enter_context(parquet_writer(folder / file, schema))
            for file, schema in files.items()
        ]
        for records in _coalesce_batches(map(kinds.relabel, read_shard(shard, notes, skipped))):
            result = clean_without_erased(cleaner, records, erased)
            for writer, batch in zip(writers, result, strict=True):
                if len(batch):
                    writer.write_batch(batch)
            totals = _sum_stats([totals, _batch_stats(records, result)])
            if counts := cleaner.count_blocked(records, result):
                blocked.append(counts)
    write_skipped(folder / _SHARD_SKIPPED, {shard.source: skipped})
    facts = cast(CleanShardFacts, {**totals, "source": shard.source, "reading": notes})
    if blocked:
        facts["blocking"] = sum_blocked(blocked)
    return facts


def load_kernels() -> None:
    """Clean one text, so that a worker has its modules and kernels before its first shard."""
    source = Source(path="text", kind="web")
    for records in stream_objects("text", source, ["A line of text. 一行文字。"]):
        Cleaner("text", source, Path()).clean(records)


def _cut_args(args: _CleanShardArgs) -> Iterator[ShardPiece[_CleanShardArgs]]:
    for shard, size, is_last, buffer in cut_shard(args.shard):
        yield ShardPiece(args._replace(shard=shard), size, is_last, buffer)


def _rules_by_kind(policies: Mapping[str, CleaningPolicy]) -> dict[str, list[Json]]:
    return {kind: [*map(RULE_FORMAT.dump, policy.rules)] for kind, policy in policies.items()}


def _version_input(name: str) -> str:
    return f"the version that cleaned {name}"


def _run(
    recipe: Recipe,
    digests: DigestCache,
    plans: dict[str, SourcePlan],
    scoring_key: CacheKey | None,
    stored: StoredCleaning | None,
    context: StageContext,
    folder: Path,
) -> StageOutput[CleanFacts, CleanShardFacts]:
    """Clean the planned sources on the workers, and add the shards that are reused."""
    scorer_artifact = (
        find_or_make_scorer(recipe, scoring_key, context.store) if scoring_key else None
    )
    scorer_artifact = stored.artifact if stored and stored.scorer else scorer_artifact
    scorer = load_scorer(scorer_artifact.folder / SCORER_FOLDER) if scorer_artifact else None

    erased = erased_digests(context.store)

    kinds = {name: planned_kinds(name, plan, digests) for name, plan in plans.items()}

    def shard_tasks(
        name: str, source: Source, first_pass: Sequence[CleanShardArtifact] = ()
    ) -> list[ShardTask[_CleanShardArgs]]:
        cleaner = Cleaner(name, source, recipe.folder)
        cleaner.prepare()
        inputs = cleaner.inputs(digests)
        if scorer_artifact and not source.score_field:
            cleaner.scorer = scorer
            inputs["the scorer"] = scorer_artifact.digest(f"{SCORER_FOLDER}/")
        if scored := [shard for shard in first_pass if shard.facts["source"] == name]:
            files = (shard.folder / AUDIT_FILE for shard in scored)
            cleaner.ranking = build_ranking(
                pq.read_table(file, columns=RANKED_COLUMNS) for file in files
            )
            inputs["the ranks"] = digest_json(cleaner.ranking.quantiles)
        tasks = []
        for shard in plans[name].shards:
            # A file's kind may come from other files, which the shard's identity does not cover.
            shard_kinds = kinds[name].of_files(file for file, _ in shard.splits)
            inferred = (
                {"the inferred kinds": digest_json(shard_kinds.by_file)}
                if shard_kinds.by_file
                else {}
            )
            settings = {"shard": shard.identity, **cleaner.settings}
            key = CacheKey("clean-part", VERSION, settings, inputs | inferred)
            args = _CleanShardArgs(shard, cleaner, erased, shard_kinds)
            cutter = Cutter(_cut_args, shard.max_workers) if shard.max_workers else None
            tasks.append(ShardTask(key, args, shard.size, cutter))
        return tasks

    # `top_share` needs the scores of the whole source, so a source that sets it is cleaned twice.
    sources = {name: recipe.sources[name] for name in plans}
    unranked = {
        name: source.without_rule("top_share")
        for name, source in sources.items()
        if source.sets_rule("top_share")
    }
    first_pass = context.make_shards(
        clean_shard,
        [task for name in unranked for task in shard_tasks(name, unranked[name])],
        "score",
    )
    tasks = [
        task for name, source in sources.items() for task in shard_tasks(name, source, first_pass)
    ]
    shards = context.make_shards(clean_shard, tasks, "clean")
    by_source = {name: _source_stats(name, plan, shards) for name, plan in plans.items()}
    for name, totals in by_source.items():
        totals["reading"] = kinds[name].annotate(totals["reading"])
        policies = {kind: resolve_policy(sources[name], kind) for kind in totals["kinds"]}
        totals["rules"] = _rules_by_kind(policies)
    if stored:
        shards += [
            shard for shard in stored.artifact.parts if shard.facts["source"] in stored.sources
        ]
        by_source |= {name: stored.artifact.facts["sources"][name] for name in stored.sources}
        order = {name: number for number, name in enumerate(recipe.sources)}
        shards.sort(key=lambda shard: order[shard.facts["source"]])

    write_skipped(
        folder, {name: _skipped_files(name, plans, shards, stored) for name in recipe.sources}
    )
    facts: CleanFacts = {"sources": {name: by_source[name] for name in recipe.sources}}
    for name, totals in facts["sources"].items():
        if totals["kept"] and not totals["kept_scored"] and "low_score" not in totals["removed"]:
            refuse_unscored(name, recipe.sources[name])
    if scorer_artifact and scorer:
        facts["quality"] = scorer.facts
        for file in SCORER_FILES:
            link_or_copy(
                scorer_artifact.folder / SCORER_FOLDER / file, folder / SCORER_FOLDER / file
            )
    return StageOutput(facts, shards)


def _skipped_files(
    name: str,
    plans: dict[str, SourcePlan],
    shards: Sequence[CleanShardArtifact],
    stored: StoredCleaning | None,
) -> Iterator[SkippedFile]:
    """Yield the files that a source's listing skipped, and then those that its readers did."""
    if stored and name not in plans:
        yield from read_skipped(stored.artifact.folder, name)
        return
    yield from plans[name].skipped
    for shard in shards:
        if shard.facts["source"] == name:
            yield from read_skipped(shard.folder / _SHARD_SKIPPED, name)


def _source_stats(
    name: str, plan: SourcePlan, shards: Sequence[CleanShardArtifact]
) -> CleanSourceFacts:
    """Add up one source's shards, and summarize what the reader noted about them."""
    shard_facts = [shard.facts for shard in shards if shard.facts["source"] == name]
    reading = plan.summarize([shard["reading"] for shard in shard_facts])
    totals = _sum_stats(shard_facts)
    kind = max(totals["kinds"], key=totals["kinds"].__getitem__, default="web")
    facts = cast(CleanSourceFacts, {**totals, "kind": kind, "reading": reading})
    if blocked := [shard["blocking"] for shard in shard_facts if "blocking" in shard]:
        facts["blocking"] = sum_blocked(blocked)
        require_urls(name, facts["blocking"])
    return facts


def _coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Merge small consecutive batches, since cleaning and writing one takes at least about 8 ms."""
    pending, size = list[pa.RecordBatch](), 0
    for batch in batches:
        lines = np.count_nonzero(view_strings(batch["text"]).data == ord("\n")) + len(batch)
        cost = batch.nbytes + _LINE_BYTES * lines
        if pending and size + cost > _BATCH_BYTES:
            yield pa.concat_batches(pending)
            pending, size = [], 0
        if cost > _BATCH_BYTES:
            yield batch
        else:
            pending.append(batch)
            size += cost
    if pending:
        yield pa.concat_batches(pending)


def _batch_stats(records: pa.RecordBatch, result: CleanResult) -> CleanCounts:
    """Count a batch's records and bytes, by removal rule and by edit.

    All bytes of a removed record count against its rule, so only kept records' edits are counted.
    """
    sizes, rules = pc.binary_length(records["text"]), result.audit["rule"]
    edits = result.audit["edits"].filter(rules.is_null()).flatten()
    cut = pc.subtract(pc.binary_length(edits.field("old")), pc.binary_length(edits.field("new")))
    return {
        "records": len(records),
        "bytes": pc.sum(sizes, min_count=0).as_py(),
        "kept": len(result.kept),
        "kept_bytes": pc.sum(pc.binary_length(result.kept["text"]), min_count=0).as_py(),
        "kept_scored": pc.count(result.audit["score"].filter(rules.is_null())).as_py(),
        "kinds": {
            kind: counts["bytes"] for kind, counts in _count_by_name(records["kind"], sizes).items()
        },
        "removed": _count_by_name(rules, sizes),
        "edits": _count_by_name(edits.field("name"), cut, "edits"),
    }


def _count_by_name(
    names: pa.Array, sizes: pa.Array, unit: str = "documents"
) -> dict[str, dict[str, int]]:
    """Return the number of rows, under the key `unit`, and their bytes for each non-null name."""
    table = pa.table({"name": names, "size": sizes}).drop_null()
    groups = table.group_by("name", use_threads=False).aggregate(
        [("size", "count"), ("size", "sum")]
    )
    return {
        group["name"]: {unit: group["size_count"], "bytes": group["size_sum"]}
        for group in groups.to_pylist()
    }


def _sum_stats(all_stats: Iterable[CleanCounts]) -> CleanCounts:
    totals = CleanCounts(
        records=0, bytes=0, kept=0, kept_bytes=0, kept_scored=0, kinds={}, removed={}, edits={}
    )
    for stats in all_stats:
        for name in _SUMMED_COUNTS:
            totals[name] += stats[name]
        _add_to(totals["kinds"], stats["kinds"])
        for section in ("removed", "edits"):
            for name, counts in stats[section].items():
                _add_to(totals[section].setdefault(name, {}), counts)
    return totals


def _add_to(totals: dict[str, int], counts: dict[str, int]) -> None:
    for name, count in counts.items():
        totals[name] = totals.get(name, 0) + count
