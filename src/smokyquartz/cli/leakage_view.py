"""The overlap scan and the loss test, in the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from smokyquartz.amounts import counted
from smokyquartz.api.leakage import Leakage
from smokyquartz.cli.tables import table, warning
from smokyquartz.leaks.loss_test import LossTest
from smokyquartz.overlap.scan import Flagged, Overlap
from smokyquartz.progress import printable

_ROWS = 15


def leakage_view(result: Leakage) -> RenderableType:
    parts: list[RenderableType] = [*map(warning, result.notes)]
    if result.overlap:
        parts += _overlap(result.task, result.overlap, result.trained_on)
    else:
        parts.append(Text("There is no overlap scan: that needs a run's corpus.", "dim"))
    return Group(*parts, *(_loss(result.loss) if result.loss else []))


def _overlap(task: str, overlap: Overlap, trained_on: list[str] | None) -> Iterator[RenderableType]:
    found, share = len(overlap.flagged), len(overlap.flagged) / overlap.items
    line = f"{task}: the corpus holds {found:,} of {counted(overlap.items, 'item')} ({share:.2%})."
    yield Text(printable(line), "bold")
    # The questions on one story are one row.
    rows: dict[object, list[Flagged]] = {}
    for item in overlap.flagged:
        key = (item.subject, *item.documents) if item.found == "context" else id(item)
        rows.setdefault(key, []).append(item)
    if rows:
        read = None if trained_on is None else set(trained_on)
        shown = [_row(items, read) for items in [*rows.values()][:_ROWS]]
        yield table(["item", "found", "first in", "which is"], ["share", "documents"], shown)
    if len(rows) > _ROWS:
        yield Text(f"and {len(rows) - _ROWS:,} more: --json lists them all.", "dim")
    if overlap.flagged_non_test:
        yield Text(f"It also holds {counted(overlap.flagged_non_test, 'item')} of other splits.")
    if overlap.unchecked:
        yield Text(f"Too short to look for: {counted(overlap.unchecked, 'item')}.", "dim")


def _row(items: list[Flagged], read: set[str] | None) -> list[object]:
    item = items[0]
    name = f"{item.subject}:{item.index}" + (f" and {len(items) - 1} more" if items[1:] else "")
    if not item.in_training:
        document, state = item.documents[0], "held out"
    elif read is None:
        document, state = item.documents[0], "for training"
    else:
        document = min(item.documents, key=lambda id: id not in read)
        state = "trained on" if document in read else "not read yet"
    return [name, item.found, document, state, f"{item.share:.0%}", f"{item.count:,}"]


def _loss(test: LossTest) -> Iterator[RenderableType]:
    sets = {
        "non-test split": test.non_test,
        "test split": test.test,
        "general text": test.general,
        "reference set": test.reference,
    }
    rows = [
        [name, f"{mean.loss:.3f}", f"{mean.low:.3f} to {mean.high:.3f}", f"{mean.items:,}"]
        for name, mean in sets.items()
        if mean
    ]
    rows += [
        [name, f"{getattr(test, name):+.3f}", f"{low:+.3f} to {high:+.3f}", ""]
        for name, (low, high) in test.intervals.items()
    ]
    rows += [
        [f"{name} at equal length", f"{d.value:+.3f}", f"{d.low:+.3f} to {d.high:+.3f}", ""]
        for name, d in test.at_equal_length.items()
    ]
    yield ""
    if rows:
        yield table(["loss"], ["nats a token", "95% interval", "texts"], rows)
    if test.non_test and not test.general:
        yield Text("delta_domain needs general text: give --general FILE.", "dim")
    style = "bold yellow" if test.verdict == "evidence" else "bold"
    yield Text.assemble((f"Loss test: {test.verdict}. ", style), test.reason)
