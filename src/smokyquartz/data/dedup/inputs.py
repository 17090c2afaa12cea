"""The inputs of deduplication as hashed segments: this run's shards, and earlier runs'."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from smokyquartz.core.errors import MissingInputError, QuartzError
from smokyquartz.core.schema import CLEANED_FILE
from smokyquartz.core.store.artifacts import Artifact, CleanArtifact, CorpusArtifact
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.facts import TextShardFacts
from smokyquartz.core.store.record import is_run
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.stage import ShardTask, StageContext
from smokyquartz.data.dedup.segments import (
    DedupSegment,
    HashFacts,
    folds_scripts,
    hash_shard,
    load_segments,
    refold_hashes,
)

VERSION = 4  # of the hashes, the removals and the shards
STAGE_VERSION = VERSION + 2  # of the splits and the stage. Raising only this one keeps the others.
CLEANED_TEXT = "the cleaned text"  # the name of the stage's main input

# The names under which the store keeps each step's artifacts.
HASHES_STEP = "dedup-hashes"
REMOVALS_STEP = "dedup-removals"
SPLITS_STEP = "dedup-splits"
CUTS_STEP = "dedup-cuts"
CONTAMINATION_STEP = "dedup-contamination"


def cleaned_text_digest(shard: Artifact) -> str:
    """Return the digest of the cleaned text, in one shard or in the whole clean stage."""
    return shard.digest(CLEANED_FILE)


def folding_settings(fold_scripts: bool) -> dict[str, bool]:
    """Return a step's setting for script folding. Without it, keys are the first release's."""
    return {"fold_scripts": True} if fold_scripts else {}


def hash_shards(
    context: StageContext, shards: Sequence[Artifact[TextShardFacts]], fold_scripts: bool
) -> list[Artifact[HashFacts]]:
    """Compute the hashes and MinHash signatures of each shard, or find them in the store."""
    keys = [_hashes_key(shard, fold_scripts) for shard in shards]
    others = [context.store.find(_hashes_key(shard, not fold_scripts)) for shard in shards]
    return _make_hashes(context, shards, keys, others, fold_scripts)


def _hashes_key(shard: Artifact[TextShardFacts], fold_scripts: bool) -> CacheKey:
    inputs = {CLEANED_TEXT: cleaned_text_digest(shard)}
    return CacheKey(HASHES_STEP, VERSION, folding_settings(fold_scripts), inputs)


def _make_hashes(
    context: StageContext,
    shards: Sequence[Artifact[TextShardFacts]],
    keys: Sequence[CacheKey],
    others: Sequence[Artifact[HashFacts] | None],
    fold_scripts: bool,
) -> list[Artifact[HashFacts]]:
    """Make each shard's hashes. `others` has any stored under the other `fold_scripts`."""
    tasks = [
        # Compressed text is about a third of its size.
        ShardTask(key, (shard.folder / CLEANED_FILE, other), 3 * shard.size(CLEANED_FILE))
        for shard, key, other in zip(shards, keys, others, strict=True)
    ]
    return context.make_shards(partial(_write_hashes, fold_scripts), tasks, "signatures")


def _write_hashes(
    fold_scripts: bool, task: tuple[Path, Artifact[HashFacts] | None], folder: Path
) -> HashFacts:
    text_file, other = task
    if other:
        return refold_hashes(text_file, other, folder)
    return hash_shard(text_file, folder, fold_scripts)


def shard_segments(
    shards: Sequence[Artifact[TextShardFacts]], hashed: Sequence[Artifact[HashFacts]]
) -> list[list[DedupSegment]]:
    """List the segments of each shard."""
    return [
        load_segments(f"{number:05d}", shard.facts["source"], shard.folder / CLEANED_FILE, hashes)
        for number, (shard, hashes) in enumerate(zip(shards, hashed, strict=True))
    ]


def attach_contamination(
    by_shard: list[list[DedupSegment]], artifacts: Sequence[Artifact]
) -> list[list[DedupSegment]]:
    """Mark the rows that decontamination removes. There are no artifacts if it is off."""
    if not artifacts:
        return by_shard
    return [
        [
            replace(s, removed_files=(*s.removed_files, artifact.folder / s.hash_file.name))
            for s in segments
        ]
        for segments, artifact in zip(by_shard, artifacts, strict=True)
    ]


def attach_decisions(
    segment: DedupSegment, removals: Artifact | None, splits: Artifact | None = None
) -> DedupSegment:
    """Return the segment with its tables from the removals and splits artifacts attached."""

    def file(artifact: Artifact | None) -> Path | None:
        if artifact and segment.file_name in artifact.files:
            return artifact.folder / segment.file_name
        return None

    removed = (*segment.removed_files, *filter(None, [file(removals)]))
    return replace(segment, removed_files=removed, splits_file=file(splits))


