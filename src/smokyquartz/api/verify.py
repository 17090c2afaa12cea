"""Check a run's chain of digests."""

from os import PathLike
from pathlib import Path

from smokyquartz.errors import QuartzError
from smokyquartz.lineage.chain import Verification, check_chain
from smokyquartz.lineage.origin import Origin
from smokyquartz.progress import shown
from smokyquartz.store.run import Run


def verify(
    run: str | PathLike[str],
    *,
    model: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> Verification:
    """Read everything from the raw files to the weights and scores again, and every step's batch.

    The result names the first thing that differs. `model` is the key of a model in the store.
    """
    origin = Origin(Run(Path(run)), model)
    if not origin.specs:
        raise QuartzError(f"No build has finished in {run}, so there is nothing to verify yet.")
    with shown(progress):
        return check_chain(origin, workers)
