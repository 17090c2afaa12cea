"""File utilities: SHA-256 digests, integrity checks and atomic writes."""

import fcntl
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.facts import FileInfo
from smokyquartz.core.store.facts import Json as Json

File = TypeVar("File")
Result = TypeVar("Result")

_HASH_THREADS = 8
_HASH_BLOCK_BYTES = 2**20
_MIN_THREADED_BYTES = 2**20  # a smaller file is hashed faster than it is handed to a thread

_encode_sorted = json.JSONEncoder(sort_keys=True).encode


def digest_file(path: str | Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    # `hashlib.file_digest` clears a buffer that takes longer than a small file, and its short
    # reads keep a thread waiting for the GIL.
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(_HASH_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def digest_json(value: object) -> str:
    """Return the SHA-256 of a JSON value. Keys are sorted: where order matters, use a list."""
    return hashlib.sha256(_encode_sorted(value).encode()).hexdigest()


def hash_in_parallel(
    hash_file: Callable[[File], Result],
    files: Sequence[File],
    sizes: Sequence[int],
    label: str,
    is_remote: Callable[[File], bool] = lambda _: False,
) -> Generator[Result, None, None]:
    """Yield `hash_file(file)` for each file in order, with a progress bar.

    Hashing releases the GIL, so large and remote files go to a thread pool. Closing the iterator
    cancels those that have not started.
    """
    # Imported here because `quartz --version` loads this module.
    from concurrent.futures import ThreadPoolExecutor

    from smokyquartz.core import progress

    with ThreadPoolExecutor(_HASH_THREADS) as pool, progress.track(label, sum(sizes)) as bar:
        futures = [
            pool.submit(hash_file, file) if size > _MIN_THREADED_BYTES or is_remote(file) else None
            for file, size in zip(files, sizes, strict=True)
        ]
        try:
            for file, size, future in zip(files, sizes, futures, strict=True):
                yield future.result() if future else hash_file(file)
                bar.update(bar.done + size)
        finally:
            pool.shutdown(cancel_futures=True)


def describe_file(path: Path) -> FileInfo:
    """Hash a file, and note its size and mtime for later integrity checks."""
    status = path.stat()
    return {"sha256": digest_file(path), "size": status.st_size, "modified": status.st_mtime_ns}


def is_intact(path: str | Path, recorded: FileInfo) -> bool:
    """Check that a file is as `describe_file` found it, hashing it only if its mtime differs."""
    status = os.stat(path)  # noqa: PTH116 (making a Path takes longer than the call)
    if status.st_size != recorded["size"]:
        return False
    if status.st_mtime_ns == recorded["modified"]:
        return True
    if not (Path(path).is_file() and digest_file(Path(path)) == recorded["sha256"]):
        return False
    # The file was only copied. Restoring its mtime spares the next check this read.
    with suppress(OSError):
        os.utime(path, ns=(status.st_atime_ns, recorded["modified"]), follow_symlinks=False)
    return True


def check_relative_paths(*names: str) -> None:
    """Raise ValueError if a path that was read from a folder's own files leads out of it."""
    for name in names:
        if name.startswith("/") or "/../" in f"/{name}/":
            raise ValueError(f"'{name}' leads out of its folder")


@contextmanager
def atomic_write(
    path: Path, scratch: Path | None = None, *, keep_existing: bool = False
) -> Iterator[Path]:
    """Yield a temporary path to create a file or a folder at, and then rename it to `path`.

    The temporary path is in `scratch`, which must be on the same file system, or else beside
    `path`. If the block fails, it is removed and `path` is untouched. With `keep_existing`,
    whatever another process has put at `path` meanwhile stays. Without it, a file is replaced,
    and a folder that has files is an error.
    """
    if scratch:
        temporary = scratch / uuid.uuid4().hex
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield temporary
        if not (keep_existing and path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.replace(path)
    finally:
        with suppress(OSError):
            shutil.rmtree(temporary) if temporary.is_dir() else temporary.unlink()


class SpillBuffer:
    """Blocks of bytes in memory, which are moved to a file before another process needs them."""

    def __init__(self, blocks: list[bytes]) -> None:
        self._blocks, self._sizes = blocks, list(map(len, blocks))
        self._file: Path | None = None

    def __bool__(self) -> bool:
        return bool(self._blocks or self._file)

    def spill(self, folder: Path) -> None:
        """Move the blocks to a new file in `folder`."""
        self._file = folder / uuid.uuid4().hex
        with self._file.open("wb") as file:
            file.writelines(self._blocks)
        self._blocks = []

    def read(self) -> Iterator[bytes]:
        """Yield the same blocks, spilled or not, since batches and row groups follow them."""
        yield from self._blocks
        if self._file:
            with self._file.open("rb") as file:
                yield from map(file.read, self._sizes)

    def discard(self) -> None:
        """Free the memory, or delete the file."""
        self._blocks = []
        if self._file:
            self._file.unlink(missing_ok=True)
            self._file = None


def write_text_atomic(path: Path, text: str) -> None:
    """Write a text file atomically and durably, creating its folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            atomic_write(path) as temporary,
            temporary.open("x", encoding="utf-8", errors="replace") as file,
        ):
            print(text, end="", file=file, flush=True)
            os.fsync(file)  # or a power cut could leave the new name with no content
    except OSError as error:  # which would name the temporary file
        raise OSError(error.errno, error.strerror, str(path)) from error


def try_lock(file: IO[Any]) -> bool:
    """Take an exclusive `flock` on an open file. Returns False if another process holds one."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise QuartzError(
            f"The file system of {file.name} cannot lock files ({error.strerror}), so two commands "
            "could overwrite each other's work. Use a folder on another, or mount it with locks: "
            "`-o flock` on Lustre, and without `nolock` on NFS."
        ) from error
    return True


def read_json(path: Path) -> Json:
    """Read a file that holds a JSON object."""
    try:
        value: Json = json.loads(path.read_bytes())
    except RecursionError:  # callers take a ValueError for a damaged file
        raise ValueError("its JSON nests too deeply") from None
    return value


def write_json(path: Path, value: object) -> None:
    """Write a JSON file atomically."""
    write_text_atomic(path, json.dumps(value, indent=1) + "\n")


def list_files(folder: Path) -> list[str]:
    """List the files under a folder, relative to it. A symbolic link counts as a file."""
    names: list[str] = []
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as children:
        for child in children:
            if child.is_dir(follow_symlinks=False):
                names += [f"{child.name}/{name}" for name in list_files(folder / child.name)]
            else:
                names.append(child.name)
    return names


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file, or copy it on a file system that has no hard links."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
