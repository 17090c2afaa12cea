"""`quartz tokenizer train`, `split` and `compare`."""

from typing import TYPE_CHECKING, Annotated

import typer

import smokyquartz
from smokyquartz.cli import source_options as source
from smokyquartz.cli.shell import AsJson, Out, WorkerCount, show

if TYPE_CHECKING:
    from rich.console import RenderableType

    from smokyquartz.api.tokenizer import Comparison, Split

_WHICH = "A run, a folder, a tokenizer.json or a Hub name."

tokenizer = typer.Typer(
    help="Train a tokenizer, see how one splits a text, or compare several.",
    epilog='Example: quartz tokenizer split runs/demo "烟晶 is smoky quartz"',
    no_args_is_help=True,
)


def _budget(language: str, default: int) -> object:
    return typer.Option(metavar="N", help=f"Tokens for {language}. Default: {default}.")


@tokenizer.command()
def train(
    out: Out,
    paths: source.Paths = None,
    english: Annotated[int | None, _budget("English", 32000)] = None,
    chinese: Annotated[int | None, _budget("Chinese", 32000)] = None,
    code: Annotated[int | None, _budget("code", 4000)] = None,
    code_path: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Read as code, whatever its layout shows. Repeatable."),
    ] = None,
    kind: source.Kind = None,
    format: source.Format = None,
    encoding: source.Encoding = None,
    text_field: source.TextField = None,
    hub: source.Hub = None,
    limit: source.Limit = None,
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """Clean files and learn a tokenizer from them, with no recipe.

    Example: quartz tokenizer train raw/wudao raw/c4 raw/starcoder --out runs/tokenizer
    """
    settings = source.source_settings(locals())
    from smokyquartz.api.inputs import as_paths
    from smokyquartz.cli.summary import summary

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
    show(result, as_json, summary)


@tokenizer.command()
def split(
    name: Annotated[str, typer.Argument(metavar="TOKENIZER", help=_WHICH)],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The text to split.")],
    as_json: AsJson = False,
) -> None:
    """Show a text's tokens.

    Example: quartz tokenizer split runs/demo "烟晶 is smoky quartz"
    """
    show(smokyquartz.split_text(name, text), as_json, _render_split)


@tokenizer.command()
def compare(
    names: Annotated[
        list[str], typer.Option("--tokenizer", "-t", metavar="T", help=f"{_WHICH} Repeatable.")
    ],
    paths: source.Paths = None,
    format: source.Format = None,
    encoding: source.Encoding = None,
    text_field: source.TextField = None,
    hub: source.Hub = None,
    as_json: AsJson = False,
) -> None:
    """Measure bytes per token on a sample of each path. More is better.

    Example: quartz tokenizer compare raw/wudao raw/c4 -t runs/first -t openai-community/gpt2
    """
    settings = source.source_settings(locals())
    from smokyquartz.api.inputs import as_paths

    result = smokyquartz.compare_tokenizers(names, as_paths(paths or []), **settings)
    show(result, as_json, _render_comparison)


def _render_split(result: "Split") -> "RenderableType":
    from smokyquartz.progress import printable

    tokens = printable("│".join(result.tokens)).replace("\n", "\\n").replace("\t", "\\t")
    return f"{tokens}\n{len(result.ids):,} tokens, {result.bytes_per_token:.2f} bytes per token"


def _render_comparison(result: "Comparison") -> "RenderableType":
    from smokyquartz.cli.tables import table

    rows = [
        (name, *(f"{value:.2f}" for value in figures.values()))
        for name, figures in result.bytes_per_token.items()
    ]
    sizes = ("vocabulary", *(f"{size:,}" for size in result.vocabularies.values()))
    return table(["bytes per token"], list(result.vocabularies), [*rows, sizes])
