"""The arguments that `trace`, `why`, `batch`, `verify` and `gc` share."""

from pathlib import Path
from typing import Annotated

import typer

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
StoredModel = Annotated[
    str | None,
    typer.Option(metavar="KEY", help="Answer for an earlier model. `quartz gc` lists the keys."),
]
PhaseName = Annotated[
    str | None, typer.Option(metavar="P", help="The step's phase. Default: the first.")
]
