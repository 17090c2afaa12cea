"""A trace and a batch, in the terminal."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult, group
from rich.text import Text

from smokyquartz.amounts import counted
from smokyquartz.cli.tables import unbroken, warning
from smokyquartz.lineage.results import Batch, Hit, Trace
from smokyquartz.lineage.wording import exposure, occurrences
from smokyquartz.progress import printable
from smokyquartz.schema import TRAIN

_SHORT_CHARACTERS = 240
# A line may break after each of these: a wide character with its closing marks, or a word.
_WORD = re.compile(
    r"(?:[\u2e80-\U0003ffff][，。、；：？！”）》]*|[^\s\u2e80-\U0003ffff]{1,40}|\s)\s*"
)


def one_line(text: str, most: int | None = _SHORT_CHARACTERS) -> str:
    """Safe to print, and unable to pass for a line of the output. The middle goes if it is long."""
    text = re.sub(r"\s+", lambda space: " ⏎ " if "\n" in space[0] else " ", text)
    if most and len(text) > most:
        text = f"{text[: most * 2 // 3]} … {text[-most // 3 :]}"
    return printable(text)


def indented(text: Text | str, depth: int = 2) -> RenderableType:
    return _Indented(Text.assemble(text), depth)


@dataclass
class _Indented:
    """Rich would break a line only at a space, which Chinese does not have, and pad it."""

    text: Text
    depth: int

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> RenderResult:
        width = options.max_width - self.depth
        for line in self.text.split(allow_blank=True):
            line.expand_tabs()
            breaks, used = [], 0
            for word in _WORD.finditer(line.plain):
                if used and used + cell_len(word[0].rstrip()) > width:
                    breaks.append(word.start())
                    used = 0
                used += cell_len(word[0])
            for part in line.divide(breaks):
                indented = Text.assemble(" " * self.depth, part, no_wrap=True, overflow="ignore")
                indented.rstrip()
                yield indented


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
    shares = ", ".join(f"{name} {n / tokens.total():.0%}" for name, n in tokens.most_common())
    pieces = counted(len(batch.documents), "piece")
    yield Text(printable(f"Step {batch.step} of {batch.phase}: {pieces}; {shares}."), "bold")
    if not (metrics := batch.metrics):
        yield "It has not been trained yet."
    elif "skipped" in metrics:
        yield warning("It was skipped: its loss or gradient was not finite.")
    else:
        yield f"Loss {metrics['loss']:.4f}, gradient norm {metrics['gradient_norm']:.3f}."
    yield ""
    for each in batch.documents:
        place = f"characters {each.start:,}-{each.end:,}, {counted(each.tokens, 'token')}"
        line = unbroken(one_line(each.id, None))
        line.stylize("cyan")
        yield line.append(f"  {place}", "dim")
        yield indented(printable(each.text) if full else one_line(each.text))
