"""Entries: folders that appear whole, by rename, with a manifest of what they hold."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from smokyquartz.store.files import Json, describe, digest_json, intact, read_json, write_json
from smokyquartz.store.spec import Spec

MANIFEST = "manifest.json"


def sealed(manifest: Json) -> Json:
    """With its own digest, by which `verify` finds a change to its facts or its list of parts."""
    content = {name: value for name, value in manifest.items() if name != "seal"}
    return content | {"seal": digest_json(json.dumps(content))}  # as it is read back, unsorted


class Output(NamedTuple):
    """What the maker of an entry says of it, beyond the files that it wrote."""

    facts: Json  # counts and figures, for summaries and later stages
    parts: Sequence["Entry"] = ()  # entries of its shards, in order
    described: Mapping[str, Json] = {}  # files that their writers have passed to `describe` already


@dataclass(frozen=True)
class Entry:
    """One finished output."""

    folder: Path
    spec: Spec
    files: dict[str, Json]  # by relative path: sha256, size, modified
    facts: Json
    parts: tuple["Entry", ...]

    @property
    def address(self) -> str:
        return self.spec.address

    def digest(self, prefix: str = "") -> str:
        """Of the content of its files under `prefix`, its parts' included."""
        own = {name: f["sha256"] for name, f in self.files.items() if name.startswith(prefix)}
        return digest_json([own, [part.digest(prefix) for part in self.parts_with(prefix)]])

    def size(self, prefix: str = "") -> int:
        own = sum(f["size"] for name, f in self.files.items() if name.startswith(prefix))
        return int(own + sum(part.size(prefix) for part in self.parts))

    def parts_with(self, prefix: str) -> list["Entry"]:
        return [p for p in self.parts if any(name.startswith(prefix) for name in p.files)]

    def named_files(self, prefix: str) -> Iterator[tuple[str, Path, Json]]:
        """Its files under `prefix`, with the parts' numbered: `corpus/part-00003.parquet`."""
        for name, file in self.files.items():
            if name.startswith(prefix):
                yield name, self.folder / name, file
        for number, part in enumerate(self.parts_with(prefix)):
            for name, path, file in part.named_files(prefix):
                yield str(Path(name).with_stem(f"{path.stem}-{number:05d}")), path, file


@dataclass(frozen=True)
class Store:
    """A run's `store/` folder."""

    root: Path
    scratch_name: str = "scratch"

    @property
    def scratch(self) -> Path:
        """Unfinished work. Every worker can reach it, and each build starts by emptying it."""
        return self.root / self.scratch_name

    def folder(self, spec: Spec) -> Path:
        return self.root / spec.address

    def find(self, spec: Spec) -> Entry | None:
        """The entry for `spec`, if it and all its parts are there and undamaged."""
        return self.open(spec.address)

    def addresses(self, name: str) -> list[str]:
        """Of every entry whose spec has this name, damaged or not."""
        return sorted(f"{name}/{f.name}" for f in (self.root / name).glob("*") if f.is_dir())

    def all_named(self, name: str) -> list[Entry]:
        """Every undamaged entry whose spec has this name."""
        return list(filter(None, map(self.open, self.addresses(name))))

    def discard(self, entry: Entry) -> None:
        shutil.rmtree(entry.folder.rename(self.scratch / uuid.uuid4().hex))

    def open(self, address: str) -> Entry | None:
        folder = self.root / address
        try:
            manifest = read_json(folder / MANIFEST)
            spec, files, facts = Spec(**manifest["spec"]), manifest["files"], manifest["facts"]
            whole = all(intact(folder / name, file) for name, file in files.items())
            addresses = manifest["parts"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        parts = tuple(filter(None, map(self.open, addresses)))
        if not whole or len(parts) < len(addresses) or spec.address != address:
            return None
        return Entry(folder, spec, files, facts, parts)

    def make(self, spec: Spec, write: Callable[[Path], Output]) -> Entry:
        """Let `write` fill an empty folder, then put that in place as the entry for `spec`."""
        unfinished = self.scratch / uuid.uuid4().hex
        unfinished.mkdir(parents=True)
        try:
            facts, parts, described = write(unfinished)
            paths = filter(Path.is_file, sorted(unfinished.rglob("*")))
            names = {path.relative_to(unfinished).as_posix(): path for path in paths}
            files = {name: described.get(name) or describe(path) for name, path in names.items()}
            manifest = {
                "spec": spec.to_json(),
                "files": files,
                "facts": facts,
                "parts": [part.address for part in parts],
            }
            write_json(unfinished / MANIFEST, sealed(manifest))
            folder = self.folder(spec)
            folder.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(folder, ignore_errors=True)  # a damaged forerunner
            unfinished.rename(folder)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        return Entry(folder, spec, files, facts, tuple(parts))
