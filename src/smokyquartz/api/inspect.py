"""Look at sources before, or after, cleaning them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from smokyquartz.api.inputs import Inputs, recipe_of, sources_of
from smokyquartz.cleaning.scoring import scorer_of
from smokyquartz.errors import QuartzError, writing_to
from smokyquartz.inspection.page import page
from smokyquartz.inspection.profile import SAMPLE, Profile, profile_sources
from smokyquartz.progress import shown
from smokyquartz.store.files import Json, write_whole


@dataclass(frozen=True)
class Inspection:
    sources: dict[str, Profile]
    html: Path | None
    scorer: Json | None  # its held-out AUC and most telling n-grams, by language


def inspect(
    inputs: Inputs = None,
    *,
    hub: str | Sequence[str] | None = None,
    sample: int = SAMPLE,
    html: str | PathLike[str] | None = None,
    quality: Mapping[str, Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Inspection:
    """Describe each source from `sample` of its documents, and write a page of plots to `html`.

    The other arguments are as for `clean`, but each of a few paths is a source of its own.
    """
    if sample < 1:
        raise QuartzError(f"--sample is {sample}. Give 1 or more.")
    with sources_of(inputs, hub, settings, apart=True, most_records=sample) as sources:
        recipe = recipe_of(sources, quality)
        with shown(progress):
            scorer = scorer_of(recipe)
            profiles = profile_sources(recipe, sample, scorer)
    facts = scorer.facts if scorer else None
    if html:
        with writing_to(Path(html)):
            write_whole(Path(html), page(profiles, facts))
    return Inspection(profiles, Path(html) if html else None, facts)
