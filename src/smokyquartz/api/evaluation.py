"""Score models on benchmarks, and test a corpus or a model for benchmark leakage."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from pydantic import ValidationError

from smokyquartz.core.corpus import corpus_shards
from smokyquartz.core.errors import QuartzError, writing_to
from smokyquartz.core.locate import MODEL_CONFIG_FILE, RunPhase, parse_run_phase, user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.recipe.training import EvalPrecision, EvalProtocol, EvaluateConfig
from smokyquartz.core.schema import TRAIN
from smokyquartz.core.store.artifacts import CorpusArtifact, Store
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.core.store.files import digest_json
from smokyquartz.core.store.outputs import check_output
from smokyquartz.core.store.record import is_run
from smokyquartz.core.store.run import Run
from smokyquartz.core.store.stage import StageContext
from smokyquartz.core.workers import Executor
from smokyquartz.data.benchmarks.registry import find_tasks
from smokyquartz.data.benchmarks.task import Example, Task, as_file_name, select_examples
from smokyquartz.data.decontam.scan import TaskOverlap, scan_corpus
from smokyquartz.evaluation.batches import ExampleResult
from smokyquartz.evaluation.job import TaskOutput, plan_eval_job
from smokyquartz.evaluation.loss_test import (
    LossTest,
    held_out_texts,
    run_loss_test,
    sample_passages,
)
from smokyquartz.evaluation.model_files import expand_checkpoints, find_model_files, find_run_model
from smokyquartz.evaluation.scores import TaskScores, aggregate_scores
from smokyquartz.evaluation.stage import overlap_counts
from smokyquartz.lineage.exposure import Exposure
from smokyquartz.lineage.provenance import Provenance
from smokyquartz.reporting.findings import Finding, command_line, model_name_and_inputs
from smokyquartz.reporting.stage import add_to_report
from smokyquartz.tokens.shards import token_shards

Location = str | PathLike[str]
Names = Location | Sequence[Location]


@dataclass(frozen=True)
class TaskResult(TaskScores):
    """A model's scores on one task, with the result of each example."""

    protocol: str
    precision: str
    digest: str  # of the task's files
    file: Path  # Parquet: the items, with their prompts whole
    items: list[ExampleResult]


@dataclass(frozen=True)
class Evaluation:
    """One model's results, by task."""

    model: str
    tasks: dict[str, TaskResult]
    others: list["Evaluation"]  # of the models after the first


def evaluate(
    models: Names,
    tasks: Names,
    *,
    data: str | PathLike[str] | None = None,
    subjects: str | Sequence[str] = (),
    limit: int | None = None,
    protocol: EvalProtocol = "official",
    shots: int | None = None,
    context: int | None = None,
    chat: bool | None = None,
    precision: EvalPrecision | None = None,
    devices: int | None = None,
    out: str | PathLike[str] = "evaluations",
    progress: bool = True,
) -> Evaluation:
    """Score runs, checkpoints (`RUN@PHASE:STEP`), model folders or Hub names.

    `RUN@PHASE:*` is every kept checkpoint. A task is a benchmark's name or a file, either with a
    form (`mmlu:cloze`, `notes.txt:bpb`), or one of lm_eval's, as `lm-eval:NAME` or its YAML.
    Finished batches are kept in `out`, so the same call again resumes. The scores of a run's
    model are added to its report.
    """
    options = {"protocol": protocol, "context": context, "chat": chat, "precision": precision}
    settings = eval_settings(tasks, data, subjects, limit=limit, shots=shots, **options)
    names = unique_names([name for m in unique_names(models) for name in expand_checkpoints(m)])
    if not names or not settings.tasks:
        raise QuartzError("Give a model and a task, as in `quartz eval RUN --task mmlu`.")
    with show_progress(progress):
        run_phases = [*map(find_run_model, names)]  # as they are now: a build may be running
        results = score_models(names, settings, devices, user_path(out))
        findings: dict[Path, list[Finding]] = {}  # by run, so that each report is written once
        for model, scored in zip(run_phases, results, strict=True):
            if model:
                found = _score_findings(model, settings, scored)
                findings.setdefault(model.run.folder, []).extend(found)
        for folder, found in findings.items():
            add_to_report(Run(folder), found)
    first, *others = (Evaluation(*pair, []) for pair in zip(names, results, strict=True))
    return Evaluation(first.model, first.tasks, others)


