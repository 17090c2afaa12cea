"""The options that `generate` and `chat` share."""

from typing import Annotated

import typer

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, RUN@PHASE, a Llama folder or a Hub name.")
]
MaxTokens = Annotated[int, typer.Option(metavar="N", help="Stop after this many.")]
Temperature = Annotated[float, typer.Option(metavar="T", help="0 is greedy.")]
TopP = Annotated[
    float, typer.Option(metavar="P", help="Draw from the likeliest tokens up to this chance.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="Another seed, another sample.")]
