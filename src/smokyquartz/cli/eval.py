"""`quartz eval`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, show
from smokyquartz.cli.task_options import Data, Limit, Subjects, comma_list

_MODELS = "Runs, RUN@PHASE, checkpoints (RUN@PHASE:STEP), model folders or Hub names."
_TASKS = (
    "mmlu, cmmlu, ceval, bbh, longbench, narrativeqa, needle or a file of questions. Other forms "
    "are EXAM:cloze, bbh:cot and, for bits per byte, PATH:bpb. Repeat it, or use commas."
)


def _count(help: str, default: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="N", help=help, show_default=default)
    return option


def evaluate(
    models: Annotated[list[str], typer.Argument(metavar="MODEL", help=_MODELS)],
    task: Annotated[list[str], typer.Option(metavar="T", help=_TASKS)],
    data: Data = None,
    subjects: Subjects = "",
    limit: Limit = None,
    protocol: Annotated[
        Literal["official", "lm-eval"], typer.Option(help="Whose prompts and marking.")
    ] = "official",
    shots: Annotated[int | None, _count("Worked examples in a prompt.", "the task's")] = None,
    context: Annotated[
        int | None, _count("Tokens for a prompt and its answer.", "the model's")
    ] = None,
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--no-chat",
            help="Ask about long texts in the chat template.",
            show_default="if tuned for chat",
        ),
    ] = None,
    precision: Annotated[
        Literal["fp32", "bf16"] | None,
        typer.Option(help="Of the model.", show_default="bf16 on a GPU, else fp32"),
    ] = None,
    devices: Annotated[
        int | None, _count("GPUs, or else processes, to share the work.", "all GPUs")
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where prompts, outputs and finished work are kept.")
    ] = Path("evaluations"),
    as_json: AsJson = False,
) -> None:
    """Score models on benchmarks. Run it again to resume.

    Example: quartz eval runs/demo HuggingFaceTB/SmolLM2-135M --task mmlu:cloze,cmmlu --limit 20
    """
    from smokyquartz.cli.score_summary import evaluation_view

    result = smokyquartz.evaluate(
        models,
        [
            name
            for given in task
            for name in ([given] if Path(given).exists() else comma_list(given))
        ],
        data=data,
        subjects=comma_list(subjects),
        limit=limit,
        protocol=protocol,
        shots=shots,
        context=context,
        chat=chat,
        precision=precision,
        devices=devices,
        out=out,
    )
    show(result, as_json, evaluation_view)
