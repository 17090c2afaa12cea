"""`quartz erase`: blank some records in every stored file, and their tokens in every token file.

The erasure is logged first, and builds are refused until it has finished. Each artifact's new files
are staged whole and then moved in, so after a kill the same command completes the work.
"""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.schema import AUDIT_FILE, CLEANED_FILE, DEDUP_REMOVED_FILE, TRAIN, VALIDATION
from smokyquartz.core.store.artifacts import (
    MANIFEST_FILE,
    Artifact,
    Store,
    read_manifest,
    write_manifest,
)
from smokyquartz.core.store.erasures import text_digest
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import atomic_write, list_files
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.tables import read_row_groups, read_table, write_table
from smokyquartz.data.cleaning.erased import BLANK_FIELDS, has_digest
from smokyquartz.data.dedup.inputs import CLEANED_TEXT, HASHES_STEP, cleaned_text_digest
from smokyquartz.lineage.erase_search import ErasureTargets, TextProbes, open_all
from smokyquartz.lineage.index.segment import build_segment, map_segment, write_segment
from smokyquartz.lineage.index.stage import SEGMENT_FILE
from smokyquartz.lineage.proofs import PROOF_FILE, PROOFS, read_proof
from smokyquartz.lineage.rewrite import (
    CLEAN_SHARDS,
    CORPUS_SHARDS,
    INDEX_SEGMENTS,
    RESULT_TEXT_COLUMNS,
    TOKEN_SHARDS,
    RowMask,
    blank_columns,
    describe_redacted,
    has_id,
    removed_row_tables,
    rewrite_parquet,
)
from smokyquartz.tokens.shards import OFFSETS_FILE, TOKENS_FILE

_STAGING = "redacting"  # in the store, and not in its scratch folder, which a new lock empties
_RECORD_COLUMNS = [*BLANK_FIELDS, "edits"]
_EVALUATIONS = ("evaluate", "evaluate-items")
_DERIVED_TEXT = ("report", "report-cards", "ablation-held-out", "dedup-given")
_CORPUS_INPUT = "the corpus"
_EDITED = "edited"


class Rewrite(NamedTuple):
    """The changes to one artifact."""

    artifact: Artifact[Any, Any]
    files: Mapping[str, Callable[[Path], None]]  # by name: what writes the new file to a path
    facts: Json


