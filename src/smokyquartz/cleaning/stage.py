"""The clean stage: the scorer if there is one, and then each shard of each source."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from smokyquartz.cleaning.judge import Cleaner
from smokyquartz.cleaning.scoring import check_scores, refuse_unscored, scorer_spec, stored_scorer
from smokyquartz.cleaning.shards import Task, add_up, clean_shard
from smokyquartz.quality.ranks import RANKED_COLUMNS, ranking_of
from smokyquartz.quality.scorer import FILES, FOLDER, load_scorer
from smokyquartz.recipe import Recipe, Source
from smokyquartz.sources.shards import SourcePlan, plan_source
from smokyquartz.store.entries import Entry, Output
from smokyquartz.store.files import Json, digest_json, link
from smokyquartz.store.memo import Memo
from smokyquartz.store.spec import Spec
from smokyquartz.store.stage import Job, Stage, Workshop

VERSION = 2


def clean_stage(recipe: Recipe, memo: Memo) -> Stage:
    check_scores(recipe)
    plans, settings, inputs = {}, {}, dict[str, str]()
    for name, source in recipe.sources.items():
        cleaner = Cleaner(name, source, recipe.folder)
        plans[name] = plan = plan_source(name, source, recipe.folder, memo)
        settings[name] = plan.settings | cleaner.settings
        inputs |= plan.inputs | cleaner.inputs(memo)
    whole: Json = {"sources": settings, "order": list(plans)}
    scoring = scorer_spec(recipe, recipe.quality, memo) if recipe.quality else None
    if scoring:
        whole, inputs = whole | scoring.settings, inputs | scoring.inputs
    spec = Spec("clean", VERSION, whole, inputs)
    return Stage(spec, partial(_run, recipe, memo, plans, scoring))


def _run(
    recipe: Recipe,
    memo: Memo,
    plans: dict[str, SourcePlan],
    scoring: Spec | None,
    workshop: Workshop,
    folder: Path,
) -> Output:
    stored = stored_scorer(recipe, scoring, workshop.store) if scoring else None
    scorer = load_scorer(stored.folder / FOLDER) if stored else None

    def jobs(name: str, source: Source, ranked: Sequence[Entry] = ()) -> list[Job[Task]]:
        cleaner = Cleaner(name, source, recipe.folder)
        cleaner.prepare()
        inputs = cleaner.inputs(memo)
        if stored and not source.score_field:
            cleaner.scorer, inputs["the scorer"] = scorer, stored.digest()
        if own := [part for part in ranked if part.facts["source"] == name]:
            files = (part.folder / "audit/clean.parquet" for part in own)
            cleaner.ranking = ranking_of(pq.read_table(f, columns=RANKED_COLUMNS) for f in files)
            inputs["the ranks"] = digest_json(cleaner.ranking.marks)
        return [
            Job(
                Spec("clean-part", VERSION, {"shard": shard.identity, **cleaner.settings}, inputs),
                Task(shard, cleaner),
                shard.size,
            )
            for shard in plans[name].shards
        ]

    # A top share is known only once the whole source has been scored, so that one is cleaned twice.
    first = {n: s.without("top_share") for n, s in recipe.sources.items() if s.uses("top_share")}
    ranked = workshop.make_parts(
        clean_shard, [j for n in first for j in jobs(n, first[n])], "score"
    )
    final = [job for name, source in recipe.sources.items() for job in jobs(name, source, ranked)]
    parts = workshop.make_parts(clean_shard, final, "clean")

    facts: Json = {"sources": {name: _totals(name, plan, parts) for name, plan in plans.items()}}
    for name, totals in facts["sources"].items():
        if totals["kept"] and not totals["kept_scored"] and "low_score" not in totals["removed"]:
            refuse_unscored(name, recipe.sources[name])
    if stored and scorer:
        facts["quality"] = scorer.facts
        for file in FILES:
            link(stored.folder / FOLDER / file, folder / FOLDER / file)
    return Output(facts, parts)


def _totals(name: str, plan: SourcePlan, parts: Sequence[Entry]) -> Json:
    shards = [dict(part.facts) for part in parts if part.facts["source"] == name]
    reading = plan.review([shard.pop("reading") for shard in shards])
    totals = add_up(shards)
    kind = max(totals["kinds"], key=totals["kinds"].get, default="web")
    return totals | {"kind": kind, "reading": reading}
