"""`quartz export`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import smokyquartz
from smokyquartz.cli.shell import AsJson, WorkerCount, show

if TYPE_CHECKING:
    from smokyquartz.api.export import Export


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new or empty folder.")],
    format: Annotated[
        str | None,
        typer.Option(
            metavar="F",
            help="jsonl for the corpus, megatron for the tokens, or model for a checkpoint.",
            show_default="megatron with --tokenizer, model with --phase or --step, else jsonl",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            help="For megatron: a run, a folder, a tokenizer.json or a Hub name.",
            show_default="the run's own",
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

    Example: quartz export runs/cleaned --tokenizer openai-community/gpt2 --out tokens

    Example: quartz export runs/first --phase base --step 100 --out early
    """
    done = smokyquartz.export(
        run, out, format=format, tokenizer=tokenizer, phase=phase, step=step, workers=workers
    )
    show(done, as_json, _render)


def _render(done: "Export") -> str:
    if done.phase:
        return f"{done.folder}: the model after step {done.step} of '{done.phase}'"
    lines = [
        f"{done.folder / split}: {count:,} documents"
        + (f", {done.tokens[split]:,} tokens" if done.tokens else "")
        for split, count in done.documents.items()
    ]
    if count := done.conversations_left_out:
        lines.append(
            f"{count:,} conversations are left out: this format has no mask to keep the loss on "
            "the replies. `smokyquartz.Batches` gives them with one."
        )
    if done.weights:
        pairs = [(f"{weight:g}", str(done.folder / name)) for name, weight in done.weights.items()]
        lines.append(f"For Megatron: --data-path {' '.join(map(shlex.join, pairs))}")
    return "\n".join(lines)
