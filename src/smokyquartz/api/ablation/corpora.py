"""Build each variant's corpus and tokens, and the held-out text that all are measured on.

The variants share one store, so what they have in common is made once.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from smokyquartz.api.ablation.variants import BASE, recipe_tables
from smokyquartz.api.runner import StagePlanner, plan_recipe
from smokyquartz.core import progress
from smokyquartz.core.corpus import corpus_shards, filter_split
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.permutation import seeded_permutation
from smokyquartz.core.recipe import Recipe, Source, parse_recipe
from smokyquartz.core.schema import AUDIT_FILE, CLEANED_FILE, TRAIN, VALIDATION
from smokyquartz.core.store.artifacts import Artifact, StageArtifacts, StageOutput, by_stage_name
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.record import StartingModel
from smokyquartz.core.store.run import Run
from smokyquartz.core.workers import Executor
from smokyquartz.data.cleaning.edit_buffer import undo_edits
from smokyquartz.data.readers.sample import sample_source
from smokyquartz.data.readers.shards import plan_source
from smokyquartz.pipeline import StageName
from smokyquartz.tokens.exclusion import resolve_exclusions
from smokyquartz.tokens.tokenizer.stage import read_starting_model


class PreparedVariant(NamedTuple):
    """A variant that is ready to train."""

    recipe: Recipe
    artifacts: StageArtifacts
    start: StartingModel | None


@dataclass
class VariantBuilder:
    """Runs stages as a build does, but leaves the run's own stages and public folders alone."""

    run: Run
    executor: Executor

    def run_stage(
        self,
        name: StageName,
        recipe: Recipe,
        artifacts: StageArtifacts,
        start: StartingModel | None = None,
    ) -> Artifact[Any, Any]:
        planner = StagePlanner(recipe, self.run)
        planner.artifacts |= artifacts
        planner.starting_model = start
        stage = planner.prepare_afresh(name)
        self.run.digest_cache.save()
        return self.retain(stage.find_or_make(self.run.store, self.executor))

    def build_corpus(self, recipe: Recipe) -> StageArtifacts:
        artifacts: StageArtifacts = {"clean": self.run_stage("clean", recipe, {})}
        artifacts["dedup"] = self.run_stage("dedup", recipe, artifacts)
        return artifacts

    def retain(self, artifact: Artifact) -> Artifact:
        """Record an artifact so that `gc` keeps it. The list only grows, as the models stay too."""
        self.run.update_record(
            ablation=sorted({*self.run.record.get("ablation", []), artifact.address})
        )
        return artifact


def prepare_variants(
    builder: VariantBuilder, recipes: Mapping[str, Recipe], held_out_sources: Mapping[str, Source]
) -> tuple[dict[str, PreparedVariant], Artifact]:
    """Encode each variant, the base first. Also returns the held-out text."""
    base = recipes[BASE]
    paths = [path for source in held_out_sources.values() for path in _as_list(source.path or [])]
    base_corpus = builder.build_corpus(_withholding(base, paths) if held_out_sources else base)
    held_out = builder.retain(build_held_out(builder.run, base_corpus, held_out_sources))

    prepared: dict[str, PreparedVariant] = {}
    for name, varied in recipes.items():
        progress.log(f"Preparing {name}")
        recipe = _withholding(varied, [*paths, str(held_out.folder / WITHHELD_FILE)])
        if base.quality and recipe.quality == base.quality:  # even if it learnt from a lost source
            recipe = _with_tables(recipe, quality={"path": str(base_corpus["clean"].folder)})
        try:
            artifacts = builder.build_corpus(recipe)
            tokenizer_corpus = prepared[BASE].artifacts if prepared else artifacts
            start = read_starting_model(recipe, builder.run.digest_cache)
            artifacts["tokenizer"] = builder.run_stage("tokenizer", recipe, tokenizer_corpus)
            artifacts["encode"] = builder.run_stage("encode", recipe, artifacts)
            recipe = _match_token_budget(recipe, prepared[BASE]) if prepared else recipe
            # A variant with nothing to train on should fail now, not hours later.
            plan_recipe(recipe, artifacts, start)
            if not prepared or _exclude_keys(recipe) != _exclude_keys(prepared[BASE].recipe):
                resolve_exclusions(recipe, artifacts["dedup"], artifacts["clean"])  # checks the ids
        except QuartzError as error:
            raise QuartzError(f"In the variant '{name}': {error}") from error
        prepared[name] = PreparedVariant(recipe, artifacts, start)
    return prepared, held_out


def _exclude_keys(recipe: Recipe) -> list[list[str] | str | None]:
    return [phase.exclude for phase in recipe.phases]


def _as_list(paths: str | list[str]) -> list[str]:
    return [paths] if isinstance(paths, str) else paths


def _with_tables(recipe: Recipe, **tables: object) -> Recipe:
    return parse_recipe(recipe_tables(recipe) | tables, recipe.folder)


def _withholding(recipe: Recipe, paths: list[str]) -> Recipe:
    """Withhold `paths` in place of a validation split, which would differ between variants."""
    withhold = [*_as_list(recipe.validation.withhold), *paths]
    return _with_tables(recipe, validation={"share": 0, "withhold": withhold})


