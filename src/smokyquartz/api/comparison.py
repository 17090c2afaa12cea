"""Compare runs: their recipes, corpora and loss curves, and their models on the same items."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from os import fspath
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

from smokyquartz.api.evaluation import (
    Location,
    Names,
    TaskResult,
    eval_settings,
    load_task,
    scan_store,
    score_models,
    unique_names,
)
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.recipe.training import EvalPrecision, EvalProtocol
from smokyquartz.core.store.outputs import check_output, is_our_page, write_output
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.stage import StageContext
from smokyquartz.core.workers import Executor
from smokyquartz.data.benchmarks.task import Task, as_file_name
from smokyquartz.data.decontam.scan import TaskOverlap, scan_corpus
from smokyquartz.evaluation.batches import ExampleResult
from smokyquartz.evaluation.model_files import find_run_model
from smokyquartz.evaluation.paired import compare_items
from smokyquartz.evaluation.unseen_text import held_out_task, without_trained_text
from smokyquartz.reporting.outputs import RunOutputs, open_outputs
from smokyquartz.reporting.run_comparison import (
    Comparison,
    ScoreComparison,
    corpus_differences,
    loss_curve,
    recipe_differences,
)

_ALL_TEXT = "all"


@dataclass(frozen=True)
class _RunModel:
    """A run that is built as far as `train`, and the phase whose model is compared."""

    name: str  # as it was given
    run: Run
    outputs: RunOutputs
    phase: str


class _Scored(NamedTuple):
    """One model's items on a task, and how they are averaged."""

    metric: str
    average: str
    items: Sequence[ExampleResult]


def compare(
    runs: Names,
    tasks: Names = (),
    *,
    text: Location | None = None,
    data: Location | None = None,
    subjects: str | Sequence[str] = (),
    limit: int | None = None,
    protocol: EvalProtocol = "official",
    shots: int | None = None,
    context: int | None = None,
    precision: EvalPrecision | None = None,
    devices: int | None = None,
    html: Location | None = None,
    out: Location = "evaluations",
    progress: bool = True,
) -> Comparison:
    """Compare runs, each as `RUN` or `RUN@PHASE`. The first is the baseline of every difference.

    The models are measured on their runs' held-out text, or on `text`, less whatever any of the
    runs has for training. They are scored on `tasks`, beside those that all their builds scored.
    `html` names a page to write. The other options are those of `evaluate`.
    """
    options = {"protocol": protocol, "context": context, "precision": precision}
    settings = eval_settings(tasks, data, subjects, limit=limit, shots=shots, **options)
    models = [*map(_open_model, unique_names(runs))]
    if len({(model.run.folder.resolve(), model.phase) for model in models}) < max(len(models), 2):
        raise QuartzError("Give two or more different runs, as in `quartz compare RUN RUN`.")
    if html:
        check_output(user_path(html), "--html", is_our_page)
    by_label = dict(zip(_labels(models), models, strict=True))
    names, notes = [model.name for model in models], [*_curve_notes(by_label)]
    scored = dict(_stored_scores(models))
    with show_progress(progress):
        candidates = load_task(f"{fspath(text)}:bpb") if text else None
        if settings.tasks:
            scored |= _by_task(score_models(names, settings, devices, user_path(out)))
        built = (task for m in models for task in m.outputs.task_scores.get(m.phase, {}))
        if unlike := ", ".join(task for task in dict.fromkeys(built) if task not in scored):
            notes.append(f"The builds did not all score {unlike} alike. Use --task to compare.")
        unseen, bits = _unseen_text(models, candidates, notes), {}
        if unseen.test:
            text_settings = eval_settings((), None, (), **options)
            results = score_models(names, text_settings, devices, user_path(out), [unseen])
            bits = _by_source(_by_task(results)[unseen.name])
    outputs = {label: model.outputs for label, model in by_label.items()}
    comparison = Comparison(
        runs=[*by_label],
        recipes=recipe_differences(outputs),
        corpora=corpus_differences(outputs),
        curves={label: loss_curve(m.outputs, m.phase) for label, m in by_label.items()},
        bits_per_byte=dict(_paired(bits, [*by_label], notes)),
        scores=dict(_paired(scored, [*by_label], notes)),
        notes=notes,
        html=user_path(html) if html else None,
    )
    if comparison.html:
        write_output(comparison.html, comparison.page(), "--html", is_our_page)
    return comparison


def _open_model(name: str) -> _RunModel:
    if not (found := find_run_model(name)) or found.step is not None:
        raise QuartzError(
            f"{name} is not a run, or RUN@PHASE. To set checkpoints or other models side by side, "
            "give them to `quartz eval`."
        )
    found.run.artifact("train")  # An outdated model may be of another corpus than the one scanned.
    return _RunModel(name, found.run, open_outputs(found.run), found.phase)


