"""`quartz chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

import smokyquartz
from smokyquartz.cli.sampling_options import MaxTokens, Model, Seed, Temperature, TopP
from smokyquartz.cli.shell import AsJson, print_json
from smokyquartz.errors import QuartzError


def chat(
    model: Model,
    message: Annotated[
        str | None, typer.Argument(metavar="MESSAGE", help="Answer only this, and end.")
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.8,
    top_p: TopP = 0.95,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Talk with a model that is tuned for chat. Each line is a message, and Ctrl-D ends.

    Example: quartz chat HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from smokyquartz.progress import printable

    def stream(text: str) -> None:
        if not as_json:
            print(printable(text), end="", flush=True)

    opened = smokyquartz.Chat(
        model, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed
    )
    is_live = message is None and sys.stdin.isatty()
    messages = [{"role": "system", "content": system}] if system else []
    reply = None
    for words in _lines(is_live) if message is None else [message]:
        try:
            reply = opened.reply([*messages, {"role": "user", "content": words}], stream)
        except QuartzError as error:
            if not is_live:
                raise
            print(printable(str(error)), file=sys.stderr)  # the talk so far is not lost
            continue
        messages = reply.messages
        stream("\n")
        if reply.forgotten:
            print(f"(The oldest {reply.forgotten} messages no longer fit.)", file=sys.stderr)
    if as_json:
        print_json(reply or {"messages": messages})


def _lines(is_live: bool) -> Iterator[str]:
    if is_live:
        # With it, `input` has history, and deletes a Chinese character whole.
        with suppress(ImportError):
            import readline  # noqa: F401
    with suppress(EOFError):
        while True:
            if (line := input("> " if is_live and sys.stdout.isatty() else "")).strip():
                yield line
