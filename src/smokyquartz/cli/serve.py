"""`quartz serve`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, show


def serve(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    port: Annotated[int, typer.Option(metavar="N", help="On 127.0.0.1; 0 is any free one.")] = 8765,
    build_index: Annotated[
        bool, typer.Option("--build-index", help="First build the index, if the run has none.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Explore a run in the browser: traces, records, removals and the batches behind the loss.

    Example: quartz serve runs/demo
    """
    from smokyquartz.cli.tables import unbroken

    with smokyquartz.serve(run, port=port, build_index=build_index) as explorer:
        line = unbroken(f"Open {explorer.url} (Ctrl-C stops it).")
        show({"url": explorer.url}, as_json, lambda _: line)
        sys.stdout.flush()
        with suppress(KeyboardInterrupt):
            explorer.wait()
