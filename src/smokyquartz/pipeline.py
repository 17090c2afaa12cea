"""The order of the stages, and the only place where they are wired together."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from smokyquartz import progress
from smokyquartz.cleaning.stage import clean_stage
from smokyquartz.dedup.stage import dedup_stage
from smokyquartz.errors import QuartzError, suggestion
from smokyquartz.evaluation.stage import check_evaluation, evaluate_stage
from smokyquartz.index.stage import index_stage
from smokyquartz.recipe import Recipe
from smokyquartz.recipe.training import Training
from smokyquartz.reporting.outputs import Outputs
from smokyquartz.reporting.public_recipe import public_recipe
from smokyquartz.reporting.stage import publish_report, report_stage
from smokyquartz.store.entries import Entry
from smokyquartz.store.files import Json
from smokyquartz.store.run import Run
from smokyquartz.store.spec import Spec
from smokyquartz.store.stage import Stage, Workshop, watched
from smokyquartz.tokenizer.stage import tokenizer_stage
from smokyquartz.tokens.encode import encode_stage
from smokyquartz.training.course import Course, plan_course
from smokyquartz.training.history import protect_trained_steps, record_training
from smokyquartz.training.parallel.layout import Layout
from smokyquartz.training.stage import train_stage
from smokyquartz.workers import Workers

Done = Mapping[str, Entry]  # the outputs of the stages so far


def _prepare(
    name: str, recipe: Recipe, run: Run, done: Done, layout: Layout | None = None
) -> Stage:
    memo, devices = run.memo, layout.devices // layout.nodes if layout else 1
    stages: dict[str, Callable[[], Stage]] = {
        "clean": lambda: clean_stage(recipe, memo),
        "dedup": lambda: dedup_stage(recipe, done["clean"], run),
        "tokenizer": lambda: tokenizer_stage(recipe, done["dedup"], memo),
        "encode": lambda: encode_stage(done["dedup"], done["tokenizer"]),
        "train": lambda: train_stage(course_of(recipe, done), run, layout),
        "evaluate": lambda: evaluate_stage(recipe, done["dedup"], done["train"], memo, devices),
        "index": lambda: index_stage(recipe.index, done["dedup"]),
        "report": lambda: report_stage(outputs_of(recipe, run, done)),
    }
    return watched(stages[name], memo)


STAGES = {
    name: partial(_prepare, name)
    for name in ("clean", "dedup", "tokenizer", "encode", "train", "evaluate", "index", "report")
}

# Each public folder, and the stages whose files it shows.
PUBLIC = {
    "corpus": ["dedup"],
    "removed": ["clean", "dedup"],
    "audit": ["clean", "dedup"],
    "quality": ["clean"],
    "tokenizer": ["tokenizer"],
    "evaluation": ["evaluate"],
}


@dataclass(frozen=True)
class StageReport:
    reason: str | None  # why it ran; None if it was finished already
    seconds: float
    facts: Json


def course_of(recipe: Recipe, done: Done) -> Course:
    return plan_course(recipe, recipe.groups, done["tokenizer"], done["encode"])


def outputs_of(recipe: Recipe, run: Run, done: Done) -> Outputs:
    return Outputs(public_recipe(recipe), done, partial(course_of, recipe, done), run.store)


def stages_until(last: str | None) -> list[str]:
    names = list(STAGES)
    if last is not None and last not in names:
        raise QuartzError(f"--until: there is no stage '{last}'. {suggestion(last, names)}")
    return names[: names.index(last) + 1] if last else names


def why_run(run: Run, spec: Spec) -> str:
    """The reason to give for a stage whose output is not in the store."""
    earlier = run.last_spec(spec.name)
    if earlier is None:
        return "not built yet"
    return spec.changes_since(earlier) or "a stored file is missing or damaged"


def run_stages(
    recipe: Recipe,
    run: Run,
    until: str | None,
    retrain: bool,
    worker_count: int | None,
    cluster: str | None,
    layout: Layout | None = None,
) -> dict[str, StageReport]:
    """Run what is not finished, and bring the run's public folders up to date."""
    wanted = stages_until(until)
    done: dict[str, Entry] = {}
    reports, nodes = {}, layout.nodes if layout else 1
    if "evaluate" in wanted:
        check_evaluation(recipe, run.memo)
    with Workers(worker_count, run.store.scratch, cluster) as workers, run.locked():
        current = run.note("current")
        for name, prepare in STAGES.items():
            # Beyond `until` nothing runs, but what the run has stays for as long as it is valid.
            if name not in wanted and name not in current:
                break
            started, reason = time.monotonic(), None
            stage = prepare(recipe, run, done, layout)
            run.memo.save()
            if not (entry := run.store.find(stage.spec)):
                # Only training is work for several nodes. What follows it is for a later build.
                if name not in wanted or (nodes > 1 and "train" in done):
                    break
                reason = why_run(run, stage.spec)
                if name == "train" or "train" in done:  # a model must not wait on a later stage
                    _publish(recipe, run, done, retrain, will_train=True)
                elif nodes > 1:
                    raise QuartzError(
                        f"The stage '{name}' is not finished ({reason}), and {nodes} nodes "
                        "would wait for it. First run `quartz build RECIPE --out "
                        f"{run.folder} --until encode`, without torchrun."
                    )
                if name != "evaluate" or recipe.evaluate.tasks:
                    progress.say(f"Running {name}" + f" ({reason})" * bool(run.last_spec(name)))
                entry = run.store.make(stage.spec, partial(stage.run, Workshop(run.store, workers)))
            done[name] = entry
            reports[name] = StageReport(reason, time.monotonic() - started, entry.facts)
        _publish(recipe, run, done, retrain, will_train="train" in done)
    return {name: report for name, report in reports.items() if name in wanted}


def _publish(recipe: Recipe, run: Run, done: Done, retrain: bool, will_train: bool) -> None:
    """The check on trained steps comes first, so that a refusal leaves the run as it was."""
    has_course = "encode" in done and (will_train or run.note("trainings"))
    course = course_of(recipe, done) if has_course else None
    protect_trained_steps(run, course, done, retrain)
    if course and will_train:
        record_training(run, course, done)
    outputs = outputs_of(recipe, run, done)
    notes: Json = {"recipe": outputs.recipe}
    if "encode" in done:  # from here on, the run's batches can be made without the recipe
        notes["training"] = recipe.model_dump(
            include=set(Training.model_fields), exclude_unset=True
        )
        notes["groups"] = recipe.groups
    run.record(done.values(), **notes)
    for folder, stages in PUBLIC.items():
        run.publish(folder, *(done[stage] for stage in stages if done.keys() >= set(stages)))
    publish_report(run, outputs)  # and the models, with their cards
