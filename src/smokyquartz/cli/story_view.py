"""One record's story, in the terminal."""

from collections.abc import Iterator
from itertools import groupby

from rich.console import RenderableType, group
from rich.text import Text

from smokyquartz.amounts import counted
from smokyquartz.cli.tables import table, unbroken
from smokyquartz.cli.trace_view import indented, one_line
from smokyquartz.lineage.results import Change, Story
from smokyquartz.lineage.wording import check_cells, verdict
from smokyquartz.progress import printable

_MOST_CHARACTERS, _MOST_LINES, _MOST_EDITS = 1200, 24, 5


@group()
def story_view(story: Story, full: bool) -> Iterator[RenderableType]:
    title = unbroken(one_line(story.id, None))
    title.stylize("bold")
    yield title.append(f"  {story.kind}, {story.language}", "not bold dim")
    if story.url:
        yield unbroken(one_line(story.url, None))
    if story.same_url:
        yield Text(one_line(f"Also at this URL: {', '.join(story.same_url)}"))

    yield Text(f"\nRaw text ({counted(len(story.raw), 'character')})", "bold")
    shown = story.raw if full else "\n".join(story.raw[:_MOST_CHARACTERS].split("\n")[:_MOST_LINES])
    yield indented(Text(printable(shown) + " …" * (shown != story.raw)))

    yield Text(f"\n{counted(len(story.edits), 'edit')}", "bold")
    for name, grouped in groupby(story.edits, lambda change: change.name):
        changes = list(grouped)
        yield indented(Text(one_line(name), "cyan"))
        for change in changes if full else changes[:_MOST_EDITS]:
            yield indented(_diff(change, full), 4)
        if changes[_MOST_EDITS:] and not full:
            yield indented(f"and {len(changes) - _MOST_EDITS:,} more (--full shows all)", 4)

    if story.checks:
        yield ""
        rows = map(check_cells, story.checks)
        yield table(["rule", "signal"], ["value", "removes", ""], rows)
    yield ""
    yield Text(one_line(verdict(story, full), None), "bold red" if story.rule else "bold green")


def _diff(change: Change, full: bool) -> Text:
    """As `git diff --word-diff` writes it."""
    old, new = (one_line(t, None) if full else one_line(t) for t in (change.old, change.new))
    old = (
        old if change.old.strip().isprintable() or len(change.old) > 8 else ascii(change.old)[1:-1]
    )
    return Text.assemble(
        (one_line(change.before), "dim"),
        (f"[-{old}-]" * bool(old), "red"),
        (f"{{+{new}+}}" * bool(new), "green"),
        (one_line(change.after), "dim"),
    )
