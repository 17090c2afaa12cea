"""Read one step's batch."""

from os import PathLike

from smokyquartz.lineage.results import Batch
from smokyquartz.lineage.trail import Trail


def batch(
    run: str | PathLike[str],
    *,
    step: int,
    phase: str | None = None,
    raw: bool = False,
    model: str | None = None,
) -> Batch:
    """What a step of a phase (the first, by default) takes from each document, as text.

    With `raw`, personal data that the recipe left in the corpus is not masked. `model` is
    the key of a model in the store.
    """
    return Trail(run, model).batch(phase, step, raw=raw)
