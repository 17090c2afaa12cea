"""The dedup stage, which turns cleaned shards into `corpus/` and the rest of `removed/`.

Its steps are hashing, decontamination, deduplication, counting lines, the held-out split and
writing the shards. Each stores its artifacts under cache keys of its own, so that a change reruns
only the steps that depend on it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from smokyquartz.core import progress
from smokyquartz.core.recipe import Recipe, Source
from smokyquartz.core.recipe.data import DEDUP_FORMAT, VALIDATION_FORMAT, DedupConfig
from smokyquartz.core.schema import AUDIT_FILE
from smokyquartz.core.store.artifacts import (
    Artifact,
    CleanArtifact,
    CleanShardArtifact,
    StageOutput,
)
from smokyquartz.core.store.cache_key import AUDIT_INPUT, CacheKey
from smokyquartz.core.store.facts import (
    DedupFacts,
    DedupShardFacts,
    DedupSourceFacts,
)
from smokyquartz.core.store.files import digest_json
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.stage import ShardTask, Stage, StageContext
from smokyquartz.data.cleaning.edits import COUNTED_EDITS
from smokyquartz.data.cleaning.patterns import builtin_table
from smokyquartz.data.cleaning.policy import resolve_policy
from smokyquartz.data.dedup import inputs
from smokyquartz.data.dedup.contamination import DecontaminationStep
from smokyquartz.data.dedup.holdout import MIN_DISTINCT_TEXTS, WithheldText, assign_splits
from smokyquartz.data.dedup.inputs import (
    CLEANED_TEXT,
    STAGE_VERSION,
    VERSION,
    EarlierRun,
    attach_cuts,
    attach_decisions,
    cleaned_text_digest,
)
from smokyquartz.data.dedup.line_counts import MIN_DOCUMENTS, EditsByKind, find_cuts
from smokyquartz.data.dedup.output import OutputShard, add_counts, write_shard, zero_counts
from smokyquartz.data.dedup.removals import find_duplicates
from smokyquartz.data.dedup.segments import DedupBlock, DedupSegment
from smokyquartz.data.dedup.shuffle import ShuffleContext, pack_blocks, shuffle_context

UNCAPPED_INPUT = "the sources with no cap on held-out bytes"
_UNFOLDED = {"fold_scripts": False}
_CAPPED_SINCE = 3  # a version of the clean stage. Older shards have no lines cut either.
_CUTS_VERSION = 1


def dedup_stage(
    recipe: Recipe, cleaned: CleanArtifact, run: Run, kept: Sequence[EarlierRun] = ()
) -> Stage[DedupFacts, DedupShardFacts]:
    """Define the dedup stage for cleaned sources. `kept` are this run's earlier generations."""
    steps = _DedupSteps(recipe, cleaned, run, kept)
    return Stage(steps.key, steps.run)


