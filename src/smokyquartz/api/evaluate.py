"""Score models on benchmarks."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from os import PathLike, fspath
from pathlib import Path

from pydantic import ValidationError

from smokyquartz.errors import QuartzError, writing_to
from smokyquartz.evaluation.batch import ItemResult
from smokyquartz.evaluation.examination import Examined, plan_examination
from smokyquartz.evaluation.model_files import find_model_files, model_of_run
from smokyquartz.evaluation.scores import Scores, summarise
from smokyquartz.locate import InRun
from smokyquartz.progress import shown
from smokyquartz.recipe.evaluate import Evaluate, Precision, Protocol
from smokyquartz.reporting.findings import Finding, about_model, command_line
from smokyquartz.reporting.stage import add_to_report
from smokyquartz.store.entries import Store
from smokyquartz.store.files import digest_json
from smokyquartz.store.memo import Memo
from smokyquartz.tasks.catalog import find_tasks
from smokyquartz.tasks.items import as_file_name

Names = str | PathLike[str] | Sequence[str | PathLike[str]]


@dataclass(frozen=True)
class TaskResult(Scores):
    protocol: str
    precision: str
    digest: str  # of the task's files
    file: Path  # Parquet: the items, with their prompts whole
    items: list[ItemResult]


@dataclass(frozen=True)
class Evaluation:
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
    protocol: Protocol = "official",
    shots: int | None = None,
    context: int | None = None,
    chat: bool | None = None,
    precision: Precision | None = None,
    devices: int | None = None,
    out: str | PathLike[str] = "evaluations",
    progress: bool = True,
) -> Evaluation:
    """Score runs, checkpoints (`RUN@PHASE:STEP`), model folders or Hub names.

    A task is a benchmark's name or a file, either with a form: `mmlu:cloze`, `notes.txt:bpb`.
    Finished batches are kept in `out`, so the same call again resumes. The scores of a run's
    model are added to its report.
    """
    try:
        settings = Evaluate(
            tasks=_listed(tasks),
            data=None if data is None else fspath(data),
            subjects=_listed(subjects),
            limit=limit,
            protocol=protocol,
            shots=shots,
            context=context,
            chat=chat,
            precision=precision,
        )
    except ValidationError as error:
        fault = error.errors()[0]
        raise QuartzError(f"--{fault['loc'][0]} {fault['msg'].removeprefix('Input ')}.") from None
    if not (names := _listed(models)) or not settings.tasks:
        raise QuartzError("Give a model and a task, as in `quartz eval RUN --task mmlu`.")
    with shown(progress):
        in_runs = [*map(model_of_run, names)]  # as they are now: a build may go on meanwhile
        with writing_to(Path(out)):
            results = _score(names, settings, devices, Path(out))
        for model, scored in zip(in_runs, results, strict=True):
            if model:
                add_to_report(model.run, _findings(model, settings, scored))
    first, *others = (Evaluation(*pair, []) for pair in zip(names, results, strict=True))
    return Evaluation(first.model, first.tasks, others)


def _score(
    names: Sequence[str], settings: Evaluate, devices: int | None, out: Path
) -> list[dict[str, TaskResult]]:
    store, protocol = Store(out.absolute() / ".store"), settings.protocol
    memo = Memo(store.root / "memo.json")
    with tempfile.TemporaryDirectory() as scratch:
        files = [find_model_files(name, protocol, memo, Path(scratch)) for name in names]
        tasks = [
            task.load() for task in find_tasks(settings.tasks, settings.data, Path.cwd(), memo)
        ]
        plans = [plan_examination(model, tasks, settings) for model in files]
        memo.save()
        results = []
        for name, plan in zip(names, plans, strict=True):
            done, own = plan.run(store, devices, name), out / _folder_name(name)
            results.append({each.task.name: _result(each, own, protocol) for each in done})
    return results


def _folder_name(model: str) -> str:
    """`runs/a` and `runs-a` read alike, so a name that had to change ends in its digest."""
    plain = as_file_name(model)
    return plain if plain == model else f"{plain or 'model'}-{digest_json(model)[:8]}"


def _findings(model: InRun, settings: Evaluate, scored: dict[str, TaskResult]) -> list[Finding]:
    options = settings.model_dump(exclude={"tasks", "data"}, exclude_defaults=True)
    command, (name, phase) = command_line("eval", options), about_model(model)
    keys = [field.name for field in fields(Scores)]
    return [
        Finding(command, task, name, {"scores": {key: vars(own)[key] for key in keys}}, phase)
        for task, own in scored.items()
    ]


def _listed(given: Names) -> list[str]:
    names = [given] if isinstance(given, str | PathLike) else given
    return list(dict.fromkeys(fspath(name) for name in names))


def _result(examined: Examined, folder: Path, protocol: Protocol) -> TaskResult:
    file = folder / examined.file_name
    items = examined.gather(file)
    return TaskResult(
        **vars(summarise(examined.task, items, protocol)),
        protocol=protocol,
        precision=", ".join(sorted({part.facts["precision"] for part in examined.parts})),
        digest=examined.task.digest,
        file=file,
        items=items,
    )
