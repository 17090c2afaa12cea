"""List a source's files, from paths, folders, globs, URLs or the Hugging Face Hub.

Each file gets a name that is unique within its source. Every file that a path matches is either
listed for reading, or skipped for a named reason.
"""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote

from smokyquartz.core.errors import MissingInputError, QuartzError
from smokyquartz.core.recipe.data import SourceReadingConfig
from smokyquartz.core.store.digest_cache import DigestCache, file_stamp
from smokyquartz.data.readers import accounting, remote
from smokyquartz.data.readers.accounting import SkippedFile
from smokyquartz.data.readers.folders import ListedFile, list_local, measure_folder
from smokyquartz.data.readers.hub import find_hub_split
from smokyquartz.data.readers.parts import JoinedFile, join_parts
from smokyquartz.data.readers.selection import (
    FileFilter,
    SplitFilter,
    file_type,
    is_hidden,
    printable_name,
)

_PROBE_REQUEST_BYTES = 4096


@dataclass(frozen=True)
class SourceFile:
    """A local or remote file of a source."""

    name: str  # relative to the source
    location: str = field(repr=False)  # an absolute path, or a URL with its credentials
    size: int
    explicit: bool  # whether the user named it, as opposed to a folder or glob that holds it
    version: str | None = None  # set if `location` is at a commit of the Hub, and so cannot change
    # The location and size of each part, if it is cut up. `location` is then the first one's.
    parts: tuple[tuple[str, int], ...] = field(default=(), repr=False)

    @property
    def is_remote(self) -> bool:
        return not self.location.startswith("/")

    @property
    def locations(self) -> list[str]:
        """Where its bytes are, in their order."""
        return [location for location, _ in self.parts] or [self.location]

    def open(self, request_bytes: int = 8 * 2**20) -> IO[bytes]:
        """Open the file for reading. A remote one is fetched `request_bytes` at a time."""
        if self.is_remote and file_type(self.name).format == "parquet":
            request_bytes = _PROBE_REQUEST_BYTES  # its reader fetches just the ranges that it needs
        if self.parts:
            open_part = partial(_open_location, request_bytes=request_bytes)
            return io.BufferedReader(JoinedFile(self.parts, open_part))
        return _open_location(self.location, request_bytes)

    def stamp(self) -> str:
        """Return a version string that changes whenever the file does."""
        version = remote.remote_version if self.is_remote else file_stamp
        return self.version or " ".join(map(version, self.locations))


class SourceListing(NamedTuple):
    """A source's files, and those that were skipped."""

    source: SourceReadingConfig  # with the format and the revision that the Hub gave
    files: list[SourceFile]
    skipped: list[SkippedFile]


def list_source(
    source: SourceReadingConfig, folder: Path, digest_cache: DigestCache
) -> SourceListing:
    """List the files of a source's `path` or `hub`. Relative paths start at `folder`."""
    if source.hub:
        split = find_hub_split(source.hub, source, folder, digest_cache)
        resolved = {"format": source.format or split.format, "revision": split.revision}
        files = [SourceFile(*file, True, split.revision) for file in split.files]
        return SourceListing(source.model_copy(update=resolved), files, [])
    return SourceListing(source, *find_files(_paths(source), folder, wanted_split(source)))


def wanted_split(source: SourceReadingConfig) -> str | None:
    """Return the split to pick by file name: "all", one that is set, or None for the default."""
    # A source that is only compared with is there to keep its text, test files too, out of others.
    if source.hub or (getattr(source, "compare_only", False) and not source.split):
        return "all"
    return source.split


def matched_files(source: SourceReadingConfig, folder: Path) -> list[tuple[str, str]]:
    """Return the name and location of every file that `path` matches, be it read or skipped."""
    listed = (file for path in _paths(source) for file in _list_path(path, folder))
    return [(printable_name(f.name), f.location) for f in listed if not f.name.endswith("/")]


def find_files(
    paths: Sequence[str], folder: Path, split: str | None = "all"
) -> tuple[list[SourceFile], list[SkippedFile]]:
    """List the files of each path, folder, glob or URL in order, and those that are skipped."""
    by_path = [sorted(_list_path(path, folder)) for path in paths]
    named = [file for listed in by_path for file in listed if file.explicit]
    # A shell turns a glob into named files, so those are one group too.
    joined = list(join_parts(named, _open_location))
    chosen = {f.location: f for f in (_pick_split(joined, split) if joined[1:] else joined)}
    selected: list[ListedFile] = []
    for listed in by_path:
        if any(file.explicit for file in listed):
            selected += [chosen[file.location] for file in listed if file.location in chosen]
        else:
            selected += _select(listed, split)
    read, unread = _without_repeats(selected)
    skipped = list(map(_describe_skipped, unread, _names(unread)))
    if not read:
        examples = ", ".join(f"{file.name} ({file.reason})" for file in skipped[:5])
        raise MissingInputError(
            f"{', '.join(map(remote.redact_url, paths))} holds no file to read."
            + (examples and f" Skipped: {examples}. Name a file to have it read.")
        )
    return [
        SourceFile(name, file.location, file.size, file.explicit, file.version, file.parts)
        for name, file in zip(_names(read), read, strict=True)
    ], skipped


