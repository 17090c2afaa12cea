"""The look of tables in the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from smokyquartz.progress import printable


def table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Columns of names, set to the left, and then of figures, set to the right."""
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", overflow="fold") for name in figures]
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        made.add_row(*(Text(printable(str(cell))) for cell in row))
    return made


def warning(line: str) -> Text:
    return Text(printable(line), "yellow")


def unbroken(line: str) -> Text:
    """For a path or a command, which must stay in one piece to be copied."""
    return Text(printable(line), no_wrap=True, overflow="ignore")
