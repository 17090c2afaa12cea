"""Turn the inputs of `clean`, `inspect` and `init` into the named sources of a recipe."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

from smokyquartz.core.errors import QuartzError, writing_to
from smokyquartz.core.recipe import Recipe, parse_recipe
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.record import is_run, read_record
from smokyquartz.data.readers import remote
from smokyquartz.data.readers.files import distinct_names
from smokyquartz.data.readers.folders import split_pattern
from smokyquartz.data.readers.objects import OBJECTS_FILE_NAME, sample_objects, write_objects

# A path, glob or URL, or a list of them; a `datasets` object, an Arrow table or a data frame; any
# iterable of dicts or strings; or a dict that gives each of several such inputs a name.
Inputs = Any

_HUB_KEYS = ("config", "split", "revision")
_MAX_SEPARATE_PATHS, _MAX_SHARD_SERIES = 8, 32
_SERIAL = re.compile(r"\b[\da-f]{8,}\b|\d+")  # a shard's hash or number
_SHARD_NUMBER = re.compile(r"\d+-of-\d+(-[\da-f]{8,})?|(?<=\.part)\d+|(?<![^\W_])0\d{2,}(?![^\W_])")
_PROSE = re.compile(r"\s|[,!?，。！？]")
_PATH = re.compile(r"[!-~]*/[!-~]*|.*\.[a-z][a-z0-9]{1,7}|.*/.*\*.*")  # a slash, a suffix or a glob


class _KnownPath(str):
    def __fspath__(self) -> str:
        return str(self)


def as_paths(paths: Iterable[str | PathLike[str]]) -> list[_KnownPath]:
    """Mark strings as paths. `Path` would not do, since it folds the two slashes of a URL."""
    return [_KnownPath(fspath(path)) for path in paths]


def input_paths(inputs: Inputs) -> list[str] | None:
    """Return the paths in `inputs`, or None if it holds records or texts."""
    if isinstance(inputs, str | PathLike):
        return [fspath(inputs)]
    if not isinstance(inputs, list | tuple) or not all(
        isinstance(i, str | PathLike) for i in inputs
    ):
        return None
    if any(isinstance(item, PathLike) for item in inputs) or _look_like_paths(inputs[:100]):
        return [str(fspath(item)) for item in inputs]
    return None


def _look_like_paths(strings: Sequence[str]) -> bool:
    """Tell whether each string names a file or has the form of a path.

    A mistyped path must be an error and not a document, so a list also counts if one of its
    files exists, at least half are paths, and none of the others reads as a phrase.
    """
    if not all(string.isprintable() and 0 < len(string) < 1024 for string in strings):
        return False
    exist = [*map(os.path.exists, strings)]
    paths = sum(found or bool(_PATH.fullmatch(s)) for found, s in zip(exist, strings, strict=True))
    others_are_names = all(
        found or not _PROSE.search(s) for found, s in zip(exist, strings, strict=True)
    )
    return paths == len(strings) or (any(exist) and 2 * paths >= len(strings) and others_are_names)


@contextmanager
def resolve_sources(
    inputs: Inputs,
    hub: str | Sequence[str] | None,
    settings: Json,
    scratch: Path | None = None,
    *,
    by_folder: bool = False,
    max_records: int | None = None,
) -> Iterator[dict[str, Json]]:
    """Yield a source table for each of a few paths, or with `by_folder` for each folder.

    Records from Python are written to a file under `scratch`, which lasts as long as the block.
    """
    shared = {key: value for key, value in settings.items() if value is not None}
    hubs = [hub] if isinstance(hub, str) else list(hub or ())
    for_hub = {key: shared.pop(key) for key in _HUB_KEYS if hubs and key in shared}
    has_split_all = for_hub.get("split") == "all" and bool(inputs)  # which only paths have
    for_paths = {"split": for_hub.pop("split")} if has_split_all else {}
    located: list[tuple[str, str, Json]] = []  # a folder, a name in it, and keys of the source
    with ExitStack() as stack:
        for name, value in inputs.items() if isinstance(inputs, dict) else [(None, inputs)]:
            if value is None:
                continue
            if (paths := input_paths(value)) is not None and name:
                located.append(("", str(name), {"path": paths}))
            elif paths is not None:
                located += _group_paths(paths, by_folder)
            else:
                records = sample_objects(value, max_records) if max_records else value
                file = stack.enter_context(_spooled_records(records, scratch, shared.get("limit")))
                located.append(("", str(name or "data"), {"path": str(file)}))
        for item in hubs:
            repository, _, config = item.partition(":")
            owner, _, name = repository.rstrip("/").rpartition("/")
            keys = {"hub": repository, **for_hub} | ({"config": config} if config else {})
            located.append((f"{owner}/{config}", name, keys))
        if not located:
            raise QuartzError("There is nothing to read. Give a path, or a data set with --hub.")
        names = distinct_names([(folder, _sanitize_name(name)) for folder, name, _ in located], "-")
        yield {
            _sanitize_name(name): keys | shared | (for_paths if "path" in keys else {})
            for name, (*_, keys) in zip(names, located, strict=True)
        }


def recipe_from_sources(
    sources: Mapping[str, Json], quality: Mapping[str, Any] | None, **tables: Json
) -> Recipe:
    """Make a recipe whose paths are relative to the working folder."""
    if quality:
        tables["quality"] = json.loads(json.dumps(dict(quality), default=fspath))
    return parse_recipe({"sources": sources, **tables}, Path.cwd(), "the settings")


def grouped_by_folder(run: Path, inputs: Inputs) -> bool:
    """Tell whether a run names these paths' sources by folder, as earlier releases did.

    Cleaning into such a run keeps its names, since they start the ids of its documents.
    """
    if not is_run(run) or not (paths := input_paths(inputs)):
        return False
    stored = read_record(run).get("recipe", {}).get("sources", {}).keys()
    with resolve_sources(as_paths(paths), None, {}, by_folder=True) as sources:
        return bool(sources.keys() <= stored)


def source_name(path: str) -> tuple[str, str]:
    """Return the folder and the name that a source of this one path would have."""
    ((folder, name, _),) = _group_paths([path], by_folder=False)
    return folder, _sanitize_name(name)


def _sanitize_name(text: str) -> str:
    usable = "".join(c if c.isprintable() and c not in "/\\" else "_" for c in text)
    return usable if usable.strip(". ") else "data"


class _InputPath(NamedTuple):
    folder: str
    name: str  # in the folder: a file's, a glob, or none for the folder itself
    path: str  # as it was given


def _parse_path(path: str) -> _InputPath:
    if not remote.is_url(path):
        base, pattern = split_pattern(path, Path.cwd())
        parent, name = (base, pattern) if base.is_dir() else (base.parent, base.name)
        return _InputPath(str(parent), name, path)
    address = remote.redact_url(path).partition("://")[2]
    folder, _, name = address.rpartition("/")
    is_file = re.search(r"[.*]", name)
    return _InputPath(folder, name, path) if is_file else _InputPath(address.rstrip("/"), "", path)


def _group_paths(paths: Sequence[str], by_folder: bool) -> list[tuple[str, str, Json]]:
    """Group paths into sources: each of a few paths is one, and so is a series of shards.

    Among many paths, any number in a name counts as a shard's. The files of a folder are one source
    if they are one series, if there are too many series, or with `by_folder`.
    """
    located = [*map(_parse_path, paths)]
    # An empty file cannot be a source, so it joins another of its folder, where it is counted.
    hosts = {place.folder: place for place in reversed(located) if not _is_empty(place.path)}
    named = [hosts.get(p.folder, p) if _is_empty(p.path) else p for p in located]
    serial = _SERIAL if len(paths) > _MAX_SEPARATE_PATHS else _SHARD_NUMBER
    keys = [(place.folder, serial.sub("0", place.name)) for place in named]
    if len(set(keys)) < len(set(named)) or serial is _SERIAL:
        by_folder |= not len({folder for folder, _ in keys}) < len(set(keys)) <= _MAX_SHARD_SERIES
    groups: dict[object, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key[0] if by_folder else key, []).append(index)
    return [
        (
            *_group_name([*dict.fromkeys(named[i] for i in group)], not by_folder),
            {"path": [paths[i] for i in group]},
        )
        for group in groups.values()
    ]


def _is_empty(path: str) -> bool:
    return os.path.isfile(path) and not os.path.getsize(path)  # noqa: PTH113, PTH202 (may be a URL)


def _group_name(group: Sequence[_InputPath], by_file_names: bool) -> tuple[str, str]:
    """Name a group after the common prefix of its files, or else after its folder."""
    start = os.path.commonprefix([place.name for place in group])  # noqa: RUF071
    stem = re.split(r"[.*?\[/]", start)[0]
    stem = stem.rstrip("-_ 0123456789" if group[1:] and stem == start else "-_ ")
    if remote.is_http(group[0].path):  # the folder of a shared link is its secret
        return "", stem
    parent, _, name = group[0].folder.rpartition("/")
    return (group[0].folder, stem) if by_file_names and stem else (parent, name)


@contextmanager
def _spooled_records(records: Any, scratch: Path | None, limit: int | None) -> Iterator[Path]:
    """Write Python records to a temporary JSON Lines file, so that they can be sharded."""
    with writing_to(scratch or Path(tempfile.gettempdir())):
        if scratch:
            scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".input-", dir=scratch) as folder:
            write_objects(records, Path(folder, OBJECTS_FILE_NAME), limit)
            yield Path(folder, OBJECTS_FILE_NAME)
