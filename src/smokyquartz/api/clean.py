"""Clean and deduplicate with no recipe."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from smokyquartz.api.build import Build, build
from smokyquartz.api.inputs import Inputs, recipe_of, sources_of


def clean(
    inputs: Inputs,
    out: str | PathLike[str],
    *,
    hub: str | Sequence[str] | None = None,
    dedup: bool | Mapping[str, Any] = True,
    quality: Mapping[str, Any] | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Build:
    """Write `corpus/`, `removed/` and `audit/` in the run folder `out`.

    `inputs` is a path, glob or URL, or a list of them; a `datasets` object, an Arrow table, a
    data frame or an iterable of dicts or strings; or a dict of such inputs by name. `settings` are
    the keys of a source in a recipe (`kind`, `text`, `encoding`, `rules`, ...). `dedup` may be
    those of its `[dedup]` table, and `quality` those of `[quality]`.
    """
    table = dict(dedup) if isinstance(dedup, Mapping) else {"enabled": dedup}
    with sources_of(inputs, hub, settings, scratch=Path(out)) as sources:
        recipe = recipe_of(sources, quality, dedup=table)
        return build(
            recipe, out, until="dedup", workers=workers, cluster=cluster, progress=progress
        )
