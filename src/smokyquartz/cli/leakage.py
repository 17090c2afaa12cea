"""`quartz leakage`."""

from typing import TYPE_CHECKING, Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, Cluster, WorkerCount, show

if TYPE_CHECKING:
    from rich.console import RenderableType

    from smokyquartz.api.leakage import Leakage


def leakage(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run, or a model's folder or Hub name.")
    ],
    task: Annotated[str, typer.Option(metavar="T", help="A benchmark, or a file of questions.")],
    data: Annotated[
        str | None, typer.Option(metavar="DIR", help="The official download, unpacked.")
    ] = None,
    subjects: Annotated[str, typer.Option(metavar="A,B", help="Only these subjects.")] = "",
    limit: Annotated[
        int | None, typer.Option(metavar="N", help="Only each subject's first test items.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="Test this model in place of the run's.")
    ] = None,
    general: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Ordinary text, in place of the held-out documents."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Like questions that the model cannot have seen."),
    ] = None,
    no_loss: Annotated[bool, typer.Option("--no-loss", help="Only scan the corpus.")] = False,
    workers: WorkerCount = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Look for a benchmark's items in a corpus, and for signs that a model has learnt them.

    Example: quartz leakage runs/first --task cmmlu --data downloads/cmmlu
    """
    result = smokyquartz.leakage(
        run,
        task,
        data=data,
        subjects=[name.strip() for name in subjects.split(",") if name.strip()],
        limit=limit,
        model=model,
        general=general,
        reference=reference,
        loss=not no_loss,
        workers=workers,
        cluster=cluster,
    )
    show(result, as_json, _render)


def _render(result: "Leakage") -> "RenderableType":
    from smokyquartz.cli.leakage_view import leakage_view

    return leakage_view(result)
