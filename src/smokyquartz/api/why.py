"""Tell what became of one record."""

from os import PathLike

from smokyquartz.lineage.results import Story
from smokyquartz.lineage.trail import Trail


def why(
    run: str | PathLike[str], record: str, *, raw: bool = False, model: str | None = None
) -> Story:
    """The raw text, edits, signals, verdict and steps of the record with this id, URL or file:row.

    Personal data is masked unless `raw` is set. `model` is the key of a model in the store.
    """
    return Trail(run, model).why(record, raw=raw)
