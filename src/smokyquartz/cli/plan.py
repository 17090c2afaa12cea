"""`quartz plan`."""

from pathlib import Path
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.layout_options import MicroBatch, Pipeline, Recompute, Replicas, Sequence
from smokyquartz.cli.shell import AsJson, RecipeFile, show


def plan(
    recipe: RecipeFile,
    out: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Compare with what this run has finished.")
    ] = None,
    devices: Annotated[
        int | None,
        typer.Option(metavar="N", help="GPUs to plan for.", show_default="this machine"),
    ] = None,
    nodes: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Machines that hold them.", show_default="8 in each"),
    ] = None,
    pipeline: Pipeline = 1,
    sequence: Sequence = 1,
    replicas: Replicas = None,
    micro_batch: MicroBatch = None,
    recompute: Recompute = None,
    device_gb: Annotated[
        float | None, typer.Option(metavar="GB", help="A GPU's memory.", show_default="80")
    ] = None,
    tflops: Annotated[
        float | None,
        typer.Option(metavar="T", help="A GPU's peak in bf16.", show_default="an H100's 989"),
    ] = None,
    mfu: Annotated[
        float, typer.Option(metavar="SHARE", help="How much of the peak training reaches.")
    ] = 0.4,
    as_json: AsJson = False,
) -> None:
    """Say what a build would run and why, and its parameters, tokens, memory, time and disk.

    It needs no data. Example: quartz plan recipes/paper-7b.toml --devices 64 --pipeline 4
    """
    from smokyquartz.cli.plan_summary import plan_summary

    result = smokyquartz.plan(
        recipe,
        out,
        devices=devices,
        nodes=nodes,
        pipeline=pipeline,
        sequence=sequence,
        replicas=replicas,
        micro_batch=micro_batch,
        recompute=recompute,
        device_gb=device_gb,
        tflops=tflops,
        mfu=mfu,
    )
    show(result, as_json, plan_summary)
