"""A trace and a batch, in the terminal."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import RenderableType, group
from rich.padding import Padding
from rich.text import Text

from smokyquartz.amounts import counted
from smokyquartz.cli.tables import unbroken, warning
from smokyquartz.lineage.results import Batch, Hit, Span, Step, Trace
from smokyquartz.progress import printable
from smokyquartz.schema import TRAIN, VALIDATION

_MOST_RUNS = 12  # of consecutive steps, for one phase
_SHORT_CHARACTERS = 240


def one_line(text: str, most: int | None = _SHORT_CHARACTERS) -> str:
    """Safe to print, and unable to pass for a line of the output. The middle goes if it is long."""
    text = re.sub(r"[ \t]{2,}|\t", " ", re.sub(r"\s*[\n\u2028\u2029]\s*", " ⏎ ", text))
    if most and len(text) > most:
        text = f"{text[: most * 2 // 3]} … {text[-most // 3 :]}"
    return printable(text)


def indented(line: RenderableType, depth: int = 2) -> RenderableType:
    return Padding(line, (0, 0, 0, depth), expand=False)


def exposure(steps: Sequence[Step], split: str, trained: bool, full: bool = False) -> str:
    """In words, which steps trained on a text or why none did."""
    if split != TRAIN:
        return f"{'held out' if split == VALIDATION else split}: never trained on"
    if not steps:
        return "no step trained on it" if trained else "nothing has been trained yet"
    phases = []
    for phase, grouped in groupby(steps, lambda step: step.phase):
        own = list(grouped)
        runs = list(_runs(own))
        if len(runs) > _MOST_RUNS and not full:
            runs[_MOST_RUNS:] = [f"… ({len(own):,} in all)"]
        phases.append(f"{phase} step{'s' * (len(own) > 1)} {', '.join(runs)}")
    return printable(f"trained on at {'; '.join(phases)}")


def _runs(steps: Sequence[Step]) -> Iterator[str]:
    for (_, skipped), grouped in groupby(
        enumerate(steps), lambda s: (s[1].step - s[0], s[1].skipped)
    ):
        first, *rest = (step.step for _, step in grouped)
        yield f"{first}{f'-{rest[-1]}' if rest else ''}{' (skipped)' * skipped}"


@group()
def trace_view(trace: Trace) -> Iterator[RenderableType]:
    if trace.checkpoint:
        yield Text(printable(f"In what had been trained on by {trace.checkpoint}:\n"))
    if not trace.spans:
        yield "No part of the text occurs."
    for span in trace.spans:
        yield Text.assemble((f"“{one_line(span.text)}”", "bold"), "  ", (_figures(span), "dim"))
        for hit in span.documents:
            yield from _hit(hit, trace.trained)
        yield ""
    if any(span.count for span in trace.spans):
        yield Text(trace.note, "dim")


def _figures(span: Span) -> str:
    figures = f"{counted(span.units, 'unit')}, {counted(span.count, 'occurrence')}"
    if span.exact_count not in (None, span.count):
        return f"{figures}, {span.exact_count:,} exact"
    return figures


def _hit(hit: Hit, trained: bool) -> Iterator[RenderableType]:
    line = unbroken(f"  {one_line(hit.id, None)}")
    line.stylize("cyan")
    yield line.append(f"  {'exact' if hit.exact else 'folded'}", "green" if hit.exact else "yellow")
    # The brackets mark the match where there is no colour.
    match = f"«{one_line(hit.match)}»", "bold reverse"
    yield indented(Text.assemble(one_line(hit.before), match, one_line(hit.after)), 4)
    if trained or hit.split != TRAIN:
        yield indented(Text(exposure(hit.steps, hit.split, trained), "magenta"), 4)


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
