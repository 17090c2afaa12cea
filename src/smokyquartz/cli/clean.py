"""`quartz clean`."""

from typing import Annotated, Any

import typer

import smokyquartz
from smokyquartz.cli import source_options as source
from smokyquartz.cli.shell import AsJson, Cluster, Out, WorkerCount, show

Against = Annotated[
    list[str] | None,
    typer.Option(metavar="RUN", help="Also remove copies of this run's documents. Repeatable."),
]
Similarity = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="The Jaccard index from which two are near copies. Default: 0.8."
    ),
]
MemoryGb = Annotated[
    float | None,
    typer.Option(metavar="GB", help="Each worker's memory in deduplication. Default: 2."),
]


@source.with_source_options
def clean(
    out: Out,
    paths: source.Paths = None,
    good: source.Good = None,
    scorer: source.Scorer = None,
    no_dedup: Annotated[bool, typer.Option("--no-dedup", help="Keep copies.")] = False,
    against: Against = None,
    similarity: Similarity = None,
    memory_gb: MemoryGb = None,
    workers: WorkerCount = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Clean and deduplicate with no recipe. The files of one folder are one source.

    Example: quartz clean raw/wudao raw/c4 --out runs/clean
    """
    settings = source.source_settings(options | {"good": good, "scorer": scorer})
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.summary import summary

    chosen = {"against": against, "similarity": similarity, "memory_gb": memory_gb}
    dedup = {"enabled": not no_dedup} | {key: v for key, v in chosen.items() if v is not None}
    inputs = as_paths(paths or ())
    result = smokyquartz.clean(
        inputs, out, dedup=dedup, workers=workers, cluster=cluster, **settings
    )
    show(result, as_json, summary)
