"""Find all that `quartz erase` must remove: the named records, their duplicates and their models.

The search covers every cleaned shard in the store, including those of earlier builds and ablations.
It follows equal raw texts, equal cleaned texts, the same row of the same raw file and dedup's
`duplicate_of` links until it finds nothing new.
"""

import html
import json
import mmap
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.schema import AUDIT_FILE, CLEANED_FILE, CORPUS_FILE, DEDUP_REMOVED_FILE
from smokyquartz.core.store.artifacts import Artifact, CleanArtifact, CleanShardArtifact, Store
from smokyquartz.core.store.erasures import (
    ERASED_RULE,
    erased_digests,
    read_erasures,
    text_digest,
    write_erasures,
)
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.tables import read_row_groups
from smokyquartz.core.workers import Executor
from smokyquartz.data.cleaning.edit_buffer import undo_edits
from smokyquartz.data.dedup.inputs import CLEANED_TEXT, cleaned_text_digest
from smokyquartz.data.dedup.removals import DUPLICATE_RULES
from smokyquartz.lineage.exposure import Exposure
from smokyquartz.lineage.lookup import RecordFinder, RecordLocation, UnknownRecordError
from smokyquartz.lineage.provenance import Provenance, recorded_models
from smokyquartz.lineage.results import ExposedModel
from smokyquartz.lineage.rewrite import CLEAN_SHARDS, CORPUS_SHARDS, has_id
from smokyquartz.lineage.why import record_steps

_PROBE_CHARACTERS, _MIN_PROBE_BYTES, _PROBES_PER_TEXT = 48, 32, 20
_SHA256 = re.compile("[0-9a-f]{64}")


class FoundRecord(NamedTuple):
    """A record of a cleaned shard. Its text is empty if it has been blanked."""

    id: str
    text: str
    was_erased: bool
    digests: set[str]  # of its raw, cleaned and corpus text, and of its place in its raw file


@dataclass
class ErasureTargets:
    """The records to erase, by the address of their cleaned shard, and their texts' digests."""

    named: set[str] = field(default_factory=set)  # the ids that the user's names stand for
    records: dict[str, list[FoundRecord]] = field(default_factory=dict)
    digests: set[str] = field(default_factory=set)

    def ids(self, address: str) -> list[str]:
        return [record.id for record in self.records.get(address, ())]

    def all_records(self) -> list[FoundRecord]:
        return [record for records in self.records.values() for record in records]


def open_all(store: Store, name: str) -> list[Artifact[Any, Any]]:
    """Open every artifact of one kind, and raise if one is damaged, since it may hold the text."""
    artifacts = []
    for address in store.addresses(name):
        if not (artifact := store.open(address)):
            raise QuartzError(
                f"{store.root / address} is damaged, so it cannot be searched for the text. "
                "Restore or delete that folder, build again if the run needs it, and then erase."
            )
        artifacts.append(artifact)
    return artifacts


def find_targets(run: Run, names: Sequence[str], executor: Executor) -> ErasureTargets:
    """Find the records that these ids, URLs or `FILE:ROW` name, and all their duplicates.

    The targets of an erasure that was interrupted are included.
    """
    shards = {shard.address: shard for shard in open_all(run.store, CLEAN_SHARDS)}
    targets, wanted = ErasureTargets(), defaultdict[str, set[str]](set)
    key = run.last_cache_key("clean")
    present_first = sorted(run.store.find_all("clean"), key=lambda stage: stage.cache_key != key)
    finders = [*map(RecordFinder, present_first)]
    for name in names:
        for address, record in _resolve(run, finders, name):
            wanted[address].add(record)
            targets.named.add(record)
    for erasure in read_erasures(run.store):
        if not erasure["finished"]:
            targets.digests.update(erasure["digests"])
            for address in erasure["records"].keys() & shards.keys():
                wanted[address].update(erasure["records"][address])
    corpora, searched = run.store.find_all("dedup"), set[str]()
    files = {s.address: c.cache_key.inputs for c in present_first for s in c.parts}
    cut = [part for part in run.store.find_all(CORPUS_SHARDS) if AUDIT_FILE in part.files]
    while True:
        # New digests are looked for in every shard, and new ids only in their own.
        addresses = [*(shards if targets.digests - searched else wanted)]
        searched = set(targets.digests)
        found = _search([shards[a] for a in addresses], searched, wanted, files, executor, cut)
        targets.records |= found
        for address in found:
            wanted[address].update(targets.ids(address))
        targets.digests.update(*(record.digests for record in targets.all_records()))
        linked = [
            (address, record)
            for corpus in corpora
            for address, record in _linked_records(corpus, shards, targets)
            if record not in wanted.get(address, ())
        ]
        for address, record in linked:
            wanted[address].add(record)
        if not linked and targets.digests == searched:
            return targets