def select_sources(cleaned: CleanArtifact, names: Collection[str]) -> CleanArtifact:
    """Return a view of the clean stage's output that has only these sources."""
    sources = {name: facts for name, facts in cleaned.facts["sources"].items() if name in names}
    parts = tuple(part for part in cleaned.parts if part.facts["source"] in names)
    facts = cleaned.facts | {"sources": sources}
    return Artifact(cleaned.path, cleaned.cache_key, {}, facts, parts)


def attach_cuts(segment: DedupSegment, cuts: Iterable[Artifact]) -> DedupSegment:
    """Return the segment with its table of cuts attached, if one of these artifacts has it."""
    files = (a.folder / segment.file_name for a in cuts if segment.file_name in a.files)
    return replace(segment, cuts_file=next(files, None))


def split_generations(corpus: CorpusArtifact) -> list[CorpusArtifact]:
    """Return a view of a corpus for each of its generations, which `generations.py` describes."""
    shards, sources = corpus.parts_with("corpus/"), corpus.facts["sources"]
    steps = corpus.parts[: len(corpus.parts) - len(shards)]
    is_hashes = [False, *(step.cache_key.name == HASHES_STEP for step in steps)]
    starts = [n for n in range(len(steps)) if is_hashes[n + 1] and not is_hashes[n]]
    views = []
    for number, (start, stop) in enumerate(pairwise([*starts, len(steps)])):
        own = {name: f for name, f in sources.items() if f.get("generation", 0) == number}
        parts = (*steps[start:stop], *(shard for shard in shards if shard.facts["source"] in own))
        views.append(replace(corpus, facts={"sources": own}, parts=parts, _digests={}))
    return views


def has_current_hashes(corpus: CorpusArtifact) -> bool:
    """Test whether a corpus's stored hashes can be compared with this release's."""
    keys = (part.cache_key for part in corpus.parts)
    return all(key.version == VERSION for key in keys if key.name == HASHES_STEP)


def open_earlier_run(location: str, folder: Path, current: Run) -> list["EarlierRun"]:
    """Open a run that `dedup.against` names, and return each of its generations."""
    path = folder / Path(location).expanduser()
    if not is_run(path):
        raise MissingInputError(
            f"dedup.against: {path} is not a run. Give the --out folder of an earlier build."
        )
    if path.resolve() == current.folder.resolve():
        raise QuartzError(
            f"dedup.against: {path} is the run that is being built. Give --out a new folder."
        )
    run = Run(path)
    cleaned, corpus = run.artifact("clean"), run.artifact("dedup")
    is_current = corpus.cache_key.inputs[CLEANED_TEXT] == cleaned_text_digest(cleaned)
    if not (is_current and has_current_hashes(corpus)):
        raise QuartzError(
            f"dedup.against: the corpus of {path} is out of date. Build that run again first."
        )
    return [EarlierRun(cleaned, generation) for generation in split_generations(corpus)]


class EarlierRun:
    """One generation of a finished corpus. Its stored hashes are reused, and it is only read."""

    def __init__(self, cleaned: CleanArtifact, corpus: CorpusArtifact) -> None:
        # Its decisions are numbered by the order that its shards had then.
        shards = {cleaned_text_digest(shard): shard for shard in cleaned.parts}
        keys = [part.cache_key for part in corpus.parts if part.cache_key.name == HASHES_STEP]
        parts = tuple(shards[key.inputs[CLEANED_TEXT]] for key in keys)
        self._cleaned, self._stage = replace(cleaned, parts=parts, _digests={}), corpus

    @property
    def digest(self) -> str:
        return self._stage.digest("corpus/")

    def segments(
        self, run_index: int, context: StageContext, fold_scripts: bool
    ) -> Iterator[DedupSegment]:
        """Yield its segments with their decisions. Their sources get `run_index` as a prefix.

        Signatures that fold scripts differently are computed again, into the present run's store.
        """
        parts = {part.cache_key.name: part for part in self._stage.parts}
        steps: Sequence[Artifact[Any]] = self._stage.parts
        hashed, contamination, cuts = (
            [part for part in steps if part.cache_key.name == name]
            for name in (HASHES_STEP, CONTAMINATION_STEP, CUTS_STEP)
        )
        shards = self._cleaned.parts_with(CLEANED_FILE)
        if any(folds_scripts(part) != fold_scripts for part in hashed):
            settings = folding_settings(fold_scripts)
            digests = [{"the earlier hashes": part.digest()} for part in hashed]
            keys = [CacheKey("dedup-earlier-hashes", VERSION, settings, d) for d in digests]
            hashed = _make_hashes(context, shards, keys, hashed, fold_scripts)
        for segments in attach_contamination(shard_segments(shards, hashed), contamination):
            for segment in segments:
                segment = attach_decisions(segment, parts.get(REMOVALS_STEP), parts[SPLITS_STEP])
                yield replace(attach_cuts(segment, cuts), source=f"{run_index}/{segment.source}")
