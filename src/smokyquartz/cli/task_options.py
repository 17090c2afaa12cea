"""The options that `eval` and `leakage` share."""

from pathlib import Path
from typing import Annotated

import typer

Data = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="The official downloads, unpacked.", show_default="fetch them"
    ),
]
Subjects = Annotated[str, typer.Option(metavar="A,B", help="Names or globs.", show_default="all")]
Limit = Annotated[
    int | None,
    typer.Option(metavar="N", help="The first test items of each subject.", show_default="all"),
]


def comma_list(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]