def eval_settings(
    tasks: Names, data: Location | None, subjects: str | Sequence[str], **options: Any
) -> EvaluateConfig:
    """Validate the options of a command as `[evaluate]`, and name the one that is wrong."""
    try:
        return EvaluateConfig(
            tasks=unique_names(tasks),
            data=None if data is None else fspath(data),
            subjects=unique_names(subjects),
            **options,
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        raise QuartzError(
            f"--{first_error['loc'][0]} {first_error['msg'].removeprefix('Input ')}."
        ) from None


def score_models(
    names: Sequence[str],
    settings: EvaluateConfig,
    devices: int | None,
    out: Path,
    loaded: Sequence[Task] = (),
) -> list[dict[str, TaskResult]]:
    """Score each model on the tasks of `settings` and those already `loaded`, writing to `out`."""
    store, protocol = Store(out.absolute() / ".store"), settings.protocol
    digests = DigestCache(store.root / "memo.json")
    with writing_to(out), tempfile.TemporaryDirectory() as scratch:
        files = [find_model_files(name, protocol, digests, Path(scratch)) for name in names]
        found = find_tasks(settings.tasks, settings.data, Path.cwd(), digests)
        tasks = [*(task.load() for task in found), *loaded]
        jobs = [plan_eval_job(model, tasks, settings) for model in files]
        for name, job in zip(names, jobs, strict=True):
            for task, _ in job.work:
                file = out / _folder_name(name) / TaskOutput(task, []).file_name
                check_output(file, "--out", _is_results_file)
        digests.save()
        results = []
        for name, job in zip(names, jobs, strict=True):
            outputs, folder = job.run(store, devices, name), out / _folder_name(name)
            results.append(
                {output.task.name: _task_result(output, folder, protocol) for output in outputs}
            )
    return results


def _is_results_file(path: Path) -> bool:
    return bool(pq.read_schema(path).names == [field.name for field in fields(ExampleResult)])


def _folder_name(model: str) -> str:
    """Turn a model's name into a folder name.

    `runs/a` and `runs-a` would collide, so a name that had to change ends in its digest.
    """
    plain = as_file_name(model)
    return plain if plain == model else f"{plain or 'model'}-{digest_json(model)[:8]}"


def _score_findings(
    model: RunPhase, settings: EvaluateConfig, scored: dict[str, TaskResult]
) -> list[Finding]:
    options = settings.model_dump(exclude={"tasks", "data"}, exclude_defaults=True)
    command, (name, phase) = command_line("eval", options), model_name_and_inputs(model)
    keys = [field.name for field in fields(TaskScores)]
    return [
        Finding(command, task, name, {"scores": {key: vars(result)[key] for key in keys}}, phase)
        for task, result in scored.items()
    ]


def unique_names(values: Names) -> list[str]:
    names = [values] if isinstance(values, str | PathLike) else values
    return list(dict.fromkeys(fspath(name) for name in names))


def _task_result(output: TaskOutput, folder: Path, protocol: EvalProtocol) -> TaskResult:
    file = folder / output.file_name
    items = output.write_results(file)
    return TaskResult(
        **vars(aggregate_scores(output.task, items, protocol)),
        protocol=protocol,
        precision=", ".join(sorted({part.facts["precision"] for part in output.parts})),
        digest=output.task.digest,
        file=file,
        items=items,
    )


@dataclass(frozen=True)
class Leakage:
    """The results of the overlap scan and of the loss test for one task."""

    task: str
    overlap: TaskOverlap | None  # None for a model with no run
    trained_on: list[str] | None  # those of its documents that a step has read; None if untrained
    loss: LossTest | None  # None with no model
    notes: list[str]  # of what the task's data lacks


def leakage(
    run: Location,
    task: Location,
    *,
    data: Location | None = None,
    subjects: str | Sequence[str] = (),
    limit: int | None = None,
    model: Location | None = None,
    general: Location | None = None,
    reference: Location | None = None,
    loss: bool = True,
    workers: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
) -> Leakage:
    """Scan a run's corpus for a task's items, and run the loss test on its model.

    `run` may have no model yet, name a checkpoint as `RUN@PHASE:STEP`, or be only a model's folder
    or Hub name. `model` takes the place of the run's own. `general` is ordinary text, in place of
    the held-out documents, and `reference` a file of questions that the model cannot have seen.
    What is found about a run is added to its report.
    """
    if limit is not None and limit < 1:
        raise QuartzError(f"--limit is {limit}. Give 1 or more, or leave it out.")
    names = [subjects] if isinstance(subjects, str) else list(subjects)
    corpus_run, model = _run_and_model(fspath(run), fspath(model) if model else None, loss)
    if not model and (general or reference):
        raise QuartzError("--general and --reference are for the loss test, which needs a model.")
    corpus = corpus_run.artifact("dedup") if corpus_run else None
    run_model = find_run_model(model) if model == fspath(run) else None
    with show_progress(progress):
        full_task = load_task(fspath(task), data)
        if not full_task.test:
            raise QuartzError(f"{full_task.name} has no fixed items, so it cannot leak.")
        (selected,), loss_test = select_examples([full_task], names, limit), None
        if model:
            unseen = _load_items(fspath(reference)) if reference else []
            loss_test = _run_loss_test(model, selected, _general_texts(general, corpus), unseen)
        if not (corpus_run and corpus):
            return Leakage(full_task.name, None, None, loss_test, full_task.notes)
        with scan_store(corpus_run) as store, Executor(workers, store.scratch, cluster) as pool:
            overlap = scan_corpus(StageContext(store, pool), corpus, [full_task], [selected])[
                full_task.name
            ]
        is_last_model = is_run(user_path(run)) and model in (None, fspath(run))
        trained_on = _trained_documents(corpus_run, overlap) if is_last_model else None
        result = Leakage(full_task.name, overlap, trained_on, loss_test, full_task.notes)
        options = {"subjects": names, "limit": limit, "general": general, "reference": reference}
        add_to_report(
            corpus_run,
            [_leakage_finding(command_line("leakage", options), result, corpus, run_model)],
        )
    return result


@contextmanager
def scan_store(run: Run) -> Iterator[Store]:
    """Open the run's store, in which a scan resumes, or a temporary one if it is read-only."""
    with ExitStack() as stack:
        try:
            store = stack.enter_context(run.side_store())
        except QuartzError:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context((store := Store(folder)).writing(folder, wait=False))
        yield store


def _leakage_finding(
    command: str, result: Leakage, corpus: CorpusArtifact, run_model: RunPhase | None
) -> Finding:
    """Make the report's entry. The loss test is kept only if it is of the run's own model."""
    name, phase = model_name_and_inputs(run_model) if run_model else ("", {})
    values = {
        "overlap": result.overlap and overlap_counts(result.overlap),
        "loss": asdict(result.loss) if run_model and result.loss else None,
    }
    return Finding(command, result.task, name, values, phase | {"corpus": corpus.digest("corpus/")})


def _run_and_model(name: str, model: str | None, loss: bool) -> tuple[Run | None, str | None]:
    """Resolve the run to scan and the model to test. `RUN@PHASE:STEP` names both."""
    folder, run_phase = user_path(name), parse_run_phase(name)
    run = run_phase.run if run_phase else Run(folder) if is_run(folder) else None
    if not run and (model or not loss):
        raise QuartzError(f"{name} is not a run, so it has no corpus to scan.")
    untrained = is_run(folder) and not any(folder.glob(f"models/*/{MODEL_CONFIG_FILE}"))
    return run, (model or (None if untrained else name)) if loss else None


def _general_texts(general: Location | None, corpus: CorpusArtifact | None) -> list[str]:
    if general:
        return sample_passages([item.context for item in _load_items(f"{fspath(general)}:bpb")])
    return held_out_texts(corpus) if corpus else []


def load_task(name: str, data: Location | None = None) -> Task:
    return find_tasks([name], fspath(data) if data else None, Path.cwd(), DigestCache())[0].load()


def _load_items(name: str) -> list[Example]:
    return [item for items in load_task(name).splits.values() for item in items]


def _trained_documents(run: Run, overlap: TaskOverlap) -> list[str] | None:
    """List the flagged documents that a training step has read.

    A run of less than one epoch has documents in its training split that it never read.
    """
    if not (run.last_phases and "encode" in run.record["current"]):
        return None
    exposure = Exposure(Provenance(run, None))
    if not (last := exposure.last_step):
        return None
    flagged = {id for item in overlap.flagged for id in item.documents}
    sources = {id.partition("/")[0] for id in flagged}
    corpus, read = corpus_shards(run.artifact("dedup")), list[str]()
    for source, shards in token_shards(exposure.plan.encoded, TRAIN).items():
        for shard in shards if source in sources else []:
            seen = exposure.plan.schedule.seen_tokens(source, shard, *last) > 0
            read += flagged.intersection(corpus[shard.number].ids(TRAIN).filter(seen).to_pylist())
    return sorted(read)


def _run_loss_test(
    model: Location, task: Task, general: list[str], reference: list[Example]
) -> LossTest:
    from smokyquartz.evaluation.model import load_eval_model  # torch, which a scan does without

    return run_loss_test(load_eval_model(model).mean_losses, task, general, reference)
