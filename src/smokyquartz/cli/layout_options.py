"""The options that share training among devices. None of them changes what is built."""

from typing import Annotated

import typer

Devices = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="GPUs, or CPU processes, that train.", show_default="1, or torchrun's"
    ),
]
Pipeline = Annotated[int, typer.Option(metavar="N", help="Stages that the layers are split into.")]
Sequence = Annotated[int, typer.Option(metavar="N", help="Devices that share each row's tokens.")]
Replicas = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Copies of the weights, each sharded over its own devices.",
        show_default="one for each node, if that fits",
    ),
]
MicroBatch = Annotated[
    int | None,
    typer.Option(metavar="ROWS", help="Rows in one pass of a device.", show_default="what fits"),
]
Recompute = Annotated[
    bool | None,
    typer.Option(
        "--recompute/--no-recompute",
        help="Activation checkpointing: less memory, a third more work.",
        show_default="only if needed",
    ),
]