@dataclass
class Eraser:
    """Finds the files of a run that hold the targets, and plans how each is changed."""

    run: Run
    targets: ErasureTargets
    number: int  # of the erasure, in the run's log
    probes: TextProbes = field(init=False)

    def __post_init__(self) -> None:
        self.probes = TextProbes({record.text for record in self.targets.all_records()})

    def rewrites(self) -> list[Rewrite]:
        """List the artifacts to change, in the order in which that is safe.

        Tokens are located through the corpus, and all else through the cleaned shards. So those
        are changed last, and an attempt after a kill still finds all that is left.
        """
        store = self.run.store
        cleaned, corpus = open_all(store, CLEAN_SHARDS), open_all(store, CORPUS_SHARDS)
        ids = defaultdict[str, set[str]](set)  # by the digest of a shard's cleaned text
        for shard in cleaned:
            ids[cleaned_text_digest(shard)].update(self.targets.ids(shard.address))
        rows = {
            part.address: partial(self._matches, ids[part.cache_key.inputs[CLEANED_TEXT]])
            for part in corpus
        }
        by_digest = defaultdict[str, list[Artifact[Any, Any]]](list)
        for part in corpus:
            by_digest[part.cache_key.inputs[CLEANED_TEXT]].append(part)
        documents = {p.digest("corpus/"): _document_numbers(p, rows[p.address]) for p in corpus}
        blank_results = partial(_blank_rows, RESULT_TEXT_COLUMNS, self.probes.in_rows)
        rewrites = [
            *(
                _rewrite_tables(artifact, "", self.probes.in_rows, blank_results)
                for name in _EVALUATIONS
                for artifact in open_all(store, name)
            ),
            *(self._rebuild_segment(part) for part in open_all(store, INDEX_SEGMENTS)),
            *(_zero_tokens(part, documents) for part in open_all(store, TOKEN_SHARDS)),
            *(_keep_removed(hashes, by_digest, ids) for hashes in open_all(store, HASHES_STEP)),
            *(
                _rewrite_tables(
                    part,
                    ("corpus/", AUDIT_FILE),
                    rows[part.address],
                    partial(_blank_rows, _RECORD_COLUMNS, rows[part.address]),
                )
                for part in corpus
                if any(documents[part.digest("corpus/")].values())
                or ids[part.cache_key.inputs[CLEANED_TEXT]]  # its audit has removed records too
            ),
            *map(self._blank_cleaned, cleaned),
        ]
        return [rewrite for rewrite in rewrites if rewrite.files]

    def deletions(self) -> list[str]:
        """List the artifacts that may quote the text in other forms, and can be made again."""
        store, ids = self.run.store, {record.id for record in self.targets.all_records()}
        # A proof about a record may hold its text in the query, or a part of it in an answer.
        proofs = [
            proof.address
            for proof in open_all(store, PROOFS)
            if ids & {*read_proof(proof).documents}
            or self.probes.in_file(proof.folder / PROOF_FILE)
        ]
        return [address for name in _DERIVED_TEXT for address in store.addresses(name)] + proofs

    def erase_edited(self, apply: bool) -> list[str]:
        """List the files in `edited/` that hold a target. With `apply`, erase it from them.

        A table with ids has those rows blanked, and any other file is deleted.
        """
        ids, changed = {record.id for record in self.targets.all_records()}, []

        def matches(table: pa.Table) -> RowMask:
            return pc.or_(self._matches(ids, table), self.probes.in_rows(table))

        for name in list_files(self.run.folder / _EDITED):
            path = self.run.folder / _EDITED / name
            is_table = _is_record_table(path)
            if not (_has_content(path, matches) if is_table else self.probes.in_file(path)):
                continue
            changed.append(f"{_EDITED}/{name}")
            if apply and is_table:
                with atomic_write(path, self.run.store.scratch) as temporary:
                    rewrite_parquet(path, temporary, partial(_blank_rows, _RECORD_COLUMNS, matches))
                    shutil.copymode(path, temporary)
            elif apply:
                path.unlink()
        return changed

    def users_files(self) -> list[str]:
        """List the files in the run that no build wrote, and that hold the text."""
        published = self.run.record["published"]
        return [
            name
            for name in sorted(list_files(self.run.folder))
            if name not in published
            and not name.startswith(("store/", f"{_EDITED}/"))
            and not name.endswith(".safetensors")
            and self.probes.in_file(self.run.folder / name)
        ]

    def _matches(self, ids: Collection[str], table: pa.Table) -> RowMask:
        return pc.or_(has_id(table, ids), has_digest(table["text"], self.targets.digests))

    def _blank_cleaned(self, shard: Artifact[Any, Any]) -> Rewrite:
        records = self.targets.records.get(shard.address, ())
        if not (ids := [record.id for record in records if not record.was_erased]):
            return Rewrite(shard, {}, shard.facts)
        blank = partial(_blank_rows, _RECORD_COLUMNS, partial(has_id, ids=ids))
        files = {
            name: partial(rewrite_parquet, shard.folder / name, change=blank)
            for name in (CLEANED_FILE, AUDIT_FILE)
        }
        erased = dict.fromkeys(ids, self.number) | shard.facts.get("erased", {})
        return Rewrite(shard, files, shard.facts | {"erased": erased})

    def _rebuild_segment(self, part: Artifact[Any, Any]) -> Rewrite:
        """Index a segment's documents again, with the targets empty."""
        file, digests = part.folder / SEGMENT_FILE, self.targets.digests
        if not any(text_digest(text) in digests for text in _segment_texts(file)):
            return Rewrite(part, {}, part.facts)

        def write(path: Path) -> None:
            labels = (segment := map_segment(file)).labels
            columns = {f.name: labels.field(f.name).dictionary_decode() for f in labels.type}
            texts = ["" if text_digest(text) in digests else text for text in _segment_texts(file)]
            documents = pa.table({"text": texts} | columns)
            write_segment(build_segment(documents, segment.fold_scripts), path)

        return Rewrite(part, {SEGMENT_FILE: write}, part.facts)


def apply_rewrite(store: Store, rewrite: Rewrite) -> None:
    """Stage an artifact's new files and manifest, and then move them in."""
    artifact = rewrite.artifact
    with atomic_write(store.root / _STAGING / uuid.uuid4().hex, store.scratch) as folder:
        files = dict(artifact.files)
        for name, write in rewrite.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write(folder / name)
            if name in files:
                shutil.copymode(artifact.folder / name, folder / name)
            files[name] = describe_redacted(folder / name, files.get(name))
        parts = [part.address for part in artifact.parts]
        write_manifest(folder, artifact.cache_key, files, rewrite.facts, parts)
    finish_rewrites(store)


def finish_rewrites(store: Store) -> None:
    """Move staged files over the stored ones, the manifest last, and so redo an interrupted move.

    They are renamed and not written over, so a hard link outside the run keeps the old content.
    """
    for folder in sorted((store.root / _STAGING).glob("*")):
        if manifest := read_manifest(folder):
            for name in sorted(list_files(folder), key=MANIFEST_FILE.__eq__):
                (folder / name).replace(store.folder(manifest.cache_key) / name)
    shutil.rmtree(store.root / _STAGING, ignore_errors=True)


def _blank_rows(
    columns: list[str], matches: Callable[[pa.Table], RowMask], table: pa.Table
) -> pa.Table:
    return blank_columns(table, columns, matches(table))


