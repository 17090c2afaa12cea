"""`quartz report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, show

if TYPE_CHECKING:
    from rich.console import RenderableType

    from smokyquartz.api.report import Report


def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the page here, and leave the run alone."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write report.html, one offline page of figures and tables on the finished stages.

    Example: quartz report runs/demo
    """
    show(smokyquartz.report(run, out), as_json, _render)


def _render(made: "Report") -> "RenderableType":
    from rich.console import Group

    from smokyquartz.cli.tables import unbroken

    return Group(f"The report shows {', '.join(made.stages)}:", unbroken(f"  {made.file}"))
