"""`quartz copy`: select the artifacts that a working run needs, and write them redacted.

The selection is a list of what to keep, so a kind of artifact that it does not know stays behind.
Each file is redacted on its way, and its private form never reaches the destination.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.core import progress
from smokyquartz.core.corpus import corpus_shards
from smokyquartz.core.schema import AUDIT_FILE, CLEANED_FILE, DEDUP_REMOVED_FILE
from smokyquartz.core.store.artifacts import Artifact, Store, write_manifest
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.erasures import read_erasures, write_erasures
from smokyquartz.core.store.facts import FileInfo, Json
from smokyquartz.core.store.files import read_json, write_json
from smokyquartz.core.store.permissions import PRIVATE_PREFIXES, make_private
from smokyquartz.core.store.record import RunRecord
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.tables import read_row_groups, read_table, write_table
from smokyquartz.data.cleaning.pii import mask_strings
from smokyquartz.data.cleaning.redaction import mask_name, mask_names, public_rule
from smokyquartz.data.dedup.inputs import CLEANED_TEXT, HASHES_STEP
from smokyquartz.lineage.index.segment import map_segment, write_segment
from smokyquartz.lineage.index.stage import find_index
from smokyquartz.lineage.private_names import NameMasker
from smokyquartz.lineage.redaction import default_masks
from smokyquartz.lineage.rewrite import (
    CLEAN_SHARDS,
    CORPUS_SHARDS,
    INDEX_SEGMENTS,
    RESULT_TEXT_COLUMNS,
    blank_columns,
    describe_redacted,
    has_id,
    removed_row_tables,
    rewrite_parquet,
    with_column,
)
from smokyquartz.training.artifacts import find_checkpoints, find_finished_models

_NAME_COLUMNS = ("id", "file", "duplicate_of")
_VERBATIM_KINDS = ("phases", "train", "encode", "encode-part")  # they hold no name and no text


def select_artifacts(run: Run, checkpoints: bool) -> list[Artifact[Any, Any]]:
    """List the present stages, models and findings, each after its parts.

    The report is left out, since it quotes removed text and must be written again.
    """
    roots: list[Artifact[Any, Any]] = [
        run.artifact(stage) for stage in run.record["current"] if stage != "report"
    ]
    if "dedup" in run.record["current"]:  # `trace` may have built the index
        roots += filter(None, [find_index(run.store, run.artifact("dedup"))])
    for phase, key in run.last_phases.items():
        if not any(root.cache_key.name == "train" for root in roots):
            roots += find_finished_models(run.store, key)
        if checkpoints:
            roots += find_checkpoints(run.store, run.record["trainings"][-1]["keys"][phase])
    roots += run.store.find_all("findings")
    # The parts of `evaluate` are only a cache of prompts and outputs.
    roots = [replace(a, parts=()) if a.cache_key.name == "evaluate" else a for a in roots]
    return [*{a.address: a for root in roots for a in _with_parts(root)}.values()]


def personal_names(run: Run) -> list[str]:
    """List the names of sources, groups and phases that hold personal data.

    They seed the order of the batches or are in the models' keys, so a copy cannot mask them.
    """
    recipe = run.record["recipe"]
    names = [*recipe["sources"], *(source.get("group") for source in recipe["sources"].values())]
    names += [phase.get("name") for phase in recipe.get("phases", ())]
    return [name for name in dict.fromkeys(names) if name and mask_name(name) != name]


def count_unmasked(run: Run) -> dict[str, int]:
    """Count, by source, the corpus's documents with personal data that cleaning did not mask."""
    cleaned, counts = run.artifact("clean"), Counter[str]()
    unmasked = {
        name
        for name, source in cleaned.facts["sources"].items()
        if cleaned.cache_key.settings["sources"][name].get("mask") is False
        or "verbatim" in source["kinds"]
    }
    for shard in corpus_shards(run.artifact("dedup")):
        for table in shard.read(["text", "language"]) if shard.source in unmasked else ():
            for language in table["language"].unique().drop_null().to_pylist():
                texts = table["text"].filter(pc.equal(table["language"], language)).combine_chunks()
                changed = pc.not_equal(texts, mask_strings(texts, default_masks(language)))
                counts[shard.source] += pc.sum(changed, min_count=0).as_py()
    return dict(+counts)


