"""Train and measure each variant with each seed. What is finished is never done again."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from smokyquartz import progress
from smokyquartz.ablation.corpora import Builder, Prepared
from smokyquartz.ablation.held_out import MEASURED, measured_sets
from smokyquartz.errors import QuartzError
from smokyquartz.pipeline import course_of
from smokyquartz.store.entries import Entry, Output
from smokyquartz.store.run import Run
from smokyquartz.store.spec import Spec
from smokyquartz.training.parallel.layout import Layout
from smokyquartz.training.stage import train_stage
from smokyquartz.workers import Workers, report_share

VERSION = 1
_BYTES_PER_TOKEN = 4  # roughly, for the progress bar


class Outcome(NamedTuple):
    training: str  # its key
    model: Path
    trained: dict[str, int]  # tokens by source
    available: dict[str, int]
    bits_per_byte: dict[str, float]
    tasks: dict[str, float]


class _Trial(NamedTuple):
    name: str
    variant: Prepared  # with this trial's seed


def run_trials(
    variants: Mapping[str, Prepared],
    seeds: Sequence[int],
    held_out: Entry,
    folder: Path,
    pool: Workers,
    layout: Layout,
) -> dict[str, list[Outcome]]:
    """Trials that start alike share a run under `folder`, and so share those steps."""
    runs: dict[Path, list[_Trial]] = {}
    sizes: dict[Path, int] = {}
    for seed in seeds:
        for name, (recipe, done) in variants.items():
            seeded = Prepared(recipe.model_copy(update={"seed": seed}), done)
            course = course_of(*seeded)
            run = folder / course.key_at(recipe.phases[0].name, 1)
            runs.setdefault(run, []).append(_Trial(name, seeded))
            tokens = sum(plan.steps * plan.batch_tokens for plan in course.schedule.plans)
            sizes[run] = tokens * _BYTES_PER_TOKEN
    results = pool.map(
        partial(_in_one_run, held_out, layout), [*runs.items()], [*sizes.values()], "train"
    )
    outcomes = {
        (trial.name, trial.variant.recipe.seed): outcome
        for trials, own in zip(runs.values(), results, strict=True)
        for trial, outcome in zip(trials, own, strict=True)
    }
    return {name: [outcomes[name, seed] for seed in seeds] for name in variants}


def _in_one_run(held_out: Entry, layout: Layout, task: tuple[Path, list[_Trial]]) -> list[Outcome]:
    run, outcomes = Run(task[0]), []
    with Workers(1, run.store.scratch) as workers, run.locked():
        for name, variant in task[1]:
            title = f"'{name}' with seed {variant.recipe.seed}"
            progress.say(f"Training {title}")
            try:
                outcomes.append(_outcome(Builder(run, workers), variant, held_out, layout))
            except QuartzError as error:
                raise QuartzError(f"In the variant {title}: {error}") from error
            report_share(len(outcomes) / len(task[1]))
    return outcomes


def _outcome(builder: Builder, variant: Prepared, held_out: Entry, layout: Layout) -> Outcome:
    recipe, done = variant
    trained = builder.finish(train_stage(course_of(recipe, done), builder.run, layout))
    last, store = recipe.phases[-1].name, builder.run.store
    model = trained.parts[-1].folder / "models" / last
    inputs = {"the model": trained.spec.key, "the held-out text": held_out.digest(MEASURED)}
    spec = Spec("ablation-scores", VERSION, inputs=inputs)
    scores = store.find(spec) or store.make(spec, partial(_measure, model, held_out))
    tasks = {}
    if recipe.evaluate.tasks:
        *_, tasks = (
            builder.stage("evaluate", recipe, done | {"train": trained}).facts["phases"].values()
        )
    sources, phases = done["encode"].facts["sources"], trained.facts["phases"].values()
    return Outcome(
        training=trained.spec.key,
        model=model,
        trained={name: sum(phase["tokens"].get(name, 0) for phase in phases) for name in sources},
        available={name: source["tokens"] for name, source in sources.items()},
        bits_per_byte=scores.facts,
        tasks={name: summary["score"] for name, summary in tasks.items()},
    )


def _measure(folder: Path, held_out: Entry, _: Path) -> Output:
    from smokyquartz.evaluation.models import open_model  # torch takes seconds to import

    model = open_model(folder)
    return Output(
        {
            name: float(sum(model.losses(texts)[0]) / math.log(2) / len("".join(texts).encode()))
            for name, texts in measured_sets(held_out).items()
        }
    )