def _is_record_table(path: Path) -> bool:
    try:
        first = next(read_row_groups(path), None) if path.suffix == ".parquet" else None
    except QuartzError:
        return False
    return first is not None and {"id", "text"} <= {*first.column_names}


def _has_content(path: Path, matches: Callable[[pa.Table], RowMask]) -> bool:
    """Whether a Parquet file has a matching row, and blanking that would change it."""
    for table in read_row_groups(path):
        rows = table.filter(matches(table))
        if len(rows) and not rows.equals(
            blank_columns(rows, _RECORD_COLUMNS + RESULT_TEXT_COLUMNS)
        ):
            return True
    return False


def _rewrite_tables(
    artifact: Artifact[Any, Any],
    prefix: str | tuple[str, ...],
    matches: Callable[[pa.Table], RowMask],
    change: Callable[[pa.Table], pa.Table],
) -> Rewrite:
    """Apply `change` to the artifact's Parquet files under `prefix` that have a matching row."""
    files = {
        name: partial(rewrite_parquet, artifact.folder / name, change=change)
        for name in _parquet_files(artifact, prefix)
        if _has_content(artifact.folder / name, matches)
    }
    return Rewrite(artifact, files, artifact.facts)


def _parquet_files(artifact: Artifact[Any, Any], prefix: str | tuple[str, ...]) -> list[str]:
    return [
        name for name in artifact.files if name.startswith(prefix) and name.endswith(".parquet")
    ]


def _segment_texts(file: Path) -> Iterator[str]:
    segment = map_segment(file)
    return (str(segment.document(n).data, "utf-8") for n in range(len(segment.labels)))


def _document_numbers(
    part: Artifact[Any, Any], matches: Callable[[pa.Table], RowMask]
) -> dict[str, list[int]]:
    """Number a corpus shard's matching documents within their splits, as its token files do."""
    numbers, before = defaultdict[str, list[int]](list), defaultdict[str, int](int)
    for name in _parquet_files(part, "corpus/"):
        for table in read_row_groups(part.folder / name, ["id", "text", "split"]):
            marked = matches(table)
            for split in table["split"].unique().to_pylist():
                in_split = marked.filter(pc.equal(table["split"], split))
                numbers[split] += (before[split] + np.flatnonzero(in_split)).tolist()
                before[split] += len(in_split)
    return numbers


def _zero_tokens(
    part: Artifact[Any, Any], documents: Mapping[str, dict[str, list[int]]]
) -> Rewrite:
    """Overwrite the tokens of a shard's erased documents, and note their spans in its facts."""
    if (by_split := documents.get(part.cache_key.inputs[_CORPUS_INPUT])) is None:
        raise QuartzError(
            f"The text that {part.folder} was encoded from is gone, so its documents cannot be "
            "told apart. Build again or delete that folder, and then erase."
        )
    files, facts = {}, dict(part.facts)
    for split in (TRAIN, VALIDATION):
        offsets, known = np.load(part.folder / split / OFFSETS_FILE), facts[split].get("erased", [])
        spans = [offsets[number : number + 2].tolist() for number in by_split.get(split, ())]
        if spans := [span for span in spans if span not in known]:
            source = part.folder / (name := f"{split}/{TOKENS_FILE}")
            files[name] = partial(_write_zeroed, source, spans, int(offsets[-1]))
            facts[split] = facts[split] | {"erased": sorted(known + spans)}
    return Rewrite(part, files, facts)


def _write_zeroed(source: Path, spans: list[list[int]], tokens: int, target: Path) -> None:
    width = source.stat().st_size // tokens
    with shutil.copyfile(source, target).open("r+b") as file:
        for start, end in spans:
            file.seek(start * width)
            file.write(bytes((end - start) * width))


def _keep_removed(
    hashes: Artifact[Any, Any],
    corpus: Mapping[str, list[Artifact[Any, Any]]],
    ids: Mapping[str, set[str]],
) -> Rewrite:
    """Record a shard's erased near duplicates as removed, since dedup can no longer verify them.

    Exact copies are still known by their hashes. Both mappings are by a cleaned shard's digest.
    """
    digest = hashes.cache_key.inputs[CLEANED_TEXT]
    removed = [
        table.filter(pc.and_(has_id(table, ids[digest]), pc.ends_with(table["rule"], "near_copy")))
        for part in corpus.get(digest, ())
        if ids.get(digest)
        for table in read_row_groups(part.folder / DEDUP_REMOVED_FILE)
    ]
    tables = removed_row_tables(hashes, removed) if any(map(len, removed)) else {}
    files = {
        name: partial(write_table, table=table)
        for name, table in tables.items()
        if name not in hashes.files or not read_table(hashes.folder / name).equals(table)
    }
    return Rewrite(hashes, files, hashes.facts)
