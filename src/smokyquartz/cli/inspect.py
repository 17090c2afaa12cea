"""`quartz inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import smokyquartz
from smokyquartz.cli import source_options as source
from smokyquartz.cli.shell import AsJson, show


@source.with_source_options
def inspect(
    paths: source.Paths = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write plots here.")] = None,
    sample: Annotated[int, typer.Option(metavar="N", help="Documents from each source.")] = 2000,
    good: source.Good = None,
    scorer: source.Scorer = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show what is in a source and what cleaning would remove. Each path is a column.

    Example: quartz inspect raw/c4 raw/fineweb-edu --html compared.html
    """
    settings = source.source_settings(options | {"good": good, "scorer": scorer})
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.inspection_view import inspection_view

    result = smokyquartz.inspect(as_paths(paths or ()), sample=sample, html=html, **settings)
    show(result, as_json, inspection_view)
