"""`quartz ablate`."""

import tomllib
from pathlib import Path
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, Cluster, Out, RecipeFile, WorkerCount, show
from smokyquartz.errors import QuartzError

Without = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[,NAME]",
        help="A variant without a source, group, rule, edit or function, or without dedup, masking "
        "or cleaning. Repeatable.",
    ),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=A,B", help="A variant for each value. Repeatable."),
]
Variants = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Named variants of several changes, in TOML.")
]
HeldOut = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH", help="Measure on this text, not the recipe's own. Repeatable."),
]


def ablate(
    recipe: RecipeFile,
    out: Out,
    without: Without = None,
    values: Set = None,
    variants: Variants = None,
    held_out: HeldOut = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="Models for each variant.")] = 3,
    jobs: Annotated[
        int, typer.Option(metavar="N", help="Models at once, spread over the GPUs.")
    ] = 1,
    workers: WorkerCount = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Train variants of a recipe at equal tokens, and compare them. Run it again to resume.

    Example: quartz ablate recipe.toml --out runs/ablation --without cleaning --set model.layers=2,6
    """
    from smokyquartz.cli.ablation_view import ablation_view

    vary: dict[str, list[object]] = {}
    for key, given in map(_key_and_values, values or ()):
        vary.setdefault(key, []).extend(given)
    result = smokyquartz.ablate(
        recipe,
        out,
        without=without or (),
        vary=vary,
        variants=variants,
        held_out=held_out or (),
        seeds=seeds,
        jobs=jobs,
        workers=workers,
        cluster=cluster,
    )
    show(result, as_json, ablation_view)


def _key_and_values(option: str) -> tuple[str, list[object]]:
    """Values are written as in TOML, but a shell takes the quotes off a string."""
    key, _, values = (part.strip() for part in option.partition("="))
    if not key or not values:
        raise QuartzError(f"--set {option}: write KEY=VALUE, or KEY=VALUE,VALUE for several.")
    return key, _as_toml(values) or [(_as_toml(v) or [v.strip()])[0] for v in values.split(",")]


def _as_toml(values: str) -> list[object]:
    try:
        return list(tomllib.loads(f"values = [{values}]")["values"])
    except tomllib.TOMLDecodeError:
        return []
