"""`quartz leakage`."""

from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, Cluster, WorkerCount, show
from smokyquartz.cli.task_options import Data, Limit, Subjects, comma_list


def leakage(
    run: Annotated[
        str,
        typer.Argument(
            metavar="RUN", help="A run, RUN@PHASE[:STEP], or a model's folder or Hub name."
        ),
    ],
    task: Annotated[str, typer.Option(metavar="T", help="One benchmark, or a file of questions.")],
    data: Data = None,
    subjects: Subjects = "",
    limit: Limit = None,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="Test this model in place of the run's.")
    ] = None,
    general: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Ordinary text, in place of the held-out documents."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Questions like the task's that the model cannot have seen."
        ),
    ] = None,
    no_loss: Annotated[bool, typer.Option("--no-loss", help="Only scan the corpus.")] = False,
    workers: WorkerCount = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Look for a benchmark's items in a corpus, and for signs that a model has learnt them.

    Example: quartz leakage runs/first --task cmmlu --data downloads/cmmlu
    """
    from smokyquartz.cli.leakage_view import leakage_view

    result = smokyquartz.leakage(
        run,
        task,
        data=data,
        subjects=comma_list(subjects),
        limit=limit,
        model=model,
        general=general,
        reference=reference,
        loss=not no_loss,
        workers=workers,
        cluster=cluster,
    )
    show(result, as_json, leakage_view)
