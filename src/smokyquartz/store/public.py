"""Keep a run's public folder equal to stored files, without losing anything of the user's."""

import time
import uuid
from collections.abc import Mapping
from pathlib import Path

from smokyquartz import progress
from smokyquartz.store.files import Json, intact, link

# By path in the run: what was published there, or None for a file that is still being written.
Published = Mapping[str, Json | None]


def _present(run: Path, folder: str) -> list[str]:
    """The files in a public folder. A public file, such as the report, stands for itself."""
    inside = (path for path in (run / folder).rglob("*") if path.is_symlink() or path.is_file())
    paths = [run / folder] if (run / folder).is_file() else inside
    return [path.relative_to(run).as_posix() for path in paths]


def up_to_date(run: Path, folder: str, published: Published, wanted: Mapping[str, Json]) -> bool:
    ours = {name: published[name] for name in _present(run, folder) if name in published}
    return ours.keys() == wanted.keys() and all(
        file and file["sha256"] == wanted[name]["sha256"] and intact(run / name, file)
        for name, file in ours.items()
    )


def replace_folder(
    run: Path, folder: str, published: Published, wanted: Mapping[str, Path], scratch: Path
) -> None:
    """Swap in hard links to `wanted`. The user's own files move over, and edited ones aside."""
    staging = scratch / uuid.uuid4().hex
    aside = run / "edited" / time.strftime("%Y-%m-%d-%H%M%S")
    staging.mkdir()
    for name, stored in wanted.items():
        link(stored, staging / name)
    for name in _present(run, folder):
        file = published.get(name)
        if name not in published and name not in wanted:
            link(run / name, staging / name)
        elif name not in published or (file and not intact(run / name, file)):
            link(run / name, aside / name)
            progress.say(f"{name} was changed outside a build. That version is now in {aside}.")
    if (run / folder).exists():
        (run / folder).rename(staging / "replaced")
    if (staging / folder).exists():
        (staging / folder).rename(run / folder)
