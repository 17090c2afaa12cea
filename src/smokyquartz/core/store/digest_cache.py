"""Cache the digests of the user's files, so that a build hashes only those that have changed."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.facts import Json
from smokyquartz.core.store.files import digest_file, digest_json, read_json, write_text_atomic

Value = TypeVar("Value")

_LONG_READ_BYTES = 2**29  # hashing this takes about as long as a worker takes to start
_SHORT_DIGEST = 12  # characters, which only tell the versions of one file apart


class FileSnapshot(NamedTuple):
    """A file's stamp and digest at the time when the digest went into a cache key."""

    stamp: str
    digest: str


def file_stamp(path: str | Path) -> str:
    """Return a string that changes with any write. Unlike the mtime, ctime cannot be set back."""
    status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def check_unchanged(snapshots: Mapping[Path, FileSnapshot]) -> None:
    """Stop the build if any of these files has changed since its snapshot.

    An output made from them now would be stored under the key of what they held before.
    """
    for path, snapshot in snapshots.items():
        if not path.exists() or file_stamp(path) != snapshot.stamp:
            raise QuartzError(
                f"{path} changed during the build. Once it is complete, run the command again."
            )


class DigestCache:
    """A run's `memo.json`: digests and other results of reading files, and where the files are.

    Losing it costs one more read of the raw files, and rebuilds nothing. Each entry is
    `name: [stamp, value]`. A corpus may have millions of files, so theirs are tables by folder:

    - `digests FOLDER` has `file name: "hash of its stamp, SHA-256"`;
    - `places FOLDER`, for a folder as keys name it, has `"file name, short digest": number`;
    - `folders` lists the paths of the folder with each number.
    """

    def __init__(self, file: Path | None = None) -> None:
        self._file, self._folder = file, file.parent if file else Path()
        self._values: Json = {}
        self._changed = False
        self._snapshots: dict[Path, FileSnapshot] = {}
        self._folder_numbers: dict[str, int] = {}
        self._callbacks: list[Callable[[], None]] = []
        if file:
            with suppress(OSError, ValueError, TypeError, AttributeError):
                self._values = {
                    name: (stamp, value) for name, (stamp, value) in read_json(file).items()
                }
        self._folders: list[list[str]] = self._values.setdefault("folders", ("", []))[1]
        self._known_folders = {tuple(paths): n for n, paths in enumerate(self._folders)}
        self._convert_single_entries()

    def _convert_single_entries(self) -> None:
        """Move the entries that earlier releases made for each file into the tables."""
        for name in [name for name in self._values if name.startswith(("sha256 ", "place "))]:
            kind, _, subject = name.partition(" ")
            stamp, value = self._values.pop(name)
            if kind == "sha256":
                self._set("digests", subject, f"{_hash_stamp(stamp)} {value}")
            else:
                number = self._number_folder([path.rpartition("/")[0] or "." for path in value])
                label, _, digest = subject.rpartition(" ")
                self._set_location(label, digest, number, value[1].rpartition("/")[2])

    def _get(self, table: str, path: str) -> Any:
        folder, _, name = path.rpartition("/")
        return self._values.get(f"{table} {folder}", ("", {}))[1].get(name)

    def _set(self, table: str, path: str, value: object) -> None:
        folder, _, name = path.rpartition("/")
        rows = self._values.setdefault(f"{table} {folder}", ("", {}))[1]
        if rows.get(name) != value:
            rows[name], self._changed = value, True

    def get_or_compute(self, name: str, stamp: str, compute: Callable[[], Value]) -> Value:
        """Return the JSON value cached under `name`, computing it again if `stamp` differs."""
        cached_stamp, cached = self._values.get(name, (None, None))
        value: Value = cached if cached_stamp == stamp else compute()
        if cached_stamp != stamp:
            self._values[name] = stamp, value
            self._changed = True
        return value

    def digest(self, path: Path) -> str:
        """Return a file's SHA-256, reading the file only if it has changed."""
        return self.snapshot(path).digest

    def snapshot(self, path: Path) -> FileSnapshot:
        """Return a file's SHA-256 together with the stamp that it is valid for."""
        stamp = file_stamp(path)
        digest = self.digest_at(str(path.absolute()), stamp)
        self._snapshots.setdefault(path.absolute(), FileSnapshot(stamp, digest))
        return FileSnapshot(stamp, digest)

    def digest_at(self, path: str, stamp: str) -> str:
        """Return the SHA-256 of the file at an absolute path, given its present stamp."""
        hashed_stamp = _hash_stamp(stamp)
        cached_stamp, _, digest = str(self._get("digests", path)).partition(" ")
        if cached_stamp != hashed_stamp:
            if self._callbacks and int(stamp.partition(":")[0]) >= _LONG_READ_BYTES:
                with suppress(IndexError):  # another thread was first
                    self._callbacks.pop()()
            digest = digest_file(path)
            self._set("digests", path, f"{hashed_stamp} {digest}")
        return digest

    @contextmanager
    def on_long_read(self, callback: Callable[[], None]) -> Iterator[None]:
        """Call `callback` once, if a large file is about to be hashed in the block."""
        self._callbacks = [callback]
        try:
            yield
        finally:
            self._callbacks = []

    @contextmanager
    def tracking_reads(self) -> Iterator[Mapping[Path, FileSnapshot]]:
        """Collect a snapshot of each file that is passed to `digest` or `snapshot` in the block."""
        self._snapshots = {}
        yield self._snapshots
        self._snapshots = {}

    def record_location(self, name: str, digest: str, path: str) -> None:
        """Record the path of the raw file that keys know by this name and digest, for `verify`."""
        if self._file:
            folder, _, file_name = path.rpartition("/")
            if folder not in self._folder_numbers:
                paths = self._candidate_paths(Path(f"{folder}/"))
                self._folder_numbers[folder] = self._number_folder(paths)
            self._set_location(name, digest, self._folder_numbers[folder], file_name)

    def location(self, name: str, digest: str) -> Path | None:
        """Return the path that `record_location` recorded, if any."""
        if (place := self._get("places", f"{name} {digest[:_SHORT_DIGEST]}")) is None:
            return None
        number, file_name = place if isinstance(place, list) else (place, name.rpartition("/")[2])
        return self._resolve([f"{folder}/{file_name}" for folder in self._folders[number]])

    def _set_location(self, name: str, digest: str, folder_number: int, file_name: str) -> None:
        is_escaped = file_name != name.rpartition("/")[2]  # as a name that is not UTF-8 is
        place = [folder_number, file_name] if is_escaped else folder_number
        self._set("places", f"{name} {digest[:_SHORT_DIGEST]}", place)

    def _number_folder(self, paths: list[str]) -> int:
        number = self._known_folders.setdefault(tuple(paths), len(self._folders))
        if number == len(self._folders):
            self._folders.append(paths)
        return number

    def record_input_files(self, address: str, snapshots: Mapping[Path, FileSnapshot]) -> None:
        """Record an artifact's inputs other than raw files: block lists, tasks and weights."""
        if self._file and snapshots:
            self.get_or_compute(
                f"files {address}",
                digest_json([str(self._file), *map(str, snapshots)]),
                lambda: [
                    [self._candidate_paths(path), snapshot.digest]
                    for path, snapshot in snapshots.items()
                ],
            )

    def input_files(self, address: str) -> dict[Path, str]:
        """Return the files that `record_input_files` recorded, with their digests."""
        _, recorded = self._values.get(f"files {address}", (None, []))
        return {self._resolve(candidates): digest for candidates, digest in recorded}

    def locate_inputs(self, cache_key: CacheKey) -> dict[str, tuple[Path | None, str]]:
        """Return the path and digest of each of the user's files in a cache key, by name."""
        files: dict[str, tuple[Path | None, str]] = {}
        sources = tuple(f"{name}/" for name in cache_key.settings.get("sources", ()))
        for name, digest in cache_key.inputs.items():
            if (path := self.location(name, digest)) or name.startswith(sources):
                files[name] = path, digest
        return files | {
            str(p): (p, digest) for p, digest in self.input_files(cache_key.address).items()
        }

    def _candidate_paths(self, path: Path) -> list[str]:
        return [os.path.relpath(path, self._folder), str(path.absolute())]

    def _resolve(self, candidates: list[str]) -> Path:
        """Prefer the path relative to the run, in case the whole project was copied."""
        relative = os.path.normpath(f"{self._folder}/{candidates[0]}")
        is_there = relative == candidates[1] or Path(relative).is_file()
        return Path(relative if is_there else candidates[1])

    def save(self) -> None:
        """Write the cache to its file, if anything has changed."""
        if self._file and self._changed:
            write_text_atomic(self._file, json.dumps(self._values, separators=(",", ":")))
            self._changed = False


def _hash_stamp(stamp: str) -> str:
    return hashlib.blake2b(stamp.encode(), digest_size=8).hexdigest()
