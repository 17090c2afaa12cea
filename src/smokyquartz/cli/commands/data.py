"""The commands that work on raw files with no recipe: init, inspect, clean, label, tokenizer."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

import smokyquartz
from smokyquartz.cli.options import (
    AsJson,
    Cluster,
    Encoding,
    FileFormat,
    GoodText,
    Hub,
    Kind,
    LabelFiles,
    Out,
    Paths,
    RecordLimit,
    ScorerRun,
    TextField,
    WorkerCount,
    option,
    source_options,
    source_settings,
    with_options,
)
from smokyquartz.cli.output import print_result
from smokyquartz.core.errors import QuartzError

_TOKENIZER_HELP = "A run, a folder, a tokenizer.json or a Hub name."

tokenizer_app = typer.Typer(
    help="Train a tokenizer, see how one splits a text, or compare several.",
    epilog='Example: quartz tokenizer split runs/demo "烟晶 is smoky quartz"',
    no_args_is_help=True,
)


@with_options(source_options)
def init(
    paths: Paths = None,
    out: Annotated[Path, option("FILE", "Where to write the recipe.")] = Path("recipe.toml"),
    start: Annotated[
        str | None, option("MODEL", "Continue this model's pre-training: a folder or a Hub name.")
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write a commented recipe for these files, sized to the data and to this machine.

    Each path is a source, so give raw/* to mix the parts of a folder.

    Example: quartz init raw/wudao raw/c4 raw/starcoder
    """
    settings = source_settings(options)
    from smokyquartz.cli.views.data import draft_view

    print_result(smokyquartz.init(paths or (), out, start=start, **settings), as_json, draft_view)


@with_options(source_options)
def inspect(
    paths: Paths = None,
    html: Annotated[Path | None, option("FILE", "Also write a page of plots here.")] = None,
    sample: Annotated[int, option("N", "Sample this many documents from each source.")] = 2000,
    good: GoodText = None,
    labelled: LabelFiles = None,
    scorer: ScorerRun = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show what is in a source and what cleaning would remove. Each path is a column.

    Example: quartz inspect raw/c4 raw/fineweb-edu --html compared.html
    """
    settings = source_settings(options | {"good": good, "labelled": labelled, "scorer": scorer})
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.views.data import inspection_view

    result = smokyquartz.inspect(as_paths(paths or ()), sample=sample, html=html, **settings)
    print_result(result, as_json, inspection_view)


@with_options(source_options)
def clean(
    out: Out,
    paths: Paths = None,
    good: GoodText = None,
    labelled: LabelFiles = None,
    scorer: ScorerRun = None,
    no_dedup: Annotated[bool, typer.Option("--no-dedup", help="Keep duplicates.")] = False,
    against: Annotated[
        list[str] | None,
        option("RUN", "Also remove duplicates of this run's documents. Repeatable."),
    ] = None,
    similarity: Annotated[
        float | None,
        option("X", "The Jaccard similarity from which two documents are near duplicates.", "0.8"),
    ] = None,
    memory_gb: Annotated[
        float | None, option("GB", "The memory for each worker during deduplication.", "2")
    ] = None,
    redo: Annotated[
        bool, typer.Option("--redo", help="Clean again even if nothing seems to have changed.")
    ] = False,
    workers: WorkerCount = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Clean and deduplicate with no recipe. Each path or glob is one source.

    Example: quartz clean raw/wudao raw/c4 --out runs/clean
    """
    settings = source_settings(options | {"good": good, "labelled": labelled, "scorer": scorer})
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.views.build import build_view

    overrides = {"against": against, "similarity": similarity, "memory_gb": memory_gb}
    dedup = {"enabled": not no_dedup} | {
        key: value for key, value in overrides.items() if value is not None
    }
    inputs = as_paths(paths or ())
    result = smokyquartz.clean(
        inputs, out, dedup=dedup, redo=redo, workers=workers, cluster=cluster, **settings
    )
    print_result(result, as_json, build_view)


@with_options(source_options)
def label(
    out: Annotated[Path, option("FILE", "The .jsonl file of labels. An existing one is resumed.")],
    paths: Paths = None,
    teacher: Annotated[
        str | None,
        option("MODEL", "A chat model of --endpoint, or else a classifier's Hub name or folder."),
    ] = None,
    endpoint: Annotated[
        str | None, option("URL", "An OpenAI-compatible API. Any key goes in QUARTZ_API_KEY.")
    ] = None,
    sample: Annotated[int, option("N", "Label until the file has this many documents.")] = 2000,
    source: Annotated[
        list[str] | None, option("NAME", "Sample only this source. Repeatable.")
    ] = None,
    max_characters: Annotated[
        int, option("N", "Show the teacher this much of each document.")
    ] = 2000,
    rubric: Annotated[
        Path | None, option("FILE", "What each score means.", "the built-in rubric, from 0 to 3")
    ] = None,
    scale: Annotated[
        str | None, option("LOW-HIGH", "The lowest and highest score of --rubric.")
    ] = None,
    request: Annotated[
        list[str] | None, option("FIELD=JSON", "Set a field of each request's body. Repeatable.")
    ] = None,
    concurrency: Annotated[int, option("N", "Send this many requests at a time.")] = 8,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="NAME=X", help="What a class is worth. Repeatable."),
    ] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="Ask again where an answer had no score.")
    ] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Have a teacher model score a sample, for the quality scorer to learn from.

    The sample is of raw files, of a recipe's sources or of a run's corpus, and is masked.

    Example: quartz label raw/c4 --endpoint http://127.0.0.1:8000/v1 --out labels.jsonl
    """
    settings = source_settings(options)
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.views.labelling import labelling_view

    result = smokyquartz.label(
        as_paths(paths or ()),
        out,
        teacher=teacher,
        endpoint=endpoint,
        sample=sample,
        sources=source or (),
        max_characters=max_characters,
        rubric=rubric,
        scale=None if scale is None else _parse_scale(scale),
        request=dict(map(_parse_assignment, request or ())),
        concurrency=concurrency,
        classes=dict(map(_parse_assignment, classes or ())),
        retry=retry,
        **settings,
    )
    print_result(result, as_json, labelling_view)


def _parse_scale(argument: str) -> tuple[float, float]:
    if not (match := re.fullmatch(r"(-?\d+(?:\.\d+)?)-(\d+(?:\.\d+)?)", argument)):
        raise QuartzError(f"--scale {argument}: write the lowest and highest score, as in 0-5.")
    return float(match[1]), float(match[2])


def _parse_assignment(argument: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. A value that is not JSON is a string."""
    name, equals, value = argument.partition("=")
    if not (name and equals):
        raise QuartzError(f"Write NAME=VALUE in place of '{argument}'.")
    try:
        return name, json.loads(value, parse_constant=str)
    except ValueError:
        return name, value


