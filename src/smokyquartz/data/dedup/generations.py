"""Deduplicate sources that are added to a trained run, and leave the others' shards as they are.

A generation is the sources that were deduplicated together. A new one is compared with the earlier
ones as with a run in `dedup.against`: it loses its copies of them, holds out nothing that they
train on, and withholds its copies of what they hold out. The stage's artifact lists the steps of
each generation in turn, and then all shards in the recipe's order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from smokyquartz.core.recipe import Recipe
from smokyquartz.core.schema import CLEANED_FILE
from smokyquartz.core.store.artifacts import CleanArtifact, CorpusArtifact, StageOutput
from smokyquartz.core.store.facts import DedupFacts, DedupShardFacts, DedupSourceFacts
from smokyquartz.core.store.files import digest_json
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.stage import Stage, StageContext
from smokyquartz.data.dedup.inputs import (
    CLEANED_TEXT,
    EarlierRun,
    cleaned_text_digest,
    has_current_hashes,
    select_sources,
    split_generations,
)
from smokyquartz.data.dedup.stage import dedup_stage

KEPT_CORPUS = "the kept corpus"  # the name of that input in the stage's key


def unchanged_generations(corpus: CorpusArtifact, cleaned: CleanArtifact) -> list[CorpusArtifact]:
    """Return a corpus's first generations, for as long as their cleaned text is in `cleaned`."""
    unchanged = []
    for generation in split_generations(corpus):
        then = generation.facts["sources"]
        now = select_sources(cleaned, then)
        kinds = {name: facts["kind"] for name, facts in now.facts["sources"].items()}
        texts = sorted(map(cleaned_text_digest, now.parts_with(CLEANED_FILE)))
        if kinds != {name: facts["kind"] for name, facts in then.items()} or texts != sorted(
            shard.cache_key.inputs[CLEANED_TEXT] for shard in generation.parts_with("corpus/")
        ):
            break
        if not has_current_hashes(generation):
            break
        unchanged.append(generation)
    return unchanged


def added_sources_stage(
    recipe: Recipe,
    cleaned: CleanArtifact,
    run: Run,
    kept: Sequence[CorpusArtifact],
    added: Mapping[str, tuple[int, int]],
) -> Stage[DedupFacts, DedupShardFacts]:
    """Define a dedup stage that keeps some generations, and makes one more of any other sources.

    `added` gives each source that is not of the first generation its `added_after`.
    """
    kept_sources = {name: facts for old in kept for name, facts in old.facts["sources"].items()}
    new = {name: added[name] for name in recipe.sources if name not in kept_sources}
    earlier = [EarlierRun(cleaned, generation) for generation in kept]
    stage = dedup_stage(recipe, select_sources(cleaned, new), run, earlier)
    digests = {
        CLEANED_TEXT: cleaned_text_digest(cleaned),
        KEPT_CORPUS: digest_json([kept_sources, new, [old.digest() for old in kept]]),
    }

    def merge(context: StageContext, folder: Path) -> StageOutput[DedupFacts, DedupShardFacts]:
        sources: dict[str, DedupSourceFacts] = dict(kept_sources)
        parts = [part for generation in kept for part in generation.parts]
        if new:
            output = stage.run(context, folder)
            parts += output.parts
            for name, facts in output.facts["sources"].items():
                sources[name] = facts | {"generation": len(kept), "added_after": [*new[name]]}
        order = {name: number for number, name in enumerate(recipe.sources)}
        parts.sort(key=lambda p: order[p.facts["source"]] if p.size("corpus/") else -1)
        return StageOutput({"sources": {name: sources[name] for name in order}}, parts)

    return Stage(replace(stage.cache_key, inputs=stage.cache_key.inputs | digests), merge)