def discard_returned(run: Run, cleaned: CleanArtifact, executor: Executor) -> bool:
    """Delete a new clean stage if an erased record is back in it, and log the new text's digests.

    Cleaning knows erased records by their texts, and another release or other reading settings may
    take another text from the same row. Returns whether the stage must run again.
    """
    store = run.store
    if not (erasures := read_erasures(store)) or cleaned.cache_key == run.last_cache_key("clean"):
        return False
    others = [other for other in store.find_all("clean") if other.address != cleaned.address]
    shared = {shard.address for other in others for shard in other.parts}
    own = [shard for shard in cleaned.parts if shard.address not in shared]

    def returned(
        shards: Sequence[CleanShardArtifact], files: Mapping[str, Mapping[str, str]]
    ) -> list[tuple[str, FoundRecord]]:
        found = _search(shards, erased_digests(store), {}, files, executor)
        return [(a, r) for a, records in found.items() for r in records if not r.was_erased]

    if not (found := returned(own, {shard.address: cleaned.cache_key.inputs for shard in own})):
        return False
    erasures[-1]["digests"] = sorted(
        {*erasures[-1]["digests"]}.union(*(r.digests for _, r in found))
    )
    write_erasures(store, erasures)
    # The first pass of `top_share` has those texts too, in shards that are part of no stage.
    unshared = [shard for shard in store.find_all(CLEAN_SHARDS) if shard.address not in shared]
    for address in {cleaned.address, *(address for address, _ in found + returned(unshared, {}))}:
        store.delete(address)
    return True


def exposed_models(run: Run, targets: ErasureTargets) -> tuple[list[ExposedModel], dict[str, int]]:
    """List the models that were trained on a target, and the last trained step of every key."""
    models, last_steps, erasures = [], dict[str, int](), read_erasures(run.store)
    for model in recorded_models(run):
        provenance, steps = Provenance(run, model.key), None
        with suppress(QuartzError):  # its inputs are gone, so nothing shows what it has seen
            exposure = Exposure(provenance)
            cleaned, corpus = provenance.artifact("clean"), provenance.artifact("dedup")
            trained = exposure.trained_steps(model.phase)
            for key, last in exposure.plan.keys[model.phase].items():
                last_steps[key] = max(last_steps.get(key, 0), min(last, trained))
            seen = {
                step
                for number, shard in enumerate(cleaned.parts_with(CLEANED_FILE))
                for record in targets.ids(shard.address)
                for step in record_steps(
                    RecordLocation(number, record), shard, corpus, exposure, erasures
                )
            }
            phases = exposure.phases if trained else []
            steps = [
                s for p in phases for s in sorted(seen, key=attrgetter("step")) if s.phase == p
            ]
        if steps != []:
            is_current = model.key in run.last_phases.values()
            models.append(ExposedModel(model.key, model.phase, is_current, steps))
    return models, last_steps


class TextProbes:
    """Recognises the erased texts in files of any layout, by the starts of their longest lines."""

    def __init__(self, texts: Collection[str]) -> None:
        starts = {
            line.strip()[:_PROBE_CHARACTERS]
            for text in texts
            for line in sorted(text.split("\n"), key=len)[-_PROBES_PER_TEXT:]
        }
        self._probes = sorted(start for start in starts if len(start.encode()) >= _MIN_PROBE_BYTES)
        self._spellings = {
            spelling.encode()
            for probe in self._probes
            for spelling in (
                probe,
                html.escape(probe),
                json.dumps(probe)[1:-1],
                json.dumps(probe, ensure_ascii=False)[1:-1],
            )
        }

    def in_rows(self, table: pa.Table) -> pa.ChunkedArray:
        """Mark the rows that have a probe in a string column."""
        marked = pa.chunked_array([pa.repeat(False, len(table))])
        for column in table.columns:
            if pa.types.is_list(column.type) and pa.types.is_string(column.type.value_type):
                column = pc.binary_join(column, "\n")
            if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
                for probe in self._probes:
                    marked = pc.or_(marked, pc.match_substring(column, probe).fill_null(False))
        return marked

    def in_file(self, path: Path) -> bool:
        """Search a Parquet file by its strings, and any other file by its bytes."""
        if not self._probes or not path.is_file() or not path.stat().st_size:
            return False
        if path.suffix == ".parquet":
            with suppress(QuartzError):
                return any(pc.any(self.in_rows(table)).as_py() for table in read_row_groups(path))
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return any(data.find(spelling) >= 0 for spelling in self._spellings)


def _resolve(run: Run, finders: Sequence[RecordFinder], name: str) -> list[tuple[str, str]]:
    """Return the shard and id of each record with this name, in the present or an earlier build."""
    unknown = None
    for finder in finders:
        try:
            found = finder.find(name)
            _check_folder(run, finder.cleaned, name, found[0].id)
            return [(finder.shards[shard].address, id) for shard, id in found]
        except UnknownRecordError as error:
            unknown = unknown or error
    raise unknown or QuartzError(f"{run.folder} has no cleaned text, so there is nothing to erase.")


