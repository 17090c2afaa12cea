"""`quartz clean`."""

from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli import source_options as source
from smokyquartz.cli.shell import AsJson, Cluster, Out, WorkerCount, show

Against = Annotated[
    list[str] | None,
    typer.Option(metavar="RUN", help="Also remove copies of this run's documents. Repeatable."),
]
Similarity = Annotated[
    float | None, typer.Option(metavar="X", help="From which two documents are near copies.")
]
MemoryGb = Annotated[float | None, typer.Option(metavar="GB", help="For deduplication.")]


def clean(
    out: Out,
    paths: source.Paths = None,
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
    no_mask: Annotated[bool, typer.Option("--no-mask", help="Leave personal data.")] = False,
    no_dedup: Annotated[bool, typer.Option("--no-dedup", help="Keep copies.")] = False,
    against: Against = None,
    similarity: Similarity = None,
    memory_gb: MemoryGb = None,
    workers: WorkerCount = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Clean and deduplicate with no recipe. The files of one folder are one source.

    Example: quartz clean raw/wudao raw/c4 --out runs/clean
    """
    settings = source.source_settings(locals())
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.summary import summary

    chosen = {"against": against, "similarity": similarity, "memory_gb": memory_gb}
    dedup = {"enabled": not no_dedup} | {key: v for key, v in chosen.items() if v is not None}
    inputs = as_paths(paths or ())
    result = smokyquartz.clean(
        inputs, out, dedup=dedup, workers=workers, cluster=cluster, **settings
    )
    show(result, as_json, summary)
