"""The arguments and options that several commands share, each declared once.

A single option is an `Annotated` alias. A group of options (source, layout or sampling) is the
signature of a function, which `with_options` adds to a command.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from smokyquartz.core.errors import QuartzError
from smokyquartz.model.sampling import SamplingOptions

_Command = Callable[..., None]


def option(metavar: str, help: str, default: str | bool = True) -> Any:
    """Declare an option that takes a value. `default` describes a default of None in words."""
    return typer.Option(metavar=metavar, help=help, show_default=default)


def with_options(group: _Command) -> Callable[[_Command], _Command]:
    """Replace a command's `**keywords` with the group's options, in the signature Typer reads."""

    def decorate(command: _Command) -> _Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        parameters += inspect.signature(group).parameters.values()
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def comma_list(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


# Runs and workers

AllMatches = Annotated[
    bool, typer.Option("--all", help="Trace every span, with up to 10,000 documents for each.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="The recipe, a TOML file.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Out = Annotated[Path, option("RUN", "The run's folder, which is created if it is missing.")]
WorkerCount = Annotated[int | None, option("N", "The number of worker processes.", "one per core")]
Cluster = Annotated[str | None, option("ADDRESS", "Process the shards on this Ray cluster.")]
StoredModel = Annotated[
    str | None, option("KEY", "Answer for an earlier model. `quartz gc` lists the keys.")
]
PhaseName = Annotated[str | None, option("P", "The phase that --step counts in.", "the first")]

# Benchmarks

BenchmarkData = Annotated[
    Path | None, option("DIR", "A folder with the official downloads, unpacked.", "download them")
]
Subjects = Annotated[str, option("A,B", "Use only these subjects, as names or globs.", "all")]
ItemLimit = Annotated[
    int | None, option("N", "Use only the first N test items of each subject.", "all")
]

# Parallelism


def layout_options(
    pipeline: Annotated[
        int, option("N", "Pipeline parallelism: split the layers into N stages.")
    ] = 1,
    sequence: Annotated[
        int, option("N", "Sequence parallelism: split each row's tokens over N devices.")
    ] = 1,
    replicas: Annotated[
        int | None,
        option(
            "N",
            "Hybrid sharding: keep N replicas of the weights, each sharded over its own devices.",
            "one per node, if that fits",
        ),
    ] = None,
    micro_batch: Annotated[
        int | None,
        option(
            "ROWS",
            "Rows per forward pass on a device. Gradient accumulation makes up the batch.",
            "as many as fit",
        ),
    ] = None,
    recompute: Annotated[
        bool | None,
        typer.Option(
            "--recompute/--no-recompute",
            help="Use activation checkpointing, which saves memory for a third more compute.",
            show_default="only if needed",
        ),
    ] = None,
) -> None:
    """Declare how training is spread over devices. No such option changes what is built."""


# Generation

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, RUN@PHASE, a Llama folder or a Hub name.")
]
MaxTokens = Annotated[int, option("N", "Generate at most this many new tokens.")]


def sampling_options(
    temperature: Annotated[
        float, option("T", "The sampling temperature. 0 is greedy.")
    ] = SamplingOptions.temperature,
    top_p: Annotated[
        float, option("P", "Sample from the likeliest tokens whose probabilities add up to P.")
    ] = SamplingOptions.top_p,
    seed: Annotated[int, option("N", "The random seed for sampling.")] = SamplingOptions.seed,
) -> None:
    """Declare how `generate` and `chat` sample the next token."""


# Reading and cleaning a source

Paths = Annotated[
    list[str] | None,
    typer.Argument(metavar="PATH", help="Files, folders, globs or URLs.", show_default=False),
]
Hub = Annotated[
    list[str] | None, option("NAME[:CONFIG]", "Read a Hugging Face data set. Repeatable.")
]
RecordLimit = Annotated[int | None, option("N", "Read only the first N records of each source.")]
Kind = Annotated[
    str | None,
    option(
        "K",
        "The kind of text, which selects the cleaning: web, news, wiki, book, qa, exam, paper, "
        "poem, code, chat or verbatim.",
        "detected from the fields or the file type, else web",
    ),
]
FileFormat = Annotated[
    str | None,
    option(
        "F",
        "The file format, if the file name misleads: json, csv, tsv, html, text, lines or "
        "paragraphs.",
    ),
]
Encoding = Annotated[str | None, option("E", "The text encoding, such as gb18030.", "utf-8")]
TextField = Annotated[
    str | None,
    option("F", "The text's field: a name, a.nested.name, or a template: '{title}\\n{content}'."),
]
GoodText = Annotated[
    list[str] | None, option("PATH", "Train a quality scorer on this good text. Repeatable.")
]
LabelFiles = Annotated[
    list[str] | None, option("FILE", "Train a quality scorer on labels from `label`. Repeatable.")
]
ScorerRun = Annotated[str | None, option("RUN", "Use the quality scorer of this run.")]


def source_options(
    kind: Kind = None,
    encoding: Encoding = None,
    text_field: TextField = None,
    url_field: Annotated[str | None, option("F", "The field that holds the URL.")] = None,
    likes_field: Annotated[
        str | None, option("F", "The field that counts an answer's likes.")
    ] = None,
    format: FileFormat = None,
    max_record_mb: Annotated[
        float | None, option("MB", "Remove records that are larger than this.", "64")
    ] = None,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Keep what is readable of a damaged file.")
    ] = False,
    hub: Hub = None,
    config: Annotated[str | None, option("NAME", "The data set's configuration.")] = None,
    split: Annotated[
        str | None, option("NAME", "The split to read; with paths, also `all`.", "train")
    ] = None,
    revision: Annotated[str | None, option("NAME", "The data set's branch, tag or commit.")] = None,
    limit: RecordLimit = None,
    preset: Annotated[
        str | None, option("NAME", "Use other rules: basic, gopher, c4, fineweb or none.")
    ] = None,
    rule: Annotated[
        list[str] | None, option("NAME=VALUE", "Set a rule's threshold, or NAME=off. Repeatable.")
    ] = None,
    function: Annotated[
        list[str] | None, option("FILE.py:NAME", "Add a Python function as a rule. Repeatable.")
    ] = None,
    function_file: Annotated[
        list[str] | None, option("FILE", "A file that a --function reads or imports. Repeatable.")
    ] = None,
    languages: Annotated[str | None, option("A,B", "The languages to keep.", "zh,en")] = None,
    score_field: Annotated[str | None, option("F", "Use the quality score in this field.")] = None,
    no_mask: Annotated[
        bool, typer.Option("--no-mask", help="Do not mask personal data (PII).")
    ] = False,
) -> None:
    """Declare how `clean`, `inspect` and `init` read and clean a source."""


# The options whose values go into a recipe unchanged: under the same key, or under another.
_SAME_KEY = (
    *("hub", "config", "split", "revision", "limit", "kind", "format", "encoding"),
    *("max_record_mb", "skip_damaged", "preset", "score_field"),
)
_OTHER_KEY = {
    "url_field": "url",
    "likes_field": "likes",
    "function": "functions",
    "function_file": "function_files",
}
_QUALITY_KEY = {"good": "good", "labelled": "labelled", "scorer": "path"}


def source_settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Translate the source options among a command's arguments into recipe keys, where set."""
    options = {name: v for name, v in arguments.items() if v is not None and v is not False}
    settings = {name: options[name] for name in _SAME_KEY if name in options}
    settings |= {key: options[name] for name, key in _OTHER_KEY.items() if name in options}
    if "text_field" in options:  # A shell passes `\n` as two characters.
        settings["text"] = options["text_field"].replace("\\n", "\n").replace("\\t", "\t")
    if "languages" in options:
        settings["languages"] = [name.strip() for name in options["languages"].split(",")]
    if "no_mask" in options:
        settings["mask"] = False
    if "rule" in options:
        settings["rules"] = dict(map(_parse_rule_option, options["rule"]))
    if quality := {key: options[name] for name, key in _QUALITY_KEY.items() if name in options}:
        settings["quality"] = quality | ({"label": "score"} if "labelled" in quality else {})
    return settings


def _parse_rule_option(argument: str) -> tuple[str, float | bool]:
    name, _, value = argument.partition("=")
    try:
        return name, False if value in ("off", "false") else float(value)
    except ValueError:
        raise QuartzError(f"--rule {argument}: write NAME=NUMBER or NAME=off.") from None