@dataclass
class RunCopier:
    """Writes artifacts of `run` into another store. With `audit`, no text or name is redacted."""

    run: Run
    store: Store
    audit: bool

    def __post_init__(self) -> None:
        self._masker = NameMasker(personal_names(self.run))
        self._sources: Json = self.run.artifact("clean").cache_key.settings["sources"]
        self._keys: dict[str, CacheKey] = {}  # the key in the copy, by the address in the run
        # The files that list what dedup removed from each cleaned shard, by the shard's digest.
        self._removed = {
            part.cache_key.inputs[CLEANED_TEXT]: part.folder / DEDUP_REMOVED_FILE
            for part in self.run.artifact("dedup").parts_with(DEDUP_REMOVED_FILE)
        }

    def write(self, artifacts: Sequence[Artifact[Any, Any]]) -> None:
        """Write the artifacts, which must come after their parts, and the log of erasures."""
        sizes = [sum(file["size"] for file in a.files.values()) for a in artifacts]
        with progress.track("copy", sum(sizes)) as bar:
            for artifact, size in zip(artifacts, sizes, strict=True):
                self._write_artifact(artifact)
                bar.update(bar.done + size)
        if erasures := read_erasures(self.run.store):
            write_erasures(self.store, [erasure | {"records": {}} for erasure in erasures])

    def record(self) -> RunRecord:
        """Return the copy's `run.json`: the present stages and the last training, with no paths."""
        record = self.run.record

        def copied(stages: Json) -> Json:
            # An unfinished training has a key and no artifact.
            keys = {name: CacheKey(**key) for name, key in stages.items()}
            return {
                name: self._keys.get(key.address, key).to_json()
                if key.address in self._keys or name == "train"
                else self._masker.cache_key(key).to_json()
                for name, key in keys.items()
                if name != "report"
            }

        stages = copied({name: record["stages"][name] for name in record["current"]})
        fields: RunRecord = {
            "format": record["format"],
            "stages": stages,
            "current": [*stages],
            "published": {},
            "trainings": [
                training
                | {"stages": copied(training["stages"])}
                | {"training": self._masker.json(training["training"])}
                for training in record["trainings"][-1:]
                if training["phases"]
            ],
            "recipe": self._recipe(record["recipe"]),
        }
        if "locations" in record:
            fields["locations"] = record["locations"]
        if "training" in record:
            fields["training"] = self._masker.json(record["training"])
            fields["groups"] = record["groups"]
        if "exclusions" in record:
            fields["exclusions"] = record["exclusions"]
        if "starting_models" in record:
            fields["starting_models"] = self._masker.json(record["starting_models"])
        return fields

    def _recipe(self, recipe: Json) -> Json:
        """Drop blocked URLs and mask the sources' paths, unless all is to be copied."""
        if self.audit:
            return recipe
        sources = {
            name: {
                key: json.loads(mask_name(json.dumps(value, ensure_ascii=False)))
                if key == "path"  # as JSON, since that is how a build compares it with its recipe
                else value
                for key, value in source.items()
                if key != "block_urls"
            }
            for name, source in recipe["sources"].items()
        }
        return recipe | {"sources": sources}

    def _write_artifact(self, artifact: Artifact[Any, Any]) -> None:
        key, facts = artifact.cache_key, artifact.facts
        is_verbatim = self.audit or key.name.partition("/")[0] in _VERBATIM_KINDS
        if not is_verbatim:
            key, facts = self._masker.cache_key(key), self._facts(artifact)
        self._keys[artifact.address] = key
        (folder := self.store.folder(key)).mkdir(parents=True)
        files: dict[str, FileInfo] = {}
        for name, file in artifact.files.items():
            (target := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if not is_verbatim and self._redact_file(artifact, name, target):
                files[name] = describe_redacted(target, file)
                continue
            shutil.copyfile(artifact.folder / name, target)
            os.utime(target, ns=(file["modified"], file["modified"]))
            files[name] = file
            if name.startswith(PRIVATE_PREFIXES):
                make_private(target)
        if key.name == HASHES_STEP and not is_verbatim:
            removed = self._dedup_removed(artifact.cache_key.inputs[CLEANED_TEXT])
            for name, table in removed_row_tables(artifact, removed).items():
                write_table(folder / name, self._mask_names(table))
                files[name] = describe_redacted(folder / name, files.get(name))
        parts = [self._keys[part.address].address for part in artifact.parts]
        write_manifest(folder, key, files, facts, parts)

    def _facts(self, artifact: Artifact[Any, Any]) -> Json:
        key, facts = artifact.cache_key, self._masker.json(artifact.facts)
        if key.name == CLEAN_SHARDS:
            facts = _hide_reasons(facts, key.settings) | {"redacted": True}
        elif key.name == "clean":
            for name, source in facts["sources"].items():
                facts["sources"][name] = _hide_reasons(source, key.settings["sources"][name])
        return dict(facts)

    def _redact_file(self, artifact: Artifact[Any, Any], name: str, target: Path) -> bool:
        """Write a file's redacted form. Returns False if it needs none."""
        source, kind = artifact.folder / name, artifact.cache_key.name
        if name.startswith(("tokenizer/", "quality/")):
            return False
        if source.suffix == ".parquet":
            removed = self._dedup_removed(artifact.digest(name)) if name == CLEANED_FILE else []
            ids = [record for table in removed for record in table["id"].to_pylist()]
            rewrite_parquet(source, target, partial(self._redact_rows, artifact, name, ids))
        elif kind == INDEX_SEGMENTS:
            segment = map_segment(source)
            labels = {field.name: segment.labels.field(field.name) for field in segment.labels.type}
            files = self._masker.column(labels["file"].dictionary)
            labels["file"] = pa.DictionaryArray.from_arrays(labels["file"].indices, files)
            masked = pa.StructArray.from_arrays([*labels.values()], [*labels])
            write_segment(replace(segment, labels=masked), target)
        elif source.suffix == ".arrow":
            write_table(target, self._mask_names(read_table(source)))
        elif source.suffix == ".json":
            write_json(target, self._masker.json(read_json(source)))
        elif source.suffix == ".jsonl":
            rows = self._masker.json([*map(json.loads, source.read_bytes().splitlines())])
            target.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            return False
        return True

    def _redact_rows(
        self, artifact: Artifact[Any, Any], name: str, removed_ids: list[str], table: pa.Table
    ) -> pa.Table:
        if artifact.cache_key.name == "evaluate":
            return blank_columns(table, RESULT_TEXT_COLUMNS)
        table = blank_columns(table, ["meta"])
        if name == AUDIT_FILE:
            table = with_column(table, "edits", _names_only(table["edits"].combine_chunks()))
            table = blank_columns(table, ["text", "url"])
        elif "url" in table.column_names:
            table = blank_columns(table, ["text", "url"], has_id(table, removed_ids))
            if len(urls := table["url"].unique().drop_null()):
                masked = pa.array(mask_names(urls.to_pylist()), pa.string())
                table = with_column(table, "url", masked.take(pc.index_in(table["url"], urls)))
        settings = artifact.cache_key.settings
        if artifact.cache_key.name == CORPUS_SHARDS:  # its audit has the reasons of cleaning
            settings = self._sources[settings["source"]]
        if "rule" in table.column_names and settings.get("functions"):
            rules = [rule and public_rule(rule) for rule in table["rule"].to_pylist()]
            table = with_column(table, "rule", pa.array(rules, pa.string()))
        return self._mask_names(table)

    def _mask_names(self, table: pa.Table) -> pa.Table:
        for name in filter(table.column_names.__contains__, _NAME_COLUMNS):
            table = with_column(table, name, self._masker.column(table[name]))
        return table

    def _dedup_removed(self, cleaned_digest: str) -> list[pa.Table]:
        return [*read_row_groups(self._removed[cleaned_digest])]


def _with_parts(artifact: Artifact[Any, Any]) -> Iterator[Artifact[Any, Any]]:
    for part in artifact.parts:
        yield from _with_parts(part)
    yield artifact


def _names_only(edits: pa.ListArray) -> pa.ListArray:
    """Reduce each edit to its name. Undoing such edits changes nothing."""
    names = edits.flatten().field("name")
    zeros, blank = pa.repeat(pa.scalar(0, pa.int32()), len(names)), pa.repeat("", len(names))
    values = pa.StructArray.from_arrays([names, zeros, blank, blank], ["name", "at", "old", "new"])
    return pa.ListArray.from_arrays(pc.subtract(edits.offsets, edits.offsets[0]), values)


def _hide_reasons(facts: Json, settings: Json) -> Json:
    """Count the removals by a user's rules as one, since their reasons may be made of the text."""
    if not settings.get("functions"):
        return facts
    removed: dict[str, Counter[str]] = {}
    for rule, counts in facts["removed"].items():
        removed.setdefault(public_rule(rule), Counter()).update(counts)
    return facts | {"removed": {rule: dict(counts) for rule, counts in removed.items()}}
