"""Clean, stream and inspect sources with no recipe, and draft a first recipe for them."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa

from smokyquartz.api.build import Build, build
from smokyquartz.api.inputs import (
    Inputs,
    as_paths,
    grouped_by_folder,
    input_paths,
    recipe_from_sources,
    resolve_sources,
)
from smokyquartz.api.published_model import describe_published_model
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.locate import user_path
from smokyquartz.core.progress import show_progress
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.outputs import check_output, is_our_page, write_output
from smokyquartz.data.cleaning.cleaner import Cleaner
from smokyquartz.data.cleaning.scoring import load_or_train_scorer
from smokyquartz.data.inspection.profile import DEFAULT_SAMPLE_SIZE, SourceProfile, profile_sources
from smokyquartz.data.inspection.starter_recipe import draft_recipe, local_compute_budget
from smokyquartz.data.readers.objects import stream_files, stream_objects
from smokyquartz.data.readers.remote import is_url
from smokyquartz.reporting.offending_passages import offending_text
from smokyquartz.reporting.source_comparison import render_comparison


def clean(
    inputs: Inputs,
    out: str | PathLike[str],
    *,
    hub: str | Sequence[str] | None = None,
    dedup: bool | Mapping[str, Any] = True,
    quality: Mapping[str, Any] | None = None,
    workers: int | None = None,
    cluster: str | None = None,
    redo: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Build:
    """Clean and deduplicate `inputs` into `corpus/`, `removed/` and `audit/` of the run `out`.

    `inputs` is a path, glob or URL, or a list of them; a `datasets` object, an Arrow table, a
    data frame or an iterable of dicts or strings; or a dict of such inputs by name. `settings` are
    the keys of a source in a recipe (`kind`, `text`, `encoding`, `rules`, ...). `dedup` may be
    those of its `[dedup]` table, and `quality` those of `[quality]`. With `redo`, every shard is
    cleaned again.
    """
    table = dict(dedup) if isinstance(dedup, Mapping) else {"enabled": dedup}
    by_folder = grouped_by_folder(user_path(out), inputs)
    with resolve_sources(inputs, hub, settings, user_path(out), by_folder=by_folder) as sources:
        recipe = recipe_from_sources(sources, quality, dedup=table)
        return build(
            recipe,
            out,
            until="dedup",
            redo=["clean"] if redo else (),
            workers=workers,
            cluster=cluster,
            progress=progress,
        )


def iter_clean(
    inputs: Inputs = None,
    *,
    hub: str | None = None,
    scorer: str | PathLike[str] | None = None,
    **settings: Any,
) -> Iterator[Json]:
    """Yield the documents that cleaning keeps, as dicts with the columns of `corpus/`.

    `inputs` and `settings` are as for `clean`, and the input may be endless. Nothing is
    remembered from one batch to the next, so duplicates are not removed and there is no `split`.
    `scorer` is a run whose quality scorer to use.
    """
    quality = {"path": scorer} if scorer else None
    if inputs is None or input_paths(inputs) is not None:
        with resolve_sources(inputs, hub, settings) as tables:
            recipe = recipe_from_sources(tables, quality)
        readers = [
            stream_files(name, source, Path.cwd()) for name, source in recipe.sources.items()
        ]
    else:
        recipe = recipe_from_sources({"data": {"path": ".", **settings}}, quality)
        readers = [stream_objects("data", recipe.sources["data"], inputs)]
    if any(source.sets_rule("top_share") for source in recipe.sources.values()):
        raise QuartzError(
            "rules.top_share needs the whole source. Use `clean`, or rules.low_score."
        )
    # Made here and not in the generator, so that a wrong setting shows at the call.
    cleaners = [Cleaner(name, source, Path.cwd()) for name, source in recipe.sources.items()]
    quality_scorer = load_or_train_scorer(recipe)
    for cleaner in cleaners:
        cleaner.scorer = quality_scorer
    return _kept_documents(zip(cleaners, readers, strict=True))


def _kept_documents(sources: Iterable[tuple[Cleaner, Iterator[pa.RecordBatch]]]) -> Iterator[Json]:
    for cleaner, batches in sources:
        for batch in batches:
            for document in cleaner.clean(batch).kept.to_pylist():
                yield document | {"meta": json.loads(document["meta"])}


@dataclass(frozen=True)
class Inspection:
    """A profile of each source, and the page of plots if one was asked for."""

    sources: dict[str, SourceProfile]
    html: Path | None
    scorer: Json | None  # its held-out AUC and top n-gram features, by language


def inspect(
    inputs: Inputs = None,
    *,
    hub: str | Sequence[str] | None = None,
    sample: int = DEFAULT_SAMPLE_SIZE,
    html: str | PathLike[str] | None = None,
    quality: Mapping[str, Any] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Inspection:
    """Describe each source from `sample` of its documents, and write a page of plots to `html`.

    The other arguments are as for `clean`.
    """
    if sample < 1:
        raise QuartzError(f"--sample is {sample}. Give 1 or more.")
    if html:
        check_output(user_path(html), "--html", is_our_page)
    with resolve_sources(inputs, hub, settings, max_records=sample) as sources:
        recipe = recipe_from_sources(sources, quality)
        with show_progress(progress):
            scorer = load_or_train_scorer(recipe)
            profiles = profile_sources(recipe, sample, offending_text, scorer)
    facts = scorer.facts if scorer else None
    if html:
        write_output(user_path(html), render_comparison(profiles, facts), "--html", is_our_page)
    return Inspection(profiles, user_path(html) if html else None, facts)


@dataclass(frozen=True)
class RecipeDraft:
    """The recipe that `init` wrote."""

    path: Path
    text: str
    readings: dict[str, Json]  # by source: its layouts, and the files that were skipped


def init(
    paths: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    out: str | PathLike[str] = "recipe.toml",
    *,
    hub: str | Sequence[str] | None = None,
    start: str | PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> RecipeDraft:
    """Write a commented recipe to `out`, sized to the data and to this machine.

    With `start`, a model's folder, run or Hub name, the recipe continues its pre-training.
    `settings` are keys of a source, and go to each of them.
    """
    out = user_path(out)
    check_output(out, "--out")
    locations = as_paths([paths] if isinstance(paths, str | PathLike) else paths)
    with (
        resolve_sources(locations, hub, settings) as sources,
        show_progress(progress),
    ):
        recipe = recipe_from_sources(sources, None)
        model = None if start is None else describe_published_model(str(start), recipe, out.parent)
        profiles = profile_sources(recipe, DEFAULT_SAMPLE_SIZE, offending_text)
    if empty := [name for name, profile in profiles.items() if not profile.kept_text]:
        raise QuartzError(
            f"Cleaning would keep nothing of '{empty[0]}', mostly by the rule "
            f"{next(iter(profiles[empty[0]].rules))}. See why with `quartz inspect`, then leave it "
            "out or give --kind or --languages."
        )
    relative = {name: _relative_to(out.parent, keys) for name, keys in sources.items()}
    text = draft_recipe(relative, profiles, local_compute_budget(), model)
    write_output(out, text, "--out")
    return RecipeDraft(out, text, {name: profile.reading for name, profile in profiles.items()})


def _relative_to(folder: Path, keys: Json) -> Json:
    """Rewrite a source's paths from the working folder to the folder of its recipe."""

    def move(path: str) -> str:
        stays = is_url(path) or user_path(path).is_absolute()
        return path if stays else os.path.relpath(path, folder)

    relative: Json = {
        key: [*map(move, keys[key])]
        for key in ("path", "functions", "function_files", "block_lists")
        if key in keys
    }
    if len(relative.get("path", ())) == 1:
        relative["path"] = relative["path"][0]
    if "hub" in keys and Path(keys["hub"]).is_dir():
        relative["hub"] = move(keys["hub"])
    return keys | relative