def _labels(models: Sequence[_RunModel]) -> list[str]:
    """Name each run by the fewest last parts of its path that tell them apart, to be shared."""
    folders = [model.run.folder.resolve() for model in models]
    parts = next(n for n in count(1) if len({f.parts[-n:] for f in folders}) == len({*folders}))
    return [
        Path(*folder.parts[-parts:]).as_posix()
        + (f"@{model.phase}" if model.name.endswith(f"@{model.phase}") else "")
        for folder, model in zip(folders, models, strict=True)
    ]


def _curve_notes(models: Mapping[str, _RunModel]) -> Iterator[str]:
    if len({model.outputs.stages["tokenizer"].digest() for model in models.values()}) > 1:
        yield "The tokenizers differ, so losses per token do not compare. Bits per byte do."
    if started := [n for n, m in models.items() if m.outputs.recipe.get("model", {}).get("start")]:
        yield f"{', '.join(started)}: the starting model's own training text was not scanned."


def _stored_scores(models: Sequence[_RunModel]) -> Iterator[tuple[str, list[_Scored]]]:
    """Read the items of each task that every build scored, on the same files and settings."""
    built = [model.outputs.task_scores.get(model.phase, {}) for model in models]
    for task in dict.fromkeys(task for by_task in built for task in by_task):
        stages = [
            m.outputs.stages["evaluate"] for m, b in zip(models, built, strict=True) if task in b
        ]
        conditions = [
            stage.cache_key.settings["evaluate"]
            | {"tasks": stage.cache_key.inputs[f"the task {task}"], "phases": None}
            for stage in stages
        ]
        if conditions.count(conditions[0]) < len(models):
            continue
        scored = []
        for model, stage, by_task in zip(models, stages, built, strict=True):
            file = stage.folder / "evaluation" / model.phase / f"{as_file_name(task)}.parquet"
            rows = pq.read_table(file, columns=["subject", "index", "score", "weight"]).to_pylist()
            items = [ExampleResult(**row, prompt="") for row in rows]
            scored.append(_Scored(by_task[task]["metric"], by_task[task]["average"], items))
        yield task, scored


def _unseen_text(models: Sequence[_RunModel], given: Task | None, notes: list[str]) -> Task:
    """Scan each distinct corpus for the text, and keep what no run has for training."""
    corpora = {m.outputs.stages["dedup"].digest("corpus/"): m for m in models}.values()
    task = given or held_out_task([model.outputs.stages["dedup"] for model in corpora])
    overlaps: list[TaskOverlap] = []
    for model in corpora if task.test else ():
        with scan_store(model.run) as store, Executor(None, store.scratch) as pool:
            corpus = model.outputs.stages["dedup"]
            overlaps += scan_corpus(StageContext(store, pool), corpus, [task], [task]).values()
    unseen = without_trained_text(task, overlaps) if task.test else task
    if not unseen.test:
        notes.append("No text is known to be unseen by all the runs. Give some with --text.")
    elif left_out := len(task.test) - len(unseen.test):
        notes.append(
            f"Of {len(task.test):,} texts, {left_out:,} are left out: "
            "a run has them for training, or they are too short to look for."
        )
    return unseen


def _by_task(results: Sequence[dict[str, TaskResult]]) -> dict[str, list[_Scored]]:
    return {
        task: [_Scored(r[task].metric, r[task].average, r[task].items) for r in results]
        for task in results[0]
    }


def _by_source(scored: list[_Scored]) -> dict[str, list[_Scored]]:
    """Split the texts by their source. Of several sources, all texts together come last."""
    by_source = {
        source: [s._replace(items=[i for i in s.items if i.subject == source]) for s in scored]
        for source in dict.fromkeys(item.subject for item in scored[0].items)
    }
    total = _ALL_TEXT if _ALL_TEXT not in by_source else f"({_ALL_TEXT})"
    return by_source | ({total: scored} if len(by_source) > 1 else {})


def _paired(
    scored: Mapping[str, list[_Scored]], labels: Sequence[str], notes: list[str]
) -> Iterator[tuple[str, ScoreComparison]]:
    for name, (first, *others) in scored.items():
        pairs = {
            label: paired
            for label, other in zip(labels[1:], others, strict=True)
            if other.metric == first.metric
            and (paired := compare_items(first.items, other.items, first.metric, first.average))
        }
        if any(len(s.items) != p.count for s in (first, *others) for p in pairs.values()):
            notes.append(f"{name}: the models have different items, and only shared ones count.")
        if len(pairs) < len(others):
            notes.append(
                f"{name}: a model that shares no item or metric with the first is left out."
            )
        if pairs:
            yield name, ScoreComparison(first.metric, pairs)
