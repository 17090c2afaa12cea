"""Scores in the terminal, after `quartz eval` or a build."""

from collections.abc import Iterator

from rich.console import RenderableType, group

from smokyquartz.cli.fitted_table import FittedTable
from smokyquartz.cli.tables import warning
from smokyquartz.evaluation.tables import Results, remarks, score_tables
from smokyquartz.progress import printable


@group()
def score_summary(results: Results) -> Iterator[RenderableType]:
    for number, (title, names, figures, rows) in enumerate(score_tables(results)):
        if number:
            yield printable(title)
        yield FittedTable(names, figures, rows)
        yield ""
    yield from map(warning, remarks(results))
