"""`quartz export`."""

from pathlib import Path
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, WorkerCount, show


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    format: Annotated[
        str | None,
        typer.Option(
            metavar="F",
            help="jsonl for the corpus, megatron for the tokens, or model for a checkpoint.",
            show_default="model with --phase or --step, else jsonl",
        ),
    ] = None,
    phase: Annotated[str | None, typer.Option(metavar="P", help="The checkpoint's phase.")] = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="Its step.", show_default="the last one saved")
    ] = None,
    workers: WorkerCount = None,
    as_json: AsJson = False,
) -> None:
    """Write a run's corpus or tokens for another trainer, or a checkpoint as a Llama folder.

    Example: quartz export runs/first --format megatron --out handover

    Example: quartz export runs/first --phase base --step 100 --out early
    """
    done = smokyquartz.export(run, out, format=format, phase=phase, step=step, workers=workers)
    lines = [f"{out / split}: {count:,} documents" for split, count in done.documents.items()]
    if count := done.conversations_left_out:
        lines.append(
            f"{count:,} conversations are left out: this format has no mask to keep the loss on "
            "the replies. `smokyquartz.Batches` gives them with one."
        )
    model = f"{out}: the model after step {done.step} of '{done.phase}'"
    show(done, as_json, lambda _: "\n".join(lines or [model]))
