"""Find a text in a run's corpus and in its training."""

from os import PathLike

from smokyquartz.lineage.results import Trace
from smokyquartz.lineage.spans import refuse_too_long
from smokyquartz.lineage.trail import Trail
from smokyquartz.progress import shown


def trace(
    run: str | PathLike[str],
    text: str,
    *,
    count: bool = False,
    phase: str | None = None,
    step: int | None = None,
    spans: int = 10,
    documents: int | None = None,
    model: str | None = None,
    build_index: bool = False,
    workers: int | None = None,
    progress: bool = True,
) -> Trace:
    """The longest and rarest spans of `text` that occur in the corpus, with documents and steps.

    With `count`, the one span is the whole text. `phase` and `step` limit the search to what had
    been trained on by then. `model` is the key of a model in the store. A missing index is built
    first; above 100 GB of text, only with `build_index`. For many texts, keep a `Trail` open.
    """
    refuse_too_long(text)  # now, and not after an index has been built
    trail = Trail(run, model)
    listed = {} if documents is None else {"documents": documents}
    with shown(progress):
        trail.ensure_index(workers, any_size=build_index)
        if count:
            return trail.count(text, phase=phase, step=step, **listed)
        return trail.trace(text, phase=phase, step=step, spans=spans, **listed)
