"""The commands that plan, run and export a build: demo, plan, build, ablate and export."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

import smokyquartz
from smokyquartz.cli.options import (
    AsJson,
    Cluster,
    Out,
    RecipeFile,
    WorkerCount,
    layout_options,
    option,
    with_options,
)
from smokyquartz.cli.output import print_result
from smokyquartz.core.errors import QuartzError
from smokyquartz.pipeline import STAGES


def demo(
    out: Out = Path("runs/demo"), workers: WorkerCount = None, as_json: AsJson = False
) -> None:
    """Run the whole build on the built-in sample, offline, and prove what taught the model a fact.

    Example: quartz demo --out runs/demo
    """
    from smokyquartz.cli.views.demo import demo_view

    print_result(smokyquartz.demo(out, workers=workers), as_json, demo_view)


@with_options(layout_options)
def plan(
    recipe: RecipeFile,
    out: Annotated[Path | None, option("RUN", "Compare with what this run has finished.")] = None,
    devices: Annotated[
        int | None, option("N", "The number of GPUs to plan for.", "this machine")
    ] = None,
    nodes: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="The number of nodes.", show_default="8 GPUs per node"
        ),
    ] = None,
    device_gb: Annotated[float | None, option("GB", "The memory of one GPU.", "80")] = None,
    tflops: Annotated[
        float | None, option("T", "One GPU's peak TFLOP/s in bf16.", "an H100's 989")
    ] = None,
    mfu: Annotated[
        float, option("SHARE", "Model FLOPs utilization: the share of that peak.")
    ] = 0.4,
    as_json: AsJson = False,
    **parallel: Any,
) -> None:
    """Show what a build would run and why, and its parameters, tokens, memory, time and disk.

    It needs no data. Example: quartz plan recipes/paper-7b.toml --devices 64 --pipeline 4
    """
    from smokyquartz.cli.views.build import plan_view

    result = smokyquartz.plan(
        recipe,
        out,
        devices=devices,
        nodes=nodes,
        device_gb=device_gb,
        tflops=tflops,
        mfu=mfu,
        **parallel,
    )
    print_result(result, as_json, plan_view)


@with_options(layout_options)
def build(
    recipe: RecipeFile,
    out: Out,
    until: Annotated[
        str | None, option("STAGE", f"Stop after this stage: {', '.join(STAGES)}.")
    ] = None,
    retrain: Annotated[
        bool, typer.Option("--retrain", help="Allow a change that abandons trained steps.")
    ] = False,
    upgrade: Annotated[
        bool,
        typer.Option(
            "--upgrade",
            help="Use this release's cleaning and defaults in a run that has trained steps.",
        ),
    ] = False,
    redo: Annotated[
        list[str] | None, option("STAGE", "Run this stage even if it is finished. Repeatable.")
    ] = None,
    workers: WorkerCount = None,
    cluster: Cluster = None,
    devices: Annotated[
        int | None,
        option("N", "Train on this many GPUs, or CPU processes.", "1, or torchrun's world size"),
    ] = None,
    as_json: AsJson = False,
    **parallel: Any,
) -> None:
    """Run the stages of a recipe that are not finished. Run it again to resume.

    Example: quartz build recipe.toml --out runs/first
    """
    from smokyquartz.cli.views.build import build_view

    result = smokyquartz.build(
        recipe,
        out,
        until=until,
        retrain=retrain,
        upgrade=upgrade,
        redo=redo or (),
        workers=workers,
        cluster=cluster,
        devices=devices,
        **parallel,
    )
    if result.stages:  # Under torchrun, only rank 0 has any.
        print_result(result, as_json, build_view)


def ablate(
    recipe: RecipeFile,
    out: Out,
    without: Annotated[
        list[str] | None,
        option(
            "NAME[,NAME]",
            "Add a variant without a source, group, rule, edit or function, or without dedup, "
            "masking or cleaning. Repeatable.",
        ),
    ] = None,
    values: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=A,B", help="Add a variant for each value of a key. Repeatable."
        ),
    ] = None,
    variants: Annotated[
        Path | None, option("FILE", "A TOML file of named variants with several changes each.")
    ] = None,
    held_out: Annotated[
        list[str] | None,
        option("PATH", "Measure on this text in place of the recipe's held-out text. Repeatable."),
    ] = None,
    seeds: Annotated[int, option("N", "Train each variant with this many seeds.")] = 3,
    jobs: Annotated[int, option("N", "Train this many models at once, spread over the GPUs.")] = 1,
    workers: WorkerCount = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Train variants of a recipe at equal tokens, and compare them. Run it again to resume.

    Example: quartz ablate recipe.toml --out runs/ablation --without cleaning --set model.layers=2,6
    """
    from smokyquartz.cli.views.evaluation import ablation_view

    vary: dict[str, list[object]] = {}
    for key, key_values in map(_parse_set_option, values or ()):
        vary.setdefault(key, []).extend(key_values)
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
    print_result(result, as_json, ablation_view)


def export(
    run: Annotated[
        Path,
        typer.Argument(
            metavar="RUN",
            help="A run, RUN@PHASE or RUN@PHASE:STEP. For gguf, also a model's folder or Hub name.",
        ),
    ],
    out: Annotated[Path, option("FOLDER", "A new or empty folder.")],
    format: Annotated[
        str | None,
        option(
            "F",
            "Use jsonl for the corpus, megatron for the tokens, and model or gguf for a model.",
            "megatron with --tokenizer, model with a model's option, else jsonl",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        option(
            "T", "For megatron: a run, a folder, a tokenizer.json or a Hub name.", "the run's own"
        ),
    ] = None,
    phase: Annotated[str | None, option("P", "The checkpoint's phase.")] = None,
    step: Annotated[int | None, option("N", "The checkpoint's step.", "the last one saved")] = None,
    dtype: Annotated[
        str | None,
        option(
            "TYPE",
            "The weights' type: f32 or bf16, or for gguf also f16 or q8_0.",
            "f32, or f16 for gguf",
        ),
    ] = None,
    push: Annotated[
        str | None, option("NAME", "Upload the model and its cards to this Hub repository.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Push to a public repository, not a private one.")
    ] = False,
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's corpus or tokens for another trainer, or a model for transformers or llama.cpp.

    Example: quartz export runs/first --format megatron --out handover

    Example: quartz export runs/cleaned --tokenizer openai-community/gpt2 --out tokens

    Example: quartz export runs/first --phase base --step 100 --out early

    Example: quartz export runs/first --format gguf --dtype q8_0 --out for-llama-cpp
    """
    from smokyquartz.cli.views.build import export_view

    result = smokyquartz.export(
        run,
        out,
        format=format,
        tokenizer=tokenizer,
        phase=phase,
        step=step,
        dtype=dtype,
        push=push,
        public=public,
        workers=workers,
    )
    print_result(result, as_json, export_view)


def _parse_set_option(argument: str) -> tuple[str, list[object]]:
    """Parse `KEY=A,B`. Values are TOML, but strings may be bare, since a shell strips quotes."""
    key, _, values = (part.strip() for part in argument.partition("="))
    if not key or not values:
        raise QuartzError(f"--set {argument}: write KEY=VALUE, or KEY=VALUE,VALUE for several.")
    return key, _parse_toml_values(values) or [
        (_parse_toml_values(v) or [v.strip()])[0] for v in values.split(",")
    ]


def _parse_toml_values(values: str) -> list[object]:
    try:
        return list(tomllib.loads(f"values = [{values}]")["values"])
    except (ValueError, RecursionError):
        return []
