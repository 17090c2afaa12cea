"""A run's folder: its write lock, its record of finished stages, and its public folders."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TextIO, Unpack, overload

from smokyquartz.core import progress
from smokyquartz.core.errors import QuartzError
from smokyquartz.core.store.artifacts import (
    Artifact,
    CleanArtifact,
    CorpusArtifact,
    EncodeArtifact,
    EvaluateArtifact,
    IndexArtifact,
    Store,
    TokenizerArtifact,
    TrainArtifact,
)
from smokyquartz.core.store.cache_key import CacheKey
from smokyquartz.core.store.digest_cache import DigestCache
from smokyquartz.core.store.facts import FileInfo
from smokyquartz.core.store.files import is_intact, link_or_copy, list_files, write_json
from smokyquartz.core.store.permissions import AUDIT_FOLDER, make_private
from smokyquartz.core.store.record import RECORD_FILE, RunRecord, StartingModel, is_run, read_record
from smokyquartz.pipeline import PUBLIC_FOLDERS

# Only builds touch this file, while other commands write to `run.json` too.
_BUILD_STAMP_FILE = "recorded"
REPORT_FILE = "report.html"


# By path in the run: what was published there, or None for a file that is still being written.
_Published = Mapping[str, FileInfo | None]


class Run:
    """The output folder of a build. Opening one writes nothing; changes need `locked()`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.display_path = folder  # messages name it as the user did
        self.store = Store(self.folder / "store")
        self._record = read_record(self.folder)

    @cached_property
    def digest_cache(self) -> DigestCache:
        return DigestCache(self.store.root / "memo.json")

    def last_cache_key(self, stage: str) -> CacheKey | None:
        """Return the key that the stage was last built with, even if it is now out of date."""
        recorded = self._record["stages"].get(stage)
        return CacheKey(**recorded) if recorded else None

    @property
    def record(self) -> RunRecord:
        """The content of `run.json`."""
        return self._record

    @property
    def last_phases(self) -> dict[str, str]:
        """The key of each phase, by name, in the last training that was started."""
        trainings = self._record["trainings"]
        return dict(trainings[-1]["phases"]) if trainings else {}

    def starting_model(self, tokenizer: Artifact[Any, Any]) -> StartingModel | None:
        """Return the recorded `model.start` that this tokenizer was taken from, if any."""
        recorded = self._record.get("starting_models", {}).get(tokenizer.cache_key.key)
        stored = recorded or tokenizer.facts.get("start")  # where earlier releases kept it
        return StartingModel(stored["config"], stored["weights"]) if stored else None

    def check_exists(self) -> None:
        """Raise a QuartzError unless the folder is a run."""
        if not is_run(self.folder):
            # Other commands take RUN@PHASE or RUN/models/PHASE, so users try those here too.
            meant = [Path(str(self.display_path).rpartition("@")[0]), *self.display_path.parents]
            run = next((path for path in meant if path.name and is_run(path)), None)
            hint = f"Did you mean {run}?" if run else "Give the --out folder of a build."
            raise QuartzError(f"{self.display_path} is not a run. {hint}")

    @overload
    def artifact(self, stage: Literal["clean"]) -> CleanArtifact: ...
    @overload
    def artifact(self, stage: Literal["dedup"]) -> CorpusArtifact: ...
    @overload
    def artifact(self, stage: Literal["tokenizer"]) -> TokenizerArtifact: ...
    @overload
    def artifact(self, stage: Literal["encode"]) -> EncodeArtifact: ...
    @overload
    def artifact(self, stage: Literal["train"]) -> TrainArtifact: ...
    @overload
    def artifact(self, stage: Literal["evaluate"]) -> EvaluateArtifact: ...
    @overload
    def artifact(self, stage: Literal["index"]) -> IndexArtifact: ...
    @overload
    def artifact(self, stage: str) -> Artifact: ...
    def artifact(self, stage: str) -> Artifact[Any, Any]:
        """Return a stage's current output, or raise a QuartzError that says how to build it."""
        self.check_exists()
        cache_key = self.last_cache_key(stage)
        current = stage in self._record["current"]
        if cache_key and current and (artifact := self.store.find(cache_key)):
            return artifact
        state = "damaged" if current else "out of date" if cache_key else "not built"
        raise QuartzError(
            f"The stage '{stage}' of {self.display_path} is {state}. "
            f"Run `quartz build RECIPE --out {self.display_path} --until {stage}` first."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run's write lock. The system drops it with the process, however that ends."""
        self.refuse_foreign_folder()
        with self.store.writing(self.display_path, wait=False):
            self._record = read_record(self.folder)
            self.update_record()
            for stale_temporary in self.folder.glob(f".{RECORD_FILE}.{'?' * 32}"):
                stale_temporary.unlink()
            try:
                yield
            except KeyboardInterrupt:
                progress.log("Stopped. Finished work is kept: run the command again to resume.")
                raise

    @contextmanager
    def side_store(self) -> Iterator[Store]:
        """Open the store to add artifacts that no build depends on, even while a build runs.

        Such writers wait for each other.
        """
        store = Store(self.store.root, "side-")
        with store.writing(self.display_path, wait=True):
            yield store

    def refuse_foreign_folder(self) -> None:
        """Raise if the folder is not a run, and has something under a name that builds write."""
        if self.folder.is_file():
            raise QuartzError(f"{self.display_path} is a file. Give --out a folder.")
        if is_run(self.folder):
            return
        is_our_store = (self.store.root / "lock").exists()
        for name in (
            *PUBLIC_FOLDERS,
            RECORD_FILE,
            REPORT_FILE,
            *([] if is_our_store else ["store"]),
        ):
            path = self.folder / name
            if path.is_file() or any(path.glob("*")):
                raise QuartzError(
                    f"{self.display_path} is not a run, and a build would write over its "
                    f"'{name}'. Move that away, or give --out a new folder."
                )

    def update_record(self, **changes: Unpack[RunRecord]) -> None:
        """Set keys of `run.json`, writing the file only if they differ."""
        record = self._record | changes
        if record != self._record or not is_run(self.folder):
            write_json(self.folder / RECORD_FILE, record)
            self._record = record

    def record_stages(self, artifacts: Iterable[Artifact], **changes: Unpack[RunRecord]) -> None:
        """Record these artifacts as the run's current outputs, with other changes to `run.json`.

        All other stages become out of date, but their keys stay on record.
        """
        keys = {artifact.cache_key.name: artifact.cache_key.to_json() for artifact in artifacts}
        outputs: RunRecord = {"stages": self._record["stages"] | keys, "current": list(keys)}
        self.update_record(**outputs | changes)
        (self.store.root / _BUILD_STAMP_FILE).touch()

    @property
    def recorded_at(self) -> int:
        """When a build last recorded its stages, in nanoseconds.

        A newer artifact may be the work of a build that has not finished.
        """
        stamp = self.store.root / _BUILD_STAMP_FILE
        return stamp.stat().st_mtime_ns if stamp.exists() else 0

    def open_live(self, name: str) -> TextIO:
        """Open a public file that users can follow while its stage runs, such as the metrics.

        Publishing its folder replaces it.
        """
        path = self.folder / name
        if name not in self._record["published"] and path.exists():
            progress.log(f"{name} was not written by a build. It is now {self.set_aside(name)}.")
        self.update_record(published=self._record["published"] | {name: None})
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link to a stored file
        return path.open("w", buffering=1)

    def set_aside(self, name: str) -> Path:
        """Move a public file or folder into `edited/`, and return its new path."""
        target = _backup_folder(self.folder) / name
        target.parent.mkdir(parents=True)
        return (self.folder / name).rename(target)

    def publish(self, folder: str, *artifacts: Artifact) -> None:
        """Make a public folder or file mirror what the artifacts have under that name.

        Of two files with one name, the later artifact's is shown.
        If they have nothing there, the files that were published before are removed.
        """
        prefix = folder if Path(folder).suffix else f"{folder}/"
        files = [file for artifact in artifacts for file in artifact.named_files(prefix)]
        published, wanted = self._record["published"], {name: file for name, _, file in files}
        public = _PublicFolder(self.folder, folder, published)
        if public.is_current(wanted):
            return
        (staging := self.store.scratch / uuid.uuid4().hex).mkdir()
        public.stage_files({name: Path(path) for name, path, _ in files}, staging)
        # If the build is killed during the swap, both old and new files must count as ours.
        self.update_record(published=published | dict.fromkeys(wanted))
        public.swap(staging)
        others = {name: file for name, file in published.items() if not name.startswith(prefix)}
        self.update_record(published=others | wanted)


def _backup_folder(run: Path) -> Path:
    return run / "edited" / f"{datetime.now():%Y-%m-%d-%H%M%S.%f}"


class _PublicFolder:
    """Keeps a folder such as `corpus/` equal to stored files, and loses none of the user's.

    A public file, such as the report, is treated as a folder that holds only itself.
    """

    def __init__(self, run: Path, name: str, published: _Published) -> None:
        self._run, self._name, self._published = run, name, published
        self._path, self._replaced = run / name, run / "store" / f"replaced-{name}"
        # A build was killed between the two renames of `swap`, and the user's files are in there.
        if self._replaced.exists() and not self._path.exists():
            self._replaced.rename(self._path)

    def _list_files(self) -> list[str]:
        if self._path.is_file():
            return [self._name]
        return [f"{self._name}/{name}" for name in list_files(self._path)]

    def is_current(self, wanted: Mapping[str, FileInfo]) -> bool:
        """Test whether the published files are exactly `wanted`, and unchanged."""
        ours = {
            name: self._published[name] for name in self._list_files() if name in self._published
        }
        return ours.keys() == wanted.keys() and all(
            file and file["sha256"] == wanted[name]["sha256"] and self._is_intact(name, file)
            for name, file in ours.items()
        )

    def _is_intact(self, name: str, file: FileInfo) -> bool:
        try:
            return is_intact(f"{self._run}/{name}", file)
        except FileNotFoundError:  # a link to nothing
            return False

    def stage_files(self, wanted: Mapping[str, Path], staging: Path) -> None:
        """Hard-link `wanted` and the user's own files into `staging`.

        Published files that the user has edited go to `edited/`.
        """
        backup = _backup_folder(self._run)
        for name, stored in wanted.items():
            link_or_copy(stored, staging / name)
        for name in self._list_files():
            is_ours, file = name in self._published, self._published.get(name)
            if not is_ours and name not in wanted:
                link_or_copy(self._run / name, staging / name)
            elif not is_ours or (file and not self._is_intact(name, file)):
                link_or_copy(self._run / name, backup / name)
                cause = "was changed outside a build" if is_ours else "was not written by a build"
                progress.log(f"{name} {cause}. That version is now in {backup}.")
        if self._name == AUDIT_FOLDER:
            for folder in filter(Path.exists, [staging / self._name, backup / self._name]):
                make_private(folder)

    def swap(self, staging: Path) -> None:
        """Swap in the staged folder. A reader sees the old files, none or the new, never a mix."""
        if self._replaced.exists():  # left by a kill after both renames
            self._replaced.rename(staging / "older")
        if self._path.exists():
            self._path.rename(self._replaced)
        if (staging / self._name).exists():
            (staging / self._name).rename(self._path)
        if self._replaced.exists():
            self._replaced.rename(staging / "old")
