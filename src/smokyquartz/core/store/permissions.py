"""File modes in a run: text that the corpus leaves out is private, and the rest follows the umask.

The audit has unmasked and removed text, and is its owner's alone. The cleaned shards still have
what dedup removes, so others may read them only if they may read the raw files.
"""

import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from smokyquartz.core.errors import QuartzError

AUDIT_FOLDER, CLEANED_FOLDER = "audit", "cleaned"
PRIVATE_PREFIXES = (f"{AUDIT_FOLDER}/", f"{CLEANED_FOLDER}/")  # of an artifact's files

_GROUP_AND_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def make_private(path: Path) -> None:
    """Take all access to a file or a folder from everyone but its owner."""
    _set_mode(path, _mode(path) & ~_GROUP_AND_OTHERS)


def is_private(path: Path) -> bool:
    """Test whether only its owner has access to a file or a folder."""
    return not _mode(path) & _GROUP_AND_OTHERS


def follow_umask(path: Path) -> None:
    """Give a file the mode that any new file in its folder would get."""
    # Reading the umask means setting it, which other threads would see.
    probe = path.with_name(f".{path.name}.mode")
    probe.touch()
    _set_mode(path, _mode(probe))
    probe.unlink()


def _are_world_readable(files: Iterable[Path | None], run: Path) -> bool:
    """Test whether everyone who can reach the folder `run` can read all these files."""

    @cache  # a corpus may have a million files, in far fewer folders
    def is_open(folder: str) -> bool:
        path = Path(folder).resolve()
        folders = (f for f in [path, *path.parents] if not run.is_relative_to(f))
        return all(_mode(f) & stat.S_IXOTH for f in folders)

    def is_readable(file: Path) -> bool:
        if stat.S_ISLNK(mode := file.lstat().st_mode):
            mode = (file := file.resolve()).stat().st_mode
        return bool(mode & stat.S_IROTH) and is_open(str(file).rpartition("/")[0] + "/")

    try:
        return all(file and is_readable(file) for file in files)
    except OSError:
        return False


def share_cleaned_text(run: Path, shards: Iterable[Path], raw: Iterable[Path | None]) -> None:
    """Let the cleaned text of these shards follow the umask, if all raw files are public."""
    if _are_world_readable(raw, run.resolve()):
        for shard in shards:
            for file in shard.glob(f"{CLEANED_FOLDER}/*"):
                _set_mode(file, _mode(shard / "manifest.json"))


def repair_modes(run: Path) -> bool:
    """Correct the modes that earlier releases gave. Returns whether any text had to be closed."""
    for folders in ("models/*", "store/phases/*/model/*/models/*", "store/phases/*/checkpoints/*"):
        for weights in run.glob(f"{folders}/*.safetensors"):
            # A user who has closed the whole folder has closed its metrics too.
            with suppress(OSError):
                if is_private(weights):
                    _set_mode(weights, _mode(weights.with_name("metrics.jsonl")))
    stored, public = f"store/clean-part/*/{AUDIT_FOLDER}/*", run / AUDIT_FOLDER
    if all(map(is_private, [public] if public.exists() else run.glob(stored))):
        return False
    cleaned = f"store/clean-part/*/{CLEANED_FOLDER}/*"
    # The public folder comes last, since it shows that the rest is done.
    for pattern in (stored, cleaned, f"edited/*/{AUDIT_FOLDER}", f"{AUDIT_FOLDER}/*", AUDIT_FOLDER):
        for path in run.glob(pattern):
            make_private(path)
    return True


@contextmanager
def explaining_private_files() -> Iterator[None]:
    """Turn a refusal to read another user's audit or cleaned text into a QuartzError."""
    try:
        yield
    except PermissionError as error:
        # Arrow names the file only in its message.
        if not any(f"/{name}" in str(error) for name in (AUDIT_FOLDER, CLEANED_FOLDER)):
            raise
        raise QuartzError(
            "This needs the run's audit or cleaned shards, which hold unmasked and removed text, "
            "so only the user who built the run can read them. Ask them to run this command, or "
            "to make you a copy with `quartz copy`."
        ) from error


def _mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def _set_mode(path: Path, mode: int) -> None:
    # The file may be another user's, or on a file system that has no modes.
    with suppress(OSError):
        if _mode(path) != mode and not path.is_symlink():
            path.chmod(mode)
