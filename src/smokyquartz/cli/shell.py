"""What all commands share: their common options, and how a result is printed."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

if TYPE_CHECKING:
    from rich.console import RenderableType

Result = TypeVar("Result")

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
RecipeFile = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe in TOML.")]
Out = Annotated[Path, typer.Option(metavar="RUN", help="The run's folder, made if it is missing.")]
WorkerCount = Annotated[
    int | None, typer.Option(metavar="N", help="Worker processes. Default: one for each core.")
]
Cluster = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run shards on this Ray cluster.")
]


def show(result: Result, as_json: bool, render: Callable[[Result], "RenderableType"]) -> None:
    """Print a result for a program or for a person."""
    if as_json:
        print_json(result)
    else:
        from rich.console import Console

        # With markup off, brackets in a name or a document are only brackets.
        console, view = Console(markup=False, emoji=False, highlight=False), render(result)
        console.print(view, crop=False, soft_wrap=isinstance(view, str))  # it may be for pasting


def print_json(result: object) -> None:
    print(json.dumps(result, default=_to_json))


def _to_json(value: Any) -> object:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)
