"""A table whose names can be long: a task's file, a model's folder, a recipe's key."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import SegmentLines

from smokyquartz.cli.tables import table, unbroken


@dataclass(frozen=True)
class FittedTable:
    """Where it is too wide, each row's names go on a line above its figures, unbroken."""

    names: Sequence[str]
    figures: Sequence[str]
    rows: Sequence[Sequence[str]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        names, figures, rows = self.names, self.figures, self.rows
        whole, unlimited = table(names, figures, rows), options.update_width(sys.maxsize)
        if console.measure(whole, options=unlimited).maximum <= options.max_width:
            yield whole
            return
        bare = table([], figures, [row[len(names) :] for row in rows])
        lines = console.render_lines(bare, unlimited, pad=False)
        yield SegmentLines(lines[: -len(rows)], new_lines=True)
        for row, line in zip(rows, lines[-len(rows) :], strict=True):
            yield unbroken(f" {', '.join(row[: len(names)])}")
            yield SegmentLines([line], new_lines=True)
