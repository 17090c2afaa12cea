"""What was learnt by reading raw files, remembered for as long as each file is unchanged."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from smokyquartz.store.files import Json, digest_file, read_json, write_json

Value = TypeVar("Value")


def stamp(path: Path) -> str:
    """Changes with any write: unlike the modification time, the change time cannot be set back."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class Memo:
    """Only a cache: losing it costs one more read of the raw files and rebuilds nothing."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._known: Json = {}
        self._changed = False
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            self._known = read_json(file) if file else {}

    def recall(self, question: str, stamp: str, answer: Callable[[], Value]) -> Value:
        """The JSON value that `answer` gave when `question` last had this `stamp`."""
        known_stamp, known = self._known.get(question, (None, None))
        value: Value = known if known_stamp == stamp else answer()
        if known_stamp != stamp:
            self._known[question] = stamp, value
            self._changed = True
        return value

    def digest(self, path: Path) -> str:
        return self.recall(f"sha256 {path.absolute()}", stamp(path), lambda: digest_file(path))

    def note_place(self, name: str, path: Path) -> None:
        """Where the file is that keys know by this name or digest, so that it can be verified."""
        if file := self._file:
            self.recall(
                f"place {name}",
                f"{file} {path}",
                lambda: [os.path.relpath(path, file.parent), str(path.absolute())],
            )

    def place(self, name: str) -> Path | None:
        """Beside the run first, for a project that was copied whole; else where it was last."""
        if not self._file or f"place {name}" not in self._known:
            return None
        _, places = self._known[f"place {name}"]
        paths = [Path(os.path.normpath(self._file.parent / place)) for place in places]
        return next(filter(Path.is_file, paths), paths[-1])

    def save(self) -> None:
        if self._file and self._changed:
            write_json(self._file, self._known)
            self._changed = False
