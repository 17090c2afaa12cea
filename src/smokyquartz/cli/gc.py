"""`quartz gc`."""

from typing import TYPE_CHECKING, Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, show
from smokyquartz.cli.trail_options import RunFolder

if TYPE_CHECKING:
    from rich.console import RenderableType

    from smokyquartz.api.gc import Collection


def gc(
    run: RunFolder,
    yes: Annotated[bool, typer.Option("--yes", help="Delete what is listed.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what neither the run nor any model in its store uses, and delete it with --yes.

    Example: quartz gc runs/demo --yes
    """
    show(smokyquartz.gc(run, yes=yes), as_json, _render)


def _render(result: "Collection") -> "RenderableType":
    from rich.console import Group
    from rich.filesize import decimal

    from smokyquartz.amounts import counted
    from smokyquartz.cli.tables import table

    lines: list[RenderableType] = ["Everything in the store is in use."]
    if result.unused:
        amount = f"{counted(len(result.unused), 'stored output')}, {decimal(result.bytes)}"
        lines = [
            table(["unused"], ["size"], ((k, decimal(size)) for k, size in result.kinds.items())),
            f"\nDeleted {amount}." if result.deleted else f"\n--yes deletes {amount}.",
        ]
    if result.earlier_models:
        rows = ((model.key, model.phase, model.training + 1) for model in result.earlier_models)
        lines += [
            "\nThese earlier models stay, with their inputs. --model takes their keys.",
            table(["key", "phase"], ["training"], rows),
        ]
    return Group(*lines)
