"""`quartz why`."""

from functools import partial
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, show
from smokyquartz.cli.trail_options import RunFolder, StoredModel


def why(
    run: RunFolder,
    record: Annotated[str, typer.Argument(metavar="ID", help="An id, a URL, or FILE:ROW.")],
    raw: Annotated[bool, typer.Option("--raw", help="Do not mask personal data.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Shorten nothing.")] = False,
    model: StoredModel = None,
    as_json: AsJson = False,
) -> None:
    """Tell one record's story: its raw text, edits, signals, verdict and training steps.

    Example: quartz why runs/demo zh_web.jsonl:3
    """
    from smokyquartz.cli.story_view import story_view

    story = smokyquartz.why(run, record, raw=raw, model=model)
    show(story, as_json, partial(story_view, full=full))
