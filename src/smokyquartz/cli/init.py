"""`quartz init`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import smokyquartz
from smokyquartz.cli import source_options as source
from smokyquartz.cli.shell import AsJson, show


@source.with_source_options
def init(
    paths: source.Paths = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The recipe.")] = Path("recipe.toml"),
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write a commented recipe for these files, sized to the data and to this machine.

    Each path is a source, so give raw/* to mix the parts of a folder.

    Example: quartz init raw/wudao raw/c4 raw/starcoder
    """
    settings = source.source_settings(options)
    from smokyquartz.progress import printable

    draft = smokyquartz.init(paths or (), out, **settings)
    next_step = f"Wrote {out}. Next: quartz build {shlex.quote(str(out))} --out runs/first"
    show(draft, as_json, lambda draft: printable(f"{draft.text}\n{next_step}"))
