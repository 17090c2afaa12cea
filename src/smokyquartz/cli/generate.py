"""`quartz generate`."""

from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.sampling_options import MaxTokens, Model, Seed, Temperature, TopP
from smokyquartz.cli.shell import AsJson, print_json, show


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    max_tokens: MaxTokens = 100,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.95,
    seed: Seed = 0,
    trace: Annotated[
        bool, typer.Option("--trace", help="Then find the text in the run's corpus and training.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt. A run speaks with the model of its last finished phase.

    Example: quartz generate runs/demo@base "def main("
    """
    from smokyquartz.progress import printable

    unprinted = [prompt]  # held back until the model has loaded without an error

    def stream(text: str) -> None:
        if not as_json:
            print(printable("".join([*unprinted, text])), end="", flush=True)
            unprinted.clear()

    result = smokyquartz.generate(
        model,
        prompt,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        trace=trace,
        on_text=stream,
    )
    if as_json:
        print_json(result)
    else:
        stream("\n")
        if result.trace:
            from smokyquartz.cli.trace_view import trace_view

            print()
            show(result.trace, False, trace_view)
