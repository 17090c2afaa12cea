"""Scores in the terminal, after `quartz eval` or a build."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult, group
from rich.segment import SegmentLines

from smokyquartz.cli.tables import table, unbroken, warning
from smokyquartz.evaluation.tables import Results, ScoreTable, remarks, score_tables
from smokyquartz.progress import printable


@group()
def score_summary(results: Results) -> Iterator[RenderableType]:
    for number, scores in enumerate(score_tables(results)):
        if number:
            yield printable(scores.title)
        yield _Fitted(scores)
        yield ""
    yield from map(warning, remarks(results))


@dataclass(frozen=True)
class _Fitted:
    """Where the table is too wide, each row's names go on a line above its figures, unbroken."""

    scores: ScoreTable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        _, names, figures, rows = self.scores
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
