"""An inspection in the terminal: examples first, so that the figures end up on the screen."""

from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from smokyquartz.amounts import percent
from smokyquartz.api.inspect import Inspection
from smokyquartz.cli.reading_summary import reading_lines
from smokyquartz.inspection.comparison import Profiles, examples, facts, shares
from smokyquartz.inspection.scores import scorer_lines
from smokyquartz.progress import printable

_SIDE_BY_SIDE = 4
_BAR_CELLS = {1: 30, 2: 16, 3: 7, 4: 2}  # by the number of columns, to fit in 80
_RULE_EXAMPLES = 3


def inspection_view(inspection: Inspection) -> RenderableType:
    profiles = list(inspection.sources.items())
    parts = [part for name, _ in profiles for part in _examples(name, inspection.sources)]
    for start in range(0, len(profiles), _SIDE_BY_SIDE):
        parts += [_table(dict(profiles[start : start + _SIDE_BY_SIDE])), ""]
    notes = [line for name, profile in profiles for line in reading_lines(name, profile.reading)]
    parts += [Text(printable(line)) for line in scorer_lines(inspection.scorer)]
    parts += [Text(printable(line), "dim") for line in notes]
    return Group(*parts, *([Text(f"Plots are in {inspection.html}")] if inspection.html else []))


def _examples(name: str, profiles: Profiles) -> Iterator[RenderableType]:
    for heading, example in examples(profiles[name], _RULE_EXAMPLES):
        yield Text.assemble((printable(heading), "bold"), "  ", (printable(example.id), "dim"))
        lines = filter(None, map(str.strip, printable(example.text).split("\n")))
        yield Padding(Text(" ↵ ".join(lines)), (0, 0, 1, 2))


def _table(profiles: Profiles) -> Table:
    columns = [Column(Text(name), overflow="fold") for name in profiles]
    table = Table("", *columns, box=box.SIMPLE_HEAD, show_edge=False)
    for name, cells in facts(profiles).items():
        table.add_row(name, *cells)
    cells_in_bar = _BAR_CELLS[len(profiles)]
    for section in shares(profiles):
        table.add_row()
        table.add_row(Text(section.title, "bold"))
        for label, row in section.rows.items():
            bars = (
                Text.assemble(f"{percent(share):>6} ", ("█" * round(share * cells_in_bar), "cyan"))
                for share in row
            )
            table.add_row(Text(printable(label)), *bars)
    return table