def distinct_names(locations: Sequence[tuple[str, str]], separator: str) -> list[str]:
    """Make (folder, name) pairs into unique names, by prefixing as few folders as are needed."""
    parents = [[part for part in folder.split("/") if part] for folder, _ in locations]
    names = [name for _, name in locations]
    while True:
        counts = Counter(names)
        if not (duplicates := [i for i, name in enumerate(names) if counts[name] > 1]):
            return [printable_name(name) for name in names]
        for order, i in enumerate(duplicates, 1):
            names[i] = f"{parents[i].pop() if parents[i] else order}{separator}{names[i]}"


def _paths(source: SourceReadingConfig) -> list[str]:
    return [source.path] if isinstance(source.path, str) else source.path or []


def _names(files: Sequence[ListedFile]) -> list[str]:
    return distinct_names([(file.folder, file.name) for file in files], "/")


def _open_location(location: str, request_bytes: int = _PROBE_REQUEST_BYTES) -> IO[bytes]:
    if not location.startswith("/"):
        return io.BufferedReader(remote.RemoteFile(location), request_bytes)
    try:
        return open(location, "rb")  # noqa: PTH123  # for small files, pathlib outlasts the disk
    except OSError as error:
        raise QuartzError(f"Cannot read {location}: {error.strerror}.") from error


def _list_path(path: str, folder: Path) -> Iterator[ListedFile]:
    return _list_remote(path) if remote.is_url(path) else list_local(path, folder)


def _list_remote(url: str) -> Iterator[ListedFile]:
    folder, entries = remote.list_url(url)
    if not entries:
        raise MissingInputError(f"No file matches {remote.redact_url(url)}.")
    for entry in entries:
        name, explicit = remote.redact_url(entry.url)[len(folder) :].lstrip("/"), entry.url == url
        # The folders of a shared link are its secret, so they must not become part of a name.
        folder_and_name = ("", unquote(name)) if remote.is_http(url) else (folder, name)
        hidden = not explicit and any(map(is_hidden, name.split("/")))
        reason = accounting.HIDDEN if hidden else None
        yield ListedFile(
            *folder_and_name, entry.pinned_url, entry.size, explicit, reason, version=entry.version
        )


def _select(listed: Sequence[ListedFile], split: str | None) -> list[ListedFile]:
    """Give a reason to each file of one folder or glob that is to be skipped."""
    files = sorted(join_parts((f for f in listed if not f.skip_reason), _open_location))
    file_filter = FileFilter([file.name for file in files])
    reasons = [file_filter.skip_reason(file.name, file.size) for file in files]
    if all(reasons):  # nothing else matched, as with `*.log`, so the user means these files
        meant = {*reasons} if len({*reasons}) == 1 else {accounting.UNKNOWN_TYPE}
        reasons = [None if reason in meant else reason for reason in reasons]
    kept = [file for file, reason in zip(files, reasons, strict=True) if not reason]
    return [
        *(kept if file_filter.is_repository else _pick_split(kept, split)),
        *(
            f._replace(skip_reason=reason)
            for f, reason in zip(files, reasons, strict=True)
            if reason
        ),
        *(file for file in listed if file.skip_reason),
    ]


def _pick_split(files: Sequence[ListedFile], split: str | None) -> list[ListedFile]:
    keeps = SplitFilter([file.name for file in files], split).keeps
    return [f if keeps(f.name) else f._replace(skip_reason=accounting.OTHER_SPLIT) for f in files]


def _without_repeats(files: Sequence[ListedFile]) -> tuple[list[ListedFile], list[ListedFile]]:
    """Return the files to read and those to skip, each once. A file that any path reads is read."""
    read: dict[str, ListedFile] = {}
    unread: dict[str, ListedFile] = {}
    inodes = set()
    for file in files:
        if file.skip_reason:
            unread.setdefault(file.location, file)
        elif file.inode and file.inode in inodes:
            unread.setdefault(file.location, file._replace(skip_reason=accounting.LINK))
        else:
            read.setdefault(file.location, file)
            inodes.add(file.inode)
    return list(read.values()), [file for file in unread.values() if file.location not in read]


def _describe_skipped(file: ListedFile, name: str) -> SkippedFile:
    size, count = measure_folder(file.location) if name.endswith("/") else (file.size, 1)
    return SkippedFile(name, str(file.skip_reason), size, count)