@tokenizer_app.command()
def train(
    out: Out,
    paths: Paths = None,
    english: Annotated[int | None, option("N", "Vocabulary size for English.", "32000")] = None,
    chinese: Annotated[int | None, option("N", "Vocabulary size for Chinese.", "32000")] = None,
    code: Annotated[int | None, option("N", "Vocabulary size for code.", "4000")] = None,
    code_path: Annotated[
        list[str] | None,
        option("PATH", "Read this as code, whatever its fields suggest. Repeatable."),
    ] = None,
    kind: Kind = None,
    format: FileFormat = None,
    encoding: Encoding = None,
    text_field: TextField = None,
    hub: Hub = None,
    limit: RecordLimit = None,
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """Clean files and train a BPE tokenizer on them, with no recipe.

    Example: quartz tokenizer train raw/wudao raw/c4 raw/starcoder --out runs/tokenizer
    """
    settings = source_settings(locals())
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.views.build import build_view

    result = smokyquartz.train_tokenizer(
        as_paths(paths or []),
        out,
        english=english,
        chinese=chinese,
        code=code,
        code_inputs=as_paths(code_path) if code_path else None,
        workers=workers,
        **settings,
    )
    print_result(result, as_json, build_view)


@tokenizer_app.command()
def split(
    name: Annotated[str, typer.Argument(metavar="TOKENIZER", help=_TOKENIZER_HELP)],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The text to split.")],
    as_json: AsJson = False,
) -> None:
    """Tokenize a text and show its tokens.

    Example: quartz tokenizer split runs/demo "烟晶 is smoky quartz"
    """
    from smokyquartz.cli.views.data import tokenization_view

    print_result(smokyquartz.split_text(name, text), as_json, tokenization_view)


@tokenizer_app.command()
def compare(
    names: Annotated[
        list[str],
        typer.Option("--tokenizer", "-t", metavar="T", help=f"{_TOKENIZER_HELP} Repeatable."),
    ],
    paths: Paths = None,
    format: FileFormat = None,
    encoding: Encoding = None,
    text_field: TextField = None,
    hub: Hub = None,
    as_json: AsJson = False,
) -> None:
    """Measure bytes per token on a sample of each path. Higher is better.

    Example: quartz tokenizer compare raw/wudao raw/c4 -t runs/first -t openai-community/gpt2
    """
    settings = source_settings(locals())
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.views.data import tokenizer_comparison_view

    result = smokyquartz.compare_tokenizers(names, as_paths(paths or []), **settings)
    print_result(result, as_json, tokenizer_comparison_view)
