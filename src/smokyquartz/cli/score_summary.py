"""Scores in the terminal, after `quartz eval` or a build."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType, group

from smokyquartz.cli.fitted_table import FittedTable
from smokyquartz.cli.tables import unbroken, warning
from smokyquartz.evaluation.tables import Results, remarks, score_tables
from smokyquartz.progress import printable

if TYPE_CHECKING:
    from smokyquartz.api.evaluate import Evaluation


@group()
def score_summary(results: Results) -> Iterator[RenderableType]:
    for number, (title, names, figures, rows) in enumerate(score_tables(results)):
        if number:
            yield printable(title)
        yield FittedTable(names, figures, rows)
        yield ""
    yield from map(warning, remarks(results))


@group()
def evaluation_view(result: "Evaluation") -> Iterator[RenderableType]:
    models, first = [result, *result.others], next(iter(result.tasks.values()))
    yield score_summary({m.model: {name: vars(t) for name, t in m.tasks.items()} for m in models})
    yield f"Protocol {first.protocol}, in {first.precision}. Each item's prompt and output:"
    for model in models:
        yield unbroken(f"  {next(iter(model.tasks.values())).file.parent}")
