"""`quartz verify`."""

from typing import TYPE_CHECKING

import smokyquartz
from smokyquartz.cli.shell import AsJson, WorkerCount, print_json, show
from smokyquartz.cli.trail_options import RunFolder, StoredModel
from smokyquartz.errors import QuartzError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from smokyquartz.lineage.chain import Verification


def verify(
    run: RunFolder, model: StoredModel = None, workers: WorkerCount = None, as_json: AsJson = False
) -> None:
    """Check every digest from the raw files to the weights and scores, and every step's batch.

    Example: quartz verify runs/demo
    """
    result = smokyquartz.verify(run, model=model, workers=workers)
    if result.ok:
        show(result, as_json, _render)
        return
    if as_json:
        print_json(result)
    raise QuartzError(
        f"{result.difference}\nPut back what was there, or run `quartz build` again. If it is a "
        "file in the run, delete it first: a build takes one of the same size and time for sound."
    )


def _render(result: "Verification") -> "RenderableType":
    from rich.console import Group

    from smokyquartz.amounts import counted
    from smokyquartz.cli.tables import warning

    files = counted(result.raw_files, "raw file"), counted(result.stored_files, "stored file")
    lines: list[RenderableType] = [
        f"The chain holds: {' → '.join(result.stages)}.",
        f"Checked {', '.join(files)} and the batches of {counted(result.steps, 'step')}.",
    ]
    if away := result.unchecked:
        lines.append(
            warning(
                f"Not checked: {counted(len(away), 'raw file')}, such as {away[0]}. They are "
                "remote, replaced, or not where a build last read them."
            )
        )
    if added := result.foreign:
        amount = counted(len(added), "file")
        lines.append(warning(f"Not checked: {amount} that no build wrote, such as {added[0]}."))
    return Group(*lines)
