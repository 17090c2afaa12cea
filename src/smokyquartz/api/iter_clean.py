"""Clean a stream as it is consumed, with no run folder."""

import json
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from smokyquartz.api.inputs import Inputs, paths_in, recipe_of, sources_of
from smokyquartz.cleaning.judge import Cleaner
from smokyquartz.cleaning.scoring import scorer_of
from smokyquartz.errors import QuartzError
from smokyquartz.sources.lazy import read_files, read_objects
from smokyquartz.store.files import Json


def iter_clean(
    inputs: Inputs = None,
    *,
    hub: str | None = None,
    scorer: str | PathLike[str] | None = None,
    **settings: Any,
) -> Iterator[Json]:
    """Yield the documents that cleaning keeps, as dicts with the columns of `corpus/`.

    `inputs` and `settings` are as for `clean`, and the input may be endless. Nothing is
    remembered from one batch to the next, so copies are not removed and there is no `split`.
    `scorer` is a run whose quality scorer to use.
    """
    quality = {"path": scorer} if scorer else None
    if inputs is None or paths_in(inputs) is not None:
        with sources_of(inputs, hub, settings) as tables:
            recipe = recipe_of(tables, quality)
        readers = [read_files(name, source, Path.cwd()) for name, source in recipe.sources.items()]
    else:
        recipe = recipe_of({"data": {"path": ".", **settings}}, quality)
        readers = [read_objects("data", recipe.sources["data"], inputs)]
    if any(source.uses("top_share") for source in recipe.sources.values()):
        raise QuartzError(
            "rules.top_share needs the whole source. Use `clean`, or rules.low_score."
        )
    # Made here and not in the generator, so that a wrong setting shows at the call.
    cleaners = [Cleaner(name, source, Path.cwd()) for name, source in recipe.sources.items()]
    loaded = scorer_of(recipe)
    for cleaner in cleaners:
        cleaner.scorer = loaded
    return _kept(zip(cleaners, readers, strict=True))


def _kept(sources: Iterable[tuple[Cleaner, Iterator[pa.RecordBatch]]]) -> Iterator[Json]:
    for cleaner, batches in sources:
        for batch in batches:
            for document in cleaner.clean(batch).kept.to_pylist():
                yield document | {"meta": json.loads(document["meta"])}
