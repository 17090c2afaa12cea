"""The options by which `clean`, `inspect` and `init` are told how to read and judge a source."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from smokyquartz.errors import QuartzError


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


Paths = Annotated[
    list[str] | None,
    typer.Argument(metavar="PATH", help="Files, folders, globs or URLs.", show_default=False),
]
Hub = Annotated[list[str] | None, _option("NAME[:CONFIG]", "A data set on the Hub. Repeatable.")]
Config = Annotated[str | None, _option("NAME", "The data set's configuration.")]
Split = Annotated[str | None, _option("NAME", "The data set's split. Default: train.")]
Revision = Annotated[str | None, _option("NAME", "The data set's branch, tag or commit.")]
Limit = Annotated[int | None, _option("N", "Read only the first N records of each source.")]
Kind = Annotated[
    str | None,
    _option(
        "K",
        "web, news, wiki, book, qa, exam, paper, code, chat or verbatim. "
        "Default: what the layout or the file type shows, else web.",
    ),
]
Format = Annotated[
    str | None,
    _option("F", "json, csv, tsv, html, text, lines or paragraphs, where a name misleads."),
]
Encoding = Annotated[str | None, _option("E", "Such as gb18030. Default: utf-8.")]
TextField = Annotated[
    str | None, _option("F", "A field, a.nested.one, or a template: '{title}\\n{content}'.")
]
UrlField = Annotated[str | None, _option("F", "The field that holds the URL.")]
LikesField = Annotated[str | None, _option("F", "The field that counts an answer's likes.")]
MaxRecordMb = Annotated[float | None, _option("MB", "Remove larger records. Default: 64.")]
SkipDamaged = Annotated[
    bool, typer.Option("--skip-damaged", help="Go on with what can be read of damaged files.")
]
Preset = Annotated[str | None, _option("NAME", "Other rules: basic, gopher, c4, fineweb or none.")]
Rule = Annotated[list[str] | None, _option("NAME=VALUE", "A threshold, or off. Repeatable.")]
Languages = Annotated[str | None, _option("A,B", "The languages to keep. Default: zh,en.")]
Function = Annotated[list[str] | None, _option("FILE.py:NAME", "A rule of your own. Repeatable.")]
Good = Annotated[
    list[str] | None, _option("PATH", "Learn a quality score from this good text. Repeatable.")
]
Scorer = Annotated[str | None, _option("RUN", "Use the quality scorer of this run.")]
ScoreField = Annotated[str | None, _option("F", "Use the quality score in this field.")]
NoMask = Annotated[bool, typer.Option("--no-mask", help="Leave personal data.")]


def _shared(
    kind: Kind = None,
    encoding: Encoding = None,
    text_field: TextField = None,
    url_field: UrlField = None,
    likes_field: LikesField = None,
    format: Format = None,
    max_record_mb: MaxRecordMb = None,
    skip_damaged: SkipDamaged = False,
    hub: Hub = None,
    config: Config = None,
    split: Split = None,
    revision: Revision = None,
    limit: Limit = None,
    preset: Preset = None,
    rule: Rule = None,
    function: Function = None,
    languages: Languages = None,
    score_field: ScoreField = None,
    no_mask: NoMask = False,
) -> None:
    """Only its signature is used."""


def with_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads options from a signature. This puts the shared ones in place of `**options`."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(_shared).parameters.values()
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return command


_SAME_NAME = (
    "hub config split revision limit kind format encoding max_record_mb skip_damaged preset "
    "score_field"
)
_RENAMED = {"url_field": "url", "likes_field": "likes", "function": "functions"}
_OF_QUALITY = {"good": "good", "scorer": "path"}


def source_settings(options: dict[str, Any]) -> dict[str, Any]:
    """From a command's arguments, those of the options above that were given, as recipe keys."""
    given = {name: v for name, v in options.items() if v is not None and v is not False}
    settings = {name: given[name] for name in _SAME_NAME.split() if name in given}
    settings |= {key: given[name] for name, key in _RENAMED.items() if name in given}
    if "text_field" in given:  # a shell passes `\n` as two characters
        settings["text"] = given["text_field"].replace("\\n", "\n").replace("\\t", "\t")
    if "languages" in given:
        settings["languages"] = [name.strip() for name in given["languages"].split(",")]
    if "no_mask" in given:
        settings["mask"] = False
    if "rule" in given:
        settings["rules"] = dict(map(_threshold, given["rule"]))
    if quality := {key: given[name] for name, key in _OF_QUALITY.items() if name in given}:
        settings["quality"] = quality
    return settings


def _threshold(option: str) -> tuple[str, float | bool]:
    name, _, value = option.partition("=")
    try:
        return name, False if value in ("off", "false") else float(value)
    except ValueError:
        raise QuartzError(f"--rule {option}: write NAME=NUMBER or NAME=off.") from None