def _match_token_budget(recipe: Recipe, base: PreparedVariant) -> Recipe:
    """Give each phase the base's number of tokens, unless the variant sets another length."""
    phases, plans = recipe_tables(recipe)["phases"], plan_recipe(*base).schedule.plans
    for phase, varied, original, plan in zip(
        phases, recipe.phases, base.recipe.phases, plans, strict=False
    ):
        if (varied.steps, varied.tokens, varied.epochs) == (
            original.steps,
            original.tokens,
            original.epochs,
        ):
            phase.pop("steps", None)
            phase.pop("epochs", None)
            phase["tokens"] = plan.steps * plan.batch_tokens
    return _with_tables(recipe, phases=phases)


_HELD_OUT_VERSION = 1
MEASURED_FILE, WITHHELD_FILE = "measured.parquet", "withheld.parquet"

_MAX_BYTES = 2**20  # that are measured, of each set
_MIN_DOCUMENTS = 16  # among which those bytes are shared, if the set has so many
_SAMPLE = 10_000, 2**28  # documents and bytes, from which a given set's are taken


def build_held_out(
    run: Run, base: StageArtifacts, held_out_sources: Mapping[str, Source]
) -> Artifact:
    """Store the text to measure on: the given sets, or else the base's validation split."""
    inputs = {name: artifact.digest() for name, artifact in by_stage_name(base).items()}
    for name, source in held_out_sources.items():
        inputs |= plan_source(name, source, Path.cwd(), run.digest_cache).inputs
    cache_key = CacheKey(
        "ablation-held-out", _HELD_OUT_VERSION, {"sets": list(held_out_sources)}, inputs
    )
    return run.store.find_or_make(cache_key, partial(_write_held_out, base, held_out_sources))


def read_held_out(held_out: Artifact) -> dict[str, list[str]]:
    """Read the texts of each held-out set."""
    sets: dict[str, list[str]] = {}
    for row in pq.read_table(held_out.folder / MEASURED_FILE).to_pylist():
        sets.setdefault(row["set"], []).append(row["text"])
    return sets


def _write_held_out(
    base: StageArtifacts, held_out_sources: Mapping[str, Source], folder: Path
) -> StageOutput:
    sets: dict[str, list[str]] = {
        name: sample_source(name, source, Path.cwd(), *_SAMPLE).records["text"].to_pylist()
        for name, source in held_out_sources.items()
    }
    if blank := [name for name, texts in sets.items() if not any(map(str.strip, texts))]:
        raise QuartzError(f"--held-out: '{blank[0]}' holds no text. Give another, or leave it out.")
    untrained: list[str] = []
    for shard in corpus_shards(base["dedup"]):
        for documents in shard.read(["id", "text"]):
            untrained += documents["id"].filter(pc.not_equal(documents["split"], TRAIN)).to_pylist()
            sets.setdefault(shard.source, []).extend(
                filter_split(documents, VALIDATION)["text"].to_pylist()
            )
    rows = [{"set": name, "text": text} for name in sets for text in _sample_prefixes(sets[name])]
    if not rows:
        raise QuartzError(
            "There is no held-out text to measure on. Give --held-out, or raise validation.share."
        )
    pq.write_table(pa.Table.from_pylist(rows), folder / MEASURED_FILE)
    withheld = dict.fromkeys(
        [*(row["text"] for row in rows), *_raw_and_cleaned_texts(base, untrained)]
    )
    pq.write_table(pa.table({"text": list(withheld)}), folder / WITHHELD_FILE)
    (folder / WITHHELD_FILE).chmod(0o600)  # it has unmasked text, as the audit does
    return StageOutput({})


def _sample_prefixes(texts: list[str]) -> Iterator[str]:
    """Yield the prefixes of randomly drawn texts, up to the byte budget of a set."""
    texts = [text for text in texts if text.strip()]
    left = _MAX_BYTES
    for number in seeded_permutation(len(texts), "held-out"):
        prefix = texts[number].encode()[: _MAX_BYTES // min(len(texts), _MIN_DOCUMENTS)]
        yield prefix.decode(errors="ignore")
        if (left := left - len(prefix)) <= 0:
            return


def _raw_and_cleaned_texts(base: StageArtifacts, ids: list[str]) -> Iterator[str]:
    """Yield these documents and their removed duplicates, each both cleaned and raw.

    With its boilerplate, a raw page can be too unlike its article to match as a near duplicate.
    """
    wanted = survivors = pa.array(ids, pa.string())
    for _, file, _ in base["dedup"].named_files("removed/"):
        removed = pq.read_table(file, columns=["id", "duplicate_of"])
        copies = removed["id"].filter(pc.is_in(removed["duplicate_of"], survivors))
        wanted = pa.concat_arrays([wanted, *copies.chunks])
    chosen = pc.field("id").isin(wanted)
    for part in base["clean"].parts_with("cleaned/"):
        kept, audit = (
            pq.read_table(part.folder / file, columns=["id", column], filters=chosen)
            for file, column in ((CLEANED_FILE, "text"), (AUDIT_FILE, "edits"))
        )
        for text, edits in zip(kept["text"].to_pylist(), audit["edits"].to_pylist(), strict=True):
            yield from (text, undo_edits(text, edits))
