"""The clean stage: each shard of each source becomes kept, removed and audit tables."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.cleaning.audit import Judged, audit_schema
from smokyquartz.cleaning.judge import Cleaner
from smokyquartz.recipe import Recipe
from smokyquartz.schema import CLEANED, REMOVED, parquet_writer
from smokyquartz.sources.shards import Shard, SourcePlan, plan_source, read_shard
from smokyquartz.store.entries import Output
from smokyquartz.store.files import Json
from smokyquartz.store.memo import Memo
from smokyquartz.store.spec import Spec
from smokyquartz.store.stage import Job, Stage, Workshop
from smokyquartz.text.kernel import view_texts

VERSION = 1
_BATCH_BYTES = 8 * 2**20
_LINE_BYTES = 32  # added for each line, since measuring short lines takes far more memory


class _Task(NamedTuple):
    shard: Shard
    cleaner: Cleaner


def clean_stage(recipe: Recipe, memo: Memo) -> Stage:
    plans, settings, inputs, jobs = {}, {}, dict[str, str](), []
    for name, source in recipe.sources.items():
        cleaner = Cleaner(name, source, recipe.folder)
        own_inputs = cleaner.inputs(memo)
        plans[name] = plan = plan_source(name, source, recipe.folder, memo)
        settings[name] = plan.settings | cleaner.settings
        inputs |= plan.inputs | own_inputs
        for shard in plan.shards:
            shard_settings = {"shard": shard.identity, **cleaner.settings}
            spec = Spec("clean-part", VERSION, shard_settings, own_inputs)
            jobs.append(Job(spec, _Task(shard, cleaner), shard.size))
    spec = Spec("clean", VERSION, {"sources": settings, "order": list(plans)}, inputs)
    return Stage(spec, partial(_run, plans, jobs))


def _run(
    plans: dict[str, SourcePlan], jobs: Sequence[Job[_Task]], workshop: Workshop, _: Path
) -> Output:
    for cleaner in {job.task.cleaner for job in jobs}:
        cleaner.prepare()
    parts = workshop.make_parts(_clean_shard, jobs, "clean")
    sources = {}
    for name, plan in plans.items():
        shards = [dict(part.facts) for part in parts if part.facts["source"] == name]
        reading = plan.review([shard.pop("reading") for shard in shards])
        totals = _add_up(shards)
        kind = max(totals["kinds"], key=totals["kinds"].get, default="web")
        sources[name] = totals | {"kind": kind, "reading": reading}
    return Output({"sources": sources}, parts)


def _clean_shard(task: _Task, folder: Path) -> Json:
    shard, cleaner = task
    # With its thresholds inside, a file of `audit/` explains its verdicts wherever it is copied.
    rules = {kind: [*map(asdict, policy.rules)] for kind, policy in cleaner.policies.items()}
    files = {
        "cleaned/part.parquet": CLEANED,
        "removed/clean.parquet": REMOVED,
        "audit/clean.parquet": audit_schema().with_metadata({"rules": json.dumps(rules)}),
    }
    notes: Json = {}
    totals = _add_up([])
    with ExitStack() as stack:
        writers = [stack.enter_context(parquet_writer(folder / f, s)) for f, s in files.items()]
        for records in _gathered(read_shard(shard, notes)):
            judged = cleaner.clean(records)
            for writer, batch in zip(writers, judged, strict=True):
                if len(batch):
                    writer.write_batch(batch)
            totals = _add_up([totals, _count(records, judged)])
    return totals | {"source": shard.source, "reading": notes}


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Neighbours joined, since judging and writing a batch takes some 8 ms however small it is."""
    held, size = list[pa.RecordBatch](), 0
    for batch in batches:
        lines = np.count_nonzero(view_texts(batch["text"]).data == ord("\n")) + len(batch)
        weight = batch.nbytes + _LINE_BYTES * lines
        if held and size + weight > _BATCH_BYTES:
            yield pa.concat_batches(held)
            held, size = [], 0
        if weight > _BATCH_BYTES:
            yield batch
        else:
            held.append(batch)
            size += weight
    if held:
        yield pa.concat_batches(held)


def _count(records: pa.RecordBatch, judged: Judged) -> Json:
    """A removed record's bytes all count against its rule, and a kept one's edits by name."""
    sizes, rules = pc.binary_length(records["text"]), judged.audit["rule"]
    edits = judged.audit["edits"].filter(rules.is_null()).flatten()
    cut = pc.subtract(pc.binary_length(edits.field("old")), pc.binary_length(edits.field("new")))
    return {
        "records": len(records),
        "bytes": pc.sum(sizes, min_count=0).as_py(),
        "kept": len(judged.kept),
        "kept_bytes": pc.sum(pc.binary_length(judged.kept["text"]), min_count=0).as_py(),
        "kinds": {kind: tally["bytes"] for kind, tally in _tally(records["kind"], sizes).items()},
        "removed": _tally(rules, sizes),
        "edits": _tally(edits.field("name"), cut, "edits"),
    }


def _tally(names: pa.Array, sizes: pa.Array, unit: str = "documents") -> Json:
    table = pa.table({"name": names, "size": sizes}).drop_null()
    groups = table.group_by("name", use_threads=False).aggregate(
        [("size", "count"), ("size", "sum")]
    )
    return {g["name"]: {unit: g["size_count"], "bytes": g["size_sum"]} for g in groups.to_pylist()}


def _add_up(counts: Iterable[Json]) -> Json:
    totals: Json = dict.fromkeys(["records", "bytes", "kept", "kept_bytes"], 0)
    totals |= {"kinds": Counter(), "removed": {}, "edits": {}}
    for count in counts:
        for name in ("records", "bytes", "kept", "kept_bytes"):
            totals[name] += count[name]
        totals["kinds"].update(count["kinds"])
        for part in ("removed", "edits"):
            for name, tally in count[part].items():
                totals[part].setdefault(name, Counter()).update(tally)
    return totals
