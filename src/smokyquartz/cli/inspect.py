"""`quartz inspect`."""

from pathlib import Path
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli import source_options as source
from smokyquartz.cli.shell import AsJson, show


def inspect(
    paths: source.Paths = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write plots here.")] = None,
    sample: Annotated[int, typer.Option(metavar="N", help="Documents from each source.")] = 2000,
    kind: source.Kind = None,
    encoding: source.Encoding = None,
    text_field: source.TextField = None,
    url_field: source.UrlField = None,
    likes_field: source.LikesField = None,
    format: source.Format = None,
    max_record_mb: source.MaxRecordMb = None,
    skip_damaged: source.SkipDamaged = False,
    hub: source.Hub = None,
    config: source.Config = None,
    split: source.Split = None,
    revision: source.Revision = None,
    limit: source.Limit = None,
    preset: source.Preset = None,
    rule: source.Rule = None,
    function: source.Function = None,
    languages: source.Languages = None,
    good: source.Good = None,
    scorer: source.Scorer = None,
    score_field: source.ScoreField = None,
    as_json: AsJson = False,
) -> None:
    """Show what is in a source and what cleaning would remove. Several are compared.

    Example: quartz inspect raw/c4 raw/fineweb-edu --html compared.html
    """
    settings = source.source_settings(locals())
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.inspection_view import inspection_view

    result = smokyquartz.inspect(as_paths(paths or ()), sample=sample, html=html, **settings)
    show(result, as_json, inspection_view)
