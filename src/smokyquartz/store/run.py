"""A run's folder: its lock, its record of finished stages, and its public files."""

import errno
import fcntl
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from smokyquartz.errors import QuartzError
from smokyquartz.store.entries import Entry, Store
from smokyquartz.store.files import Json, read_json, write_json
from smokyquartz.store.memo import Memo
from smokyquartz.store.public import replace_folder, up_to_date
from smokyquartz.store.spec import Spec

FORMAT = 1
PUBLIC_FOLDERS = ("corpus", "removed", "audit", "quality", "tokenizer", "models", "evaluation")
_RECORD = "run.json"
_STAMP = "recorded"  # touched by builds alone, while other commands write to the record too


def is_run(folder: Path) -> bool:
    return (folder / _RECORD).is_file() and (folder / "store").is_dir()


class Run:
    """Opening a run reads it and writes nothing; changes happen inside `locked()`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.store = Store(self.folder / "store")
        self._record = self._read_record()
        self.memo = Memo(self.store.root / "memo.json")

    def _read_record(self) -> Json:
        if not is_run(self.folder):
            return {"format": FORMAT, "stages": {}, "current": [], "published": {}, "trainings": []}
        try:
            record = read_json(self.folder / _RECORD)
            is_newer = record["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise QuartzError(
                f"{self.folder / _RECORD} is damaged ({error}). Delete it, move the public "
                "folders away and build again: what is finished in store/ is reused."
            ) from error
        if is_newer:
            raise QuartzError(
                f"{self.folder} is a run of format {record['format']}, and this release reads "
                f"up to format {FORMAT}. Upgrade Smoky Quartz to open it."
            )
        return record

    def last_spec(self, stage: str) -> Spec | None:
        """What the stage's present output was made from."""
        recorded = self._record["stages"].get(stage)
        return Spec(**recorded) if recorded else None

    def note(self, name: str) -> Any:
        """What was recorded under this name beside the stages."""
        return self._record[name]

    @property
    def notes(self) -> Json:
        """The whole record."""
        return self._record

    @property
    def last_phases(self) -> dict[str, str]:
        """The names and keys of the phases in the last training that was started."""
        trainings = self._record["trainings"]
        return dict(trainings[-1]["phases"]) if trainings else {}

    def must_exist(self) -> None:
        if not is_run(self.folder):
            raise QuartzError(f"{self.folder} is not a run. Give the --out folder of a build.")

    def entry(self, stage: str) -> Entry:
        """The stage's present output, for commands that read a finished run."""
        self.must_exist()
        spec = self.last_spec(stage)
        current = stage in self._record["current"]
        if spec and current and (entry := self.store.find(spec)):
            return entry
        state = "damaged" if current else "out of date" if spec else "not built"
        raise QuartzError(
            f"The stage '{stage}' of {self.folder} is {state}. "
            f"Run `quartz build RECIPE --out {self.folder} --until {stage}` first."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the run's only writer. The system drops the lock with the process, however it ends."""
        self._refuse_foreign_folder()
        self.store.root.mkdir(parents=True, exist_ok=True)
        with (self.store.root / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise QuartzError(
                    f"Another build is writing to {self.folder}. "
                    "Wait for it to end, or give another --out."
                ) from None
            try:
                shutil.rmtree(self.store.scratch, ignore_errors=True)
                self.store.scratch.mkdir(exist_ok=True)
                self._record = self._read_record()
                self.take_note()
                yield
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise QuartzError(
                    f"The disk that holds {self.folder} is full. Finished work is kept: "
                    "free some space and run the command again."
                ) from error
            finally:
                shutil.rmtree(self.store.scratch, ignore_errors=True)

    @contextmanager
    def beside_builds(self) -> Iterator[Store]:
        """The store, for adding entries that no build depends on. Such writers take turns."""
        store = Store(self.store.root, "side-scratch")
        with (store.root / "side-lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            store.scratch.mkdir(exist_ok=True)
            try:
                yield store
            finally:
                shutil.rmtree(store.scratch, ignore_errors=True)

    def _refuse_foreign_folder(self) -> None:
        if is_run(self.folder):
            return
        is_our_store = (self.store.root / "lock").exists()
        for name in (*PUBLIC_FOLDERS, _RECORD, *([] if is_our_store else ["store"])):
            path = self.folder / name
            if path.is_file() or any(path.glob("*")):
                raise QuartzError(
                    f"{self.folder} is not a run, and a build would write over its '{name}'. "
                    "Move that away, or give --out a new folder."
                )

    def take_note(self, **changes: object) -> None:
        """Add JSON values to the run's record."""
        record = self._record | changes
        if record != self._record or not is_run(self.folder):
            write_json(self.folder / _RECORD, record)
            self._record = record

    def record(self, entries: Iterable[Entry]) -> None:
        """Make these the run's outputs. Other stages are out of date, but their specs stay."""
        specs = {entry.spec.name: entry.spec.to_json() for entry in entries}
        self.take_note(stages=self._record["stages"] | specs, current=list(specs))
        (self.store.root / _STAMP).touch()

    @property
    def recorded_at(self) -> int:
        """In nanoseconds. A newer entry may be the work of a build that has not finished."""
        stamp = self.store.root / _STAMP
        return stamp.stat().st_mtime_ns if stamp.exists() else 0

    def open_live(self, name: str) -> TextIO:
        """A public file to watch while its stage runs. Publishing that folder replaces it."""
        self.take_note(published=self._record["published"] | {name: None})
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link to a stored file
        return path.open("w", buffering=1)

    def publish(self, folder: str, *entries: Entry) -> None:
        """Make a public folder or file show what the entries have under its name. Or it goes."""
        prefix = folder if Path(folder).suffix else f"{folder}/"
        files = [file for entry in entries for file in entry.named_files(prefix)]
        before, wanted = self._record["published"], {name: file for name, _, file in files}
        if up_to_date(self.folder, folder, before, wanted):
            return
        # Should the build be killed during the swap, the files of both sides are known as ours.
        self.take_note(published=before | dict.fromkeys(wanted))
        paths = {name: path for name, path, _ in files}
        replace_folder(self.folder, folder, before, paths, self.store.scratch)
        others = {name: file for name, file in before.items() if not name.startswith(prefix)}
        self.take_note(published=others | wanted)
