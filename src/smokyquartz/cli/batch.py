"""`quartz batch`."""

from functools import partial
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, show
from smokyquartz.cli.trail_options import PhaseName, RunFolder, StoredModel


def batch(
    run: RunFolder,
    step: Annotated[int, typer.Option(metavar="N", help="Counted from 1 in each phase.")],
    phase: PhaseName = None,
    full: Annotated[bool, typer.Option("--full", help="Show each text whole.")] = False,
    model: StoredModel = None,
    as_json: AsJson = False,
) -> None:
    """Show the documents of one step, such as that of a spike in the loss.

    Example: quartz batch runs/demo --phase base --step 12
    """
    from smokyquartz.cli.trace_view import batch_view

    # A program needs the very text that was trained on, which is that of `corpus/`.
    result = smokyquartz.batch(run, step=step, phase=phase, raw=as_json, model=model)
    show(result, as_json, partial(batch_view, full=full))
