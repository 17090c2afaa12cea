"""A trace and a batch, in the terminal."""

import re
from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType, group
from rich.padding import Padding
from rich.text import Text

from smokyquartz.amounts import counted
from smokyquartz.cli.tables import unbroken, warning
from smokyquartz.lineage.results import Batch, Hit, Trace
from smokyquartz.lineage.wording import exposure, occurrences
from smokyquartz.progress import printable
from smokyquartz.schema import TRAIN

_SHORT_CHARACTERS = 240


def one_line(text: str, most: int | None = _SHORT_CHARACTERS) -> str:
    """Safe to print, and unable to pass for a line of the output. The middle goes if it is long."""
    text = re.sub(r"\s+", lambda space: " ⏎ " if "\n" in space[0] else " ", text)
    if most and len(text) > most:
        text = f"{text[: most * 2 // 3]} … {text[-most // 3 :]}"
    return printable(text)


def indented(line: RenderableType, depth: int = 2) -> RenderableType:
    return Padding(line, (0, 0, 0, depth), expand=False)


@group()
def trace_view(trace: Trace) -> Iterator[RenderableType]:
    if trace.checkpoint:
        yield Text(printable(f"In what had been trained on by {trace.checkpoint}:\n"))
    if not trace.spans:
        yield "No part of the text occurs."
    for span in trace.spans:
        yield Text.assemble((f"“{one_line(span.text)}”", "bold"), "  ", (occurrences(span), "dim"))
        for hit in span.documents:
            yield from _hit(hit, trace.trained)
        yield ""
    if any(span.count for span in trace.spans):
        yield Text(trace.note, "dim")


def _hit(hit: Hit, trained: bool) -> Iterator[RenderableType]:
    line = unbroken(f"  {one_line(hit.id, None)}")
    line.stylize("cyan")
    yield line.append(f"  {'exact' if hit.exact else 'folded'}", "green" if hit.exact else "yellow")
    # The brackets mark the match where there is no colour.
    match = f"«{one_line(hit.match)}»", "bold reverse"
    yield indented(Text.assemble(one_line(hit.before), match, one_line(hit.after)), 4)
    if trained or hit.split != TRAIN:
        yield indented(Text(printable(exposure(hit.steps, hit.split, trained)), "magenta"), 4)


@group()
def batch_view(batch: Batch, full: bool) -> Iterator[RenderableType]:
    tokens = Counter[str]()
    for each in batch.documents:
        tokens[each.source] += each.tokens
        place = f"characters {each.start:,}-{each.end:,}, {counted(each.tokens, 'token')}"
        line = unbroken(one_line(each.id, None))
        line.stylize("cyan")
        yield line.append(f"  {place}", "dim")
        yield indented(Text(printable(each.text) if full else one_line(each.text)))
    shares = ", ".join(f"{name} {n / tokens.total():.0%}" for name, n in tokens.most_common())
    pieces = counted(len(batch.documents), "piece")
    yield Text(printable(f"\nStep {batch.step} of {batch.phase}: {pieces}; {shares}."), "bold")
    if not (metrics := batch.metrics):
        yield "It has not been trained yet."
    elif "skipped" in metrics:
        yield warning("It was skipped: its loss or gradient was not finite.")
    else:
        yield f"Loss {metrics['loss']:.4f}, gradient norm {metrics['gradient_norm']:.3f}."
