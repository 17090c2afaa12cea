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
    model: Annotated[
        str | None,
        typer.Option(metavar="KEY", help="Also list an earlier model, and what only it uses."),
    ] = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Needed to delete a model: --model KEY --forget --yes.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List what neither the run nor any model in its store uses, and delete it with --yes.

    Example: quartz gc runs/demo --yes
    """
    show(smokyquartz.gc(run, yes=yes, model=model, forget=forget), as_json, _render)


def _render(result: "Collection") -> "RenderableType":
    from rich.console import Group
    from rich.filesize import decimal

    from smokyquartz.amounts import counted
    from smokyquartz.cli.tables import table

    lines: list[RenderableType] = ["Everything in the store is in use."]
    if result.unused:
        amount = f"{counted(len(result.unused), 'stored output')}, {decimal(result.bytes)}"
        flags = "--forget --yes" if "phases" in result.kinds else "--yes"
        lines = [
            table(["unused"], ["size"], ((k, decimal(size)) for k, size in result.kinds.items())),
            f"\nDeleted {amount}." if result.deleted else f"\n{flags} deletes {amount}.",
        ]
    if result.earlier_models:
        rows = ((model.key, model.phase, model.training + 1) for model in result.earlier_models)
        lines += [
            "\nThese earlier models stay, with their inputs. --model takes their keys.",
            table(["key", "phase"], ["training"], rows),
        ]
    return Group(*lines)