def _check_folder(run: Run, cleaned: CleanArtifact, name: str, record: str) -> None:
    """Raise if `FOLDER/FILE:ROW` matched a record by its file's name, in another folder.

    `why` ignores that folder, but an erasure cannot be undone. It must be the record's source, or
    the folder that the file was read from.
    """
    source, _, in_source = record.partition("/")
    above, matched, rest = name.replace("!", "/").rpartition(f"/{in_source}".replace("!", "/"))
    if not matched or rest or (folder := Path(above).name) in ("", source):
        return
    file = in_source.rpartition(":")[0].partition("!")[0]
    label = f"{source}/{file}"
    location = run.digest_cache.location(label, cleaned.cache_key.inputs.get(label, ""))
    if not str(location).endswith(f"/{folder}/{file}"):
        raise UnknownRecordError(
            f"No record is known to come from {name}. If you mean {record}, give that id."
        )


def _search(
    shards: Sequence[CleanShardArtifact],
    digests: Set[str],
    ids: Mapping[str, set[str]],
    files: Mapping[str, Mapping[str, str]],
    executor: Executor,
    cut: Sequence[Artifact[Any, Any]] = (),
) -> dict[str, list[FoundRecord]]:
    """Find the records that have one of these digests or ids.

    `ids`, the digests of raw `files` and the result are all by the address of a shard. `cut` are
    the corpus shards from which dedup cut boilerplate, and which so have further texts.
    """
    versions = defaultdict[str, list[Path]](list)
    for part in cut:
        versions[part.cache_key.inputs[CLEANED_TEXT]].append(part.folder / CORPUS_FILE)
    tasks = [
        (
            s.folder,
            ids.get(s.address, set()),
            files.get(s.address, {}),
            versions[cleaned_text_digest(s)],
        )
        for s in shards
    ]
    sizes = [shard.facts["bytes"] for shard in shards]
    results = executor.map(partial(_search_shard, digests), tasks, sizes, "search")
    return {
        shard.address: [
            r._replace(was_erased=r.was_erased or r.id in shard.facts.get("erased", ()))
            for r in found
        ]
        for shard, found in zip(shards, results, strict=True)
        if found
    }


def _place(record: str, files: Mapping[str, str]) -> str | None:
    """Name a record by its raw file's digest and its row, and its member if that is an archive."""
    file = record.rpartition(":")[0]
    file = file if file in files else file.partition("!")[0]
    if not (digest := files.get(file)):
        return None
    # A remote file has a version in place of a SHA-256, and a Hub data set's files all share one.
    name = "" if _SHA256.fullmatch(digest) else file.partition("/")[2]
    return digest + name + record.removeprefix(file)


def _search_shard(
    digests: Set[str], task: tuple[Path, set[str], Mapping[str, str], list[Path]]
) -> list[FoundRecord]:
    """Find a cleaned shard's records that have one of these ids or digests, in a worker."""
    (folder, ids, files, versions), found = task, []
    in_corpus = defaultdict[str, set[str]](set)
    for table in (table for file in versions for table in read_row_groups(file, ["id", "text"])):
        for record, text in zip(*table.to_pydict().values(), strict=True):
            in_corpus[record].update(filter(None, [text_digest(text)]))
    kept_texts = (
        text
        for table in read_row_groups(folder / CLEANED_FILE, ["text"])
        for text in table["text"].to_pylist()
    )
    for table in read_row_groups(folder / AUDIT_FILE, ["id", "rule", "text", "edits"]):
        for row in table.to_pylist():
            text = next(kept_texts) if row["rule"] is None else row["text"] or ""
            raw = undo_edits(text, row["edits"]) if row["edits"] else text
            own = {*filter(None, map(text_digest, {text, raw, _place(row["id"], files)}))}
            own |= in_corpus.pop(row["id"], set())
            if row["id"] in ids or not digests.isdisjoint(own):
                found.append(FoundRecord(row["id"], text, row["rule"] == ERASED_RULE, own))
    return found


def _linked_records(
    corpus: Artifact[Any, Any], shards: Mapping[str, CleanShardArtifact], targets: ErasureTargets
) -> Iterator[tuple[str, str]]:
    """Yield the shards and ids of the records that this dedup put in a cluster with a target."""
    parts = corpus.parts_with(DEDUP_REMOVED_FILE)
    inputs = {part.cache_key.inputs[CLEANED_TEXT] for part in parts}
    cleaned = [shard for shard in shards.values() if cleaned_text_digest(shard) in inputs]
    if not (ids := {record for shard in cleaned for record in targets.ids(shard.address)}):
        return

    def matching(column: str, values: set[str]) -> Iterator[dict[str, str]]:
        for part in parts:
            file = part.folder / DEDUP_REMOVED_FILE
            for table in read_row_groups(file, ["id", "rule", "duplicate_of"]):
                rows = pc.and_(
                    has_id(table, values, column), has_id(table, DUPLICATE_RULES, "rule")
                )
                yield from table.filter(rows).to_pylist()

    survivors = ids | {row["duplicate_of"] for row in matching("id", ids)}
    for record in (survivors | {row["id"] for row in matching("duplicate_of", survivors)}) - ids:
        # An id names the source and not the shard, so each of the source's shards is searched.
        source = record.partition("/")[0]
        yield from ((shard.address, record) for shard in cleaned if shard.facts["source"] == source)