class _DedupSteps:
    """Computes the cache keys of the stage and its steps, and runs the steps in order."""

    def __init__(
        self, recipe: Recipe, cleaned: CleanArtifact, run: Run, kept: Sequence[EarlierRun]
    ) -> None:
        self.recipe, self.shards = recipe, cleaned.parts_with("cleaned/")
        self.kinds = {name: facts["kind"] for name, facts in cleaned.facts["sources"].items()}
        dedup = recipe.dedup
        against = [dedup.against] if isinstance(dedup.against, str) else dedup.against
        others = [g for path in against for g in inputs.open_earlier_run(path, recipe.folder, run)]
        self.earlier = [*others, *kept]
        self.other_runs = tuple(f"{number}/" for number in range(len(others)))  # source prefixes
        self.memory = dedup.memory_gb * 1e9
        self.withheld = (
            WithheldText(recipe, cleaned, run.digest_cache) if recipe.validation.withhold else None
        )
        # A source that a trained run keeps from the first release must keep its documents and its
        # split, so it has no cap on held-out bytes, and scripts are not folded.
        self.uncapped = sorted(
            {s.facts["source"] for s in self.shards if s.cache_key.version < _CAPPED_SINCE}
        )
        self.fold_scripts = dedup.fold_scripts and not self.uncapped
        self.decontamination = DecontaminationStep(recipe, run.digest_cache, self.fold_scripts)
        self.compare_only = [name for name, source in recipe.sources.items() if source.compare_only]
        # A higher threshold must not let near duplicates of held-out text into training.
        self.holdout_similarity = min(dedup.similarity, DedupConfig().similarity)

        digests = {CLEANED_TEXT: cleaned_text_digest(cleaned)} | {
            f"the earlier run {number}": other.digest
            for number, other in enumerate(self.earlier, 1)
        }
        digests |= self.decontamination.inputs
        removal_settings: dict[str, Any] = {
            "dedup": DEDUP_FORMAT.dump(dedup),
            "sources": {name: {"compare_only": True} for name in self.compare_only},
        }
        if not dedup.enabled:
            in_use = {"enabled": False, "similarity": self.holdout_similarity}
            removal_settings = {"dedup": in_use | ({} if dedup.fold_scripts else _UNFOLDED)}
        settings = removal_settings | {"validation": VALIDATION_FORMAT.dump(recipe.validation)}
        all_digests = digests | (self.withheld.inputs if self.withheld else {})
        if self.uncapped:
            all_digests[UNCAPPED_INPUT] = digest_json(self.uncapped)
        removal_settings |= inputs.folding_settings(self.fold_scripts)
        self.edits = {
            name: edits
            for name, facts in cleaned.facts["sources"].items()
            if name not in self.uncapped
            and (edits := _counted_edits(recipe.sources[name], facts["kinds"]))
        }
        audit = {}
        if self.edits:
            all_digests |= {"the counted edits": digest_json(self.edits)} | _cutting_rules()
            audit = {AUDIT_INPUT: cleaned.digest(AUDIT_FILE)}
        self.removals_key = CacheKey(inputs.REMOVALS_STEP, VERSION, removal_settings, digests)
        self.splits_key = CacheKey(inputs.SPLITS_STEP, STAGE_VERSION, settings, all_digests)
        kinds = {"the kinds of the sources": digest_json([*self.kinds.items()])}
        self.key = CacheKey("dedup", STAGE_VERSION, settings, all_digests | kinds | audit)

    def run(self, context: StageContext, folder: Path) -> StageOutput[DedupFacts, DedupShardFacts]:
        hashed = inputs.hash_shards(context, self.shards, self.fold_scripts)
        by_shard = inputs.shard_segments(self.shards, hashed)
        contamination = self.decontamination.run(context, self.shards, by_shard)
        by_shard = inputs.attach_contamination(by_shard, contamination)
        segments = [*chain(*by_shard)]
        earlier = self._blocks(
            s
            for n, run in enumerate(self.earlier)
            for s in run.segments(n, context, self.fold_scripts)
        )
        removals = (
            self._find_removals(context, earlier, segments) if self.recipe.dedup.enabled else None
        )
        cuts = {name: self._find_cuts(context, name, segments, removals) for name in self.edits}
        by_shard = [
            [attach_cuts(s, filter(None, [cuts.get(s.source)])) for s in shard]
            for shard in by_shard
        ]
        splits = self._assign_splits(
            context, earlier, self._blocks(attach_decisions(s, removals) for s in chain(*by_shard))
        )
        tasks = [
            self._shard_task(shard, shard_segments, removals, splits, cuts)
            for shard, shard_segments in zip(self.shards, by_shard, strict=True)
        ]
        outputs = context.make_shards(write_shard, tasks, "corpus")
        sources: dict[str, DedupSourceFacts] = {
            name: zero_counts(kind) for name, kind in self.kinds.items()
        }
        for output in outputs:
            add_counts(sources[output.facts["source"]], output.facts)
        for name, counts in sources.items() if self.recipe.validation.share else ():
            if counts["documents"] >= MIN_DISTINCT_TEXTS and not counts["held_out"]:
                progress.log(
                    f"Nothing of '{name}' is held out, so it will have no validation loss: its "
                    "documents are too long or too alike. Split them, or raise validation.share."
                )
        # A later run that names this one in `dedup.against` reads these steps' artifacts.
        steps: list[Artifact[Any]] = [*hashed, *contamination, *filter(None, [removals]), splits]
        return StageOutput({"sources": sources}, [*steps, *filter(None, cuts.values()), *outputs])

    def _blocks(self, segments: Iterable[DedupSegment]) -> list[DedupBlock]:
        return pack_blocks([*segments], self.memory)

    def _find_removals(
        self, context: StageContext, earlier: list[DedupBlock], segments: list[DedupSegment]
    ) -> Artifact:
        # Earlier runs and compare-only sources go first, so that their documents are the survivors.
        protected = earlier + self._blocks(s for s in segments if s.source in self.compare_only)
        blocks = protected + self._blocks(s for s in segments if s.source not in self.compare_only)
        other_runs = sum(block.source.startswith(self.other_runs) for block in earlier)
        step = partial(
            find_duplicates, context.executor, self.recipe.dedup, other_runs, len(protected)
        )
        return self._run_step(context, self.removals_key, blocks, step)

    def _find_cuts(
        self,
        context: StageContext,
        source: str,
        segments: Sequence[DedupSegment],
        removals: Artifact | None,
    ) -> Artifact | None:
        """Count one source's lines. Other sources matter only by the documents they remove."""
        segments = [attach_decisions(s, removals) for s in segments if s.source == source]
        if sum(segment.documents for segment in segments) < MIN_DOCUMENTS:
            return None
        shards = [shard for shard in self.shards if shard.facts["source"] == source]
        digests = _cutting_rules() | self.decontamination.inputs
        digests[CLEANED_TEXT] = digest_json([*map(cleaned_text_digest, shards)])
        names = [segment.file_name for segment in segments]
        digests["verdicts"] = digest_json([names, _table_digests(removals, segments)])
        settings = {"edits": self.edits[source], "fold_scripts": self.fold_scripts}
        key = CacheKey(inputs.CUTS_STEP, VERSION, settings, digests)
        step = partial(find_cuts, context.executor, self.edits[source])
        return self._run_step(context, key, self._blocks(segments), step)

    def _assign_splits(
        self, context: StageContext, earlier: list[DedupBlock], blocks: list[DedupBlock]
    ) -> Artifact:
        withheld = self._blocks(
            self.withheld.segments(context, self.fold_scripts) if self.withheld else []
        )
        own_blocks = range(len(earlier), len(earlier) + len(blocks))
        settings = self.recipe.validation
        step = partial(
            assign_splits,
            context.executor,
            settings,
            self.holdout_similarity,
            self.uncapped,
            own_blocks,
        )
        return self._run_step(context, self.splits_key, earlier + blocks + withheld, step)

    def _run_step(
        self,
        context: StageContext,
        key: CacheKey,
        blocks: Sequence[DedupBlock],
        step: Callable[[ShuffleContext, Path], None],
    ) -> Artifact:
        """Find a step's artifact in the store, or make it in a new shuffle context."""

        def write(folder: Path) -> StageOutput:
            with shuffle_context(context.store.scratch, blocks, self.memory) as shuffle_ctx:
                step(shuffle_ctx, folder)
            return StageOutput({})

        return context.store.find_or_make(key, write)

    def _shard_task(
        self,
        shard: CleanShardArtifact,
        segments: Sequence[DedupSegment],
        removals: Artifact | None,
        splits: Artifact,
        cuts: Mapping[str, Artifact | None],
    ) -> ShardTask[OutputShard]:
        """Make the task that writes one shard. Its key covers only that shard's decisions."""
        source = shard.facts["source"]
        output = OutputShard(
            source, self.kinds[source], [attach_decisions(s, removals, splits) for s in segments]
        )
        decisions = [_table_digests(step, segments) for step in filter(None, [removals, splits])]
        digests = {CLEANED_TEXT: cleaned_text_digest(shard), "verdicts": digest_json(decisions)}
        digests |= self.decontamination.part_inputs
        if any(cut := _table_digests(cuts.get(source), segments)):
            digests |= {"the cuts": digest_json(cut), AUDIT_INPUT: shard.digest(AUDIT_FILE)}
        key = CacheKey("dedup-part", VERSION, {"source": source, "kind": output.kind}, digests)
        return ShardTask(key, output, sum(segment.size for segment in segments))


def _counted_edits(source: Source, kinds: Iterable[str]) -> EditsByKind:
    """List the frequency-based edits of each kind. The result is empty if no kind has any."""
    edits = {
        kind: [name for name in resolve_policy(source, kind).edits if name in COUNTED_EDITS]
        for kind in sorted(kinds)
    }
    return edits if any(edits.values()) else {}


def _cutting_rules() -> dict[str, str]:
    tables = [builtin_table(name) for name in ("patterns", "phrases")]
    return {"the cleaning of frequent lines": digest_json([_CUTS_VERSION, tables])}


def _table_digests(step: Artifact | None, segments: Sequence[DedupSegment]) -> list[str | None]:
    files = (step.files.get(segment.file_name) if step else None for segment in segments)
    return [file["sha256"] if file else None for file in files]
