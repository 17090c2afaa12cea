"""Write a first recipe for some files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from smokyquartz.api.inputs import as_paths, recipe_of, sources_of
from smokyquartz.errors import QuartzError, writing_to
from smokyquartz.inspection.draft import draft_recipe
from smokyquartz.inspection.profile import SAMPLE, profile_sources
from smokyquartz.inspection.sizing import this_machine
from smokyquartz.progress import shown
from smokyquartz.sources.remote import is_url
from smokyquartz.store.files import Json, write_whole


@dataclass(frozen=True)
class Draft:
    path: Path
    text: str


def init(
    paths: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    out: str | PathLike[str] = "recipe.toml",
    *,
    hub: str | Sequence[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Draft:
    """Write a commented recipe to `out`, sized to the data and to this machine.

    `settings` are keys of a source, and go to each of them.
    """
    out = Path(out)
    if out.exists():
        raise QuartzError(f"{out} exists. Remove it, or give another --out.")
    given = as_paths([paths] if isinstance(paths, str | PathLike) else paths)
    with sources_of(given, hub, settings, apart=True) as sources, shown(progress):
        profiles = profile_sources(recipe_of(sources, None), SAMPLE)
    if lost := [name for name, profile in profiles.items() if not profile.kept_text]:
        raise QuartzError(
            f"Cleaning would keep nothing of '{lost[0]}', mostly by the rule "
            f"{next(iter(profiles[lost[0]].rules))}. See why with `quartz inspect`, then leave it "
            "out or give --kind or --languages."
        )
    moved = {name: _seen_from(out.parent, keys) for name, keys in sources.items()}
    text = draft_recipe(moved, profiles, this_machine())
    with writing_to(out):
        write_whole(out, text)
    return Draft(out, text)


def _seen_from(folder: Path, keys: Json) -> Json:
    """The source's paths were relative to the working folder, and a recipe's are to itself."""

    def move(path: str) -> str:
        stays = is_url(path) or Path(path).expanduser().is_absolute()
        return path if stays else os.path.relpath(path, folder)

    moved: Json = {
        key: [*map(move, keys[key])] for key in ("path", "functions", "block_lists") if key in keys
    }
    if len(moved.get("path", ())) == 1:
        moved["path"] = moved["path"][0]
    if "hub" in keys and Path(keys["hub"]).is_dir():
        moved["hub"] = move(keys["hub"])
    return keys | moved
