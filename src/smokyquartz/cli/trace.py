"""`quartz trace`."""

import sys
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, WorkerCount, show
from smokyquartz.cli.trail_options import PhaseName, RunFolder, StoredModel


def trace(
    run: RunFolder,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The text, or - for standard input.")],
    count: Annotated[
        bool, typer.Option("--count", help="Count and list the whole text as one phrase.")
    ] = False,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Search only what was trained on up to here.")
    ] = None,
    phase: PhaseName = None,
    spans: Annotated[int, typer.Option(metavar="N", help="The most spans to show.")] = 10,
    documents: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most for a span. Default: 3, or 10 with --count."),
    ] = None,
    model: StoredModel = None,
    build_index: Annotated[
        bool, typer.Option("--build-index", help="Build a missing index, even above 100 GB.")
    ] = False,
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """Find a text's longest and rarest spans in the corpus, and the steps that trained on them.

    Example: quartz trace runs/demo "The value of the last expression"
    """
    from smokyquartz.cli.trace_view import trace_view
    from smokyquartz.lineage.spans import MOST_CHARACTERS

    if text == "-":  # no more of it than shows that it is too long
        text = sys.stdin.buffer.read(8 * MOST_CHARACTERS).decode("utf-8-sig", "surrogateescape")
    result = smokyquartz.trace(
        run,
        text,
        count=count,
        phase=phase,
        step=step,
        spans=spans,
        documents=documents,
        model=model,
        build_index=build_index,
        workers=workers,
    )
    show(result, as_json, trace_view)
